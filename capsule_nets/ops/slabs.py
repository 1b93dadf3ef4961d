"""Voting and routing a few rows at a time, so that a layer's votes never exist whole.

Votes are tens of times larger than capsules. Only the capsules are kept, and the backward pass votes again.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from capsule_nets.ops.routing import is_exporting

ROWS = 3  # The first axis of the grid, in [B, types, atoms, *grid].
MOST_VOTES_WHOLE, VOTES_IN_A_SLAB = 2**26, 2**23  # Values. Below the first, voting twice would be a waste.


@dataclass
class Slabs:
    """``layer`` maps children to ``rows`` rows of parents, and pads every axis of the grid but the first."""

    layer: Callable[[Tensor], Tensor]
    kernel_size: int
    stride: int
    rows: int

    def cut(self, children: Tensor) -> Iterator[tuple[slice, slice, list[int]]]:
        """For each slab: the rows of its parents, those of its children, and the padding that these need."""
        length, reach = children.shape[ROWS], self.kernel_size // 2
        count = -(-length // self.stride)
        for first in range(0, count, self.rows):
            end = min(first + self.rows, count)
            start, stop = first * self.stride - reach, (end - 1) * self.stride + reach + 1
            padding = [0, 0] * (children.ndim - ROWS - 1) + [max(-start, 0), max(stop - length, 0)]
            yield slice(first, end), slice(max(start, 0), stop), padding


def rows_at_once(children: Tensor, stride: int, votes_a_position: int) -> int:
    """How many rows of parents make a slab; or 0, if the layer should take its children whole."""
    if not children.is_cpu or is_exporting() or torch.compiler.is_compiling():
        return 0
    rows, *others = (-(-size // stride) for size in children.shape[ROWS:])
    votes_a_row = len(children) * math.prod(others) * votes_a_position
    return max(VOTES_IN_A_SLAB // votes_a_row, 1) if rows * votes_a_row > MOST_VOTES_WHOLE else 0


class InSlabs(torch.autograd.Function):
    """``apply(slabs, children, *parameters of the layer)``."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, slabs: Slabs, children: Tensor, *parameters: Tensor) -> Tensor:
        ctx.slabs = slabs
        ctx.save_for_backward(children, *parameters)
        parents = torch.empty(0)
        for target, source, padding in slabs.cut(children):
            part = slabs.layer(pad(children[:, :, :, source], padding))
            if target.start == 0:
                shape = (*part.shape[:ROWS], -(-children.shape[ROWS] // slabs.stride), *part.shape[ROWS + 1 :])
                parents = torch.empty_permuted(shape, part.dim_order(), dtype=part.dtype)
            parents[:, :, :, target] = part
        return parents

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        children, *parameters = ctx.saved_tensors
        totals = {each: torch.zeros_like(each) for each in parameters if each.requires_grad}
        children_grad = torch.zeros_like(children)
        for target, source, padding in ctx.slabs.cut(children):
            slab = children[:, :, :, source].detach().requires_grad_()
            with torch.enable_grad():
                part = ctx.slabs.layer(pad(slab, padding))
            slab_grad, *grads = torch.autograd.grad(part, (slab, *totals), grad[:, :, :, target])
            children_grad[:, :, :, source] += slab_grad
            for total, each in zip(totals.values(), grads):
                total += each
        return None, children_grad, *map(totals.get, parameters)
