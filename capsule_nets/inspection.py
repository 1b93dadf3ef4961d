"""Seeing inside a capsule network (section 1.2). Both functions leave it in evaluation mode."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsule_nets.layers import MatrixCapsule, RoutedCapsule
from capsule_nets.ops.routing import length


class LayerMaps(NamedTuple):
    lengths: Tensor  # [B, types, *grid]. Of matrix capsules, the activations.
    couplings: Tensor  # [B, child types, types, *grid], in the last iteration. They add up to 1 over the types.


@torch.no_grad()
def capsule_maps(network: nn.Module, image: Tensor) -> dict[str, LayerMaps]:
    """For each capsule layer, by name, in the order in which ``image`` passes through them."""
    maps = {}

    def record(name: str, layer: Any, inputs: tuple, parents: Tensor) -> None:
        lengths = parents[:, :, 16].sigmoid() if isinstance(layer, MatrixCapsule) else length(parents)
        maps[name] = LayerMaps(lengths, layer.couplings(*inputs))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, RoutedCapsule | MatrixCapsule):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        network.eval()(image)
    return maps


@torch.no_grad()
def vary_atoms(network: Any, image: Tensor, label: Tensor, atoms: Sequence[int], nudges: Sequence[float]) -> Tensor:
    """Fig. 1.5: the reconstruction where ``label`` is foreground, as one atom of every class capsule is moved.

    Returns ``[atoms, nudges, B, channels, *grid]``.
    """

    def redraw(atom: int, nudge: float) -> Tensor:
        def move(_: nn.Module, __: tuple, capsules: Tensor) -> None:
            capsules[:, :, atom] += nudge

        with network.class_layer.register_forward_hook(move):
            return network.eval()(image, label).reconstruction

    return torch.stack([torch.stack([redraw(atom, nudge) for nudge in nudges]) for atom in atoms])
