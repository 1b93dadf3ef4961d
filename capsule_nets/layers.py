"""Capsule layers. Capsules are ``[B, types, atoms, *grid]``, with a grid of no, two or three axes."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from monai.networks.layers import Act, Conv
from torch import Tensor, nn
from torch.nn import functional

from capsule_nets.ops.convolution import channels_last, convolve, convolve_slab
from capsule_nets.ops.routing import Agreement, em, is_exporting, reference, route, route_matrices, squash
from capsule_nets.ops.slabs import InSlabs, Slabs, rows_at_once

Shape = Sequence[int]  # (types, atoms)


def crop_like(features: Tensor, other: Tensor, spatial_dims: int) -> Tensor:
    """Halving an odd size and doubling it again leaves one voxel too many."""
    for axis in range(-spatial_dims, 0):
        if is_exporting() or features.shape[axis] != other.shape[axis]:  # Even an idle crop copies the gradient.
            features = features.narrow(axis, 0, other.shape[axis])
    return features


class Squash(nn.Module):
    """Eq. 1.2 along ``dim``. In MONAI's activation factory as ``"squash"``, where the channels are one capsule."""

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, capsules: Tensor) -> Tensor:
        return squash(capsules, self.dim)


Act.add_factory_class("squash", Squash)


class RoutedCapsule(nn.Module):
    """What all vector capsule layers share: the bias, and routing the votes of a subclass."""

    def __init__(self, parents: Shape, iterations: int, agreement: Agreement) -> None:
        super().__init__()
        self.iterations, self.agreement = iterations, agreement
        self.bias = nn.Parameter(torch.full(tuple(parents), 0.1))

    def vote_spread(self, inputs: float, child_length: float) -> float:
        """The weights' deviation at which even couplings of ``inputs`` children give a sum of about unit length."""
        types, atoms = self.bias.shape
        return types / (child_length * (atoms * inputs) ** 0.5)

    def votes(self, children: Tensor) -> Tensor:
        """``[B, child types, parent types, parent atoms, *grid]``."""
        raise NotImplementedError

    def forward(self, children: Tensor) -> Tensor:
        return route(self.votes(children), self.bias, self.iterations, self.agreement)

    def couplings(self, children: Tensor) -> Tensor:
        """``[B, child types, parent types, *grid]``, in the last iteration."""
        return reference.agree(self.votes(children).float(), self.bias, self.iterations, self.agreement)[1].softmax(2)


class LinearCapsule(RoutedCapsule):
    """Fully connected capsules (section 1.2): one matrix for each pair of child and parent.

    Maps ``[B, *children]`` to ``[B, *parents]``; both are ``(capsules, atoms)``.
    """

    def __init__(self, children: Shape, parents: Shape, *, iterations: int = 3, agreement: Agreement = "dot") -> None:
        super().__init__(parents, iterations, agreement)
        self.weight = nn.Parameter(torch.randn(children[0], *parents, children[1]) * self.vote_spread(children[0], 1))

    def votes(self, children: Tensor) -> Tensor:
        return torch.einsum("ijoa,bia->bijo", self.weight, children)


class ConvCapsule(RoutedCapsule):
    """Convolutional capsules (Eq. 1.9): each child type casts one vote a parent type from its window.

    Args:
        spatial_dims: 2 or 3.
        children: ``(types, atoms)`` of the input.
        parents: ``(types, atoms)`` of the output.
        stride: divides the grid, rounding up; or multiplies it, if ``transposed``.
        transposed: vote by transposed convolution (Eq. 1.13). ``kernel_size - stride`` must be even.
        shared: one kernel for all child types, in place of one each.
        vote_bias: add a bias to each vote too, as the 3D-UCaps authors' code does.
        child_length: the typical length of an input capsule; sets the initial weights.
    """

    def __init__(
        self,
        spatial_dims: int,
        children: Shape,
        parents: Shape,
        *,
        kernel_size: int = 3,
        stride: int = 1,
        transposed: bool = False,
        shared: bool = True,
        vote_bias: bool = False,
        iterations: int = 3,
        agreement: Agreement = "dot",
        child_length: float = 0.5,
    ) -> None:
        super().__init__(parents, iterations, agreement)
        overhang = kernel_size - (stride if transposed else 1)
        if overhang < 0 or overhang % 2:
            raise ValueError(f"kernel_size {kernel_size} cannot be centred: use {kernel_size + 1}.")
        self.shared = shared
        groups = 1 if shared else children[0]
        self.conv = Conv["convtrans" if transposed else "conv", spatial_dims](
            groups * children[1],
            groups * parents[0] * parents[1],
            kernel_size,
            stride,
            padding=overhang // 2,
            groups=groups,
            bias=vote_bias,
        )
        window = (kernel_size / stride if transposed else kernel_size) ** spatial_dims
        nn.init.normal_(self.conv.weight, std=self.vote_spread(children[0] * window, child_length))

    def votes(self, children: Tensor, *, is_slab: bool = False) -> Tensor:
        (batch, types), convolution = children.shape[:2], convolve_slab if is_slab else convolve
        votes = convolution(self.conv, channels_last(children.flatten(0, 1) if self.shared else children.flatten(1, 2)))
        return votes.view(batch, types, *self.bias.shape, *votes.shape[2:])  # ONNX would fix the size of an unflatten.

    def route_slab(self, children: Tensor) -> Tensor:
        return route(self.votes(children, is_slab=True), self.bias, self.iterations, self.agreement)

    def forward(self, children: Tensor) -> Tensor:
        types, (kernel_size, *_), (stride, *_) = children.shape[1], self.conv.kernel_size, self.conv.stride
        rows = rows_at_once(children, stride, types * self.bias.numel())
        if not rows or types == 1 or self.conv.transposed:
            return super().forward(children)
        return InSlabs.apply(Slabs(self.route_slab, kernel_size, stride, rows), children, *self.parameters())


class MatrixCapsule(nn.Module):
    """2D convolutional matrix capsules with EM routing. Every capsule in the window is a child, and votes ``M·W``.

    Takes and returns ``[B, types, 17, H, W]``: a 4x4 pose, then the logit of the activation.
    """

    def __init__(
        self, in_types: int, out_types: int, *, kernel_size: int = 3, stride: int = 1, iterations: int = 3
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.iterations = kernel_size, stride, iterations
        children = in_types * kernel_size**2
        # Near the identity, so that poses keep their size through the mean over the children.
        self.weight = nn.Parameter(torch.eye(4) + 0.5 * torch.randn(children, out_types, 4, 4))
        self.beta_a = nn.Parameter(torch.zeros(out_types))
        self.beta_u = nn.Parameter(torch.zeros(out_types))

    def windows(self, children: Tensor) -> Tensor:
        """``[B, children, 17, H', W']``, with activations in place of logits. Outside the image, they are 0."""
        values = torch.cat([children[:, :, :16], children[:, :, 16:].sigmoid()], 2)
        size, (height, width) = self.kernel_size, values.shape[-2:]
        padded = functional.pad(values, (size // 2,) * 4)
        rows = (padded[..., y : y + height : self.stride, :] for y in range(size))
        return torch.cat([row[..., x : x + width : self.stride] for row in rows for x in range(size)], 1)

    def forward(self, children: Tensor) -> Tensor:
        return route_matrices(self.windows(children), self.weight, self.beta_a, self.beta_u, self.iterations)

    def couplings(self, children: Tensor) -> Tensor:
        """``[B, child types, parent types, H', W']``: the last assignments, averaged over each window."""
        windows = self.windows(children)
        votes = em.vote(windows, self.weight)
        assignments = em.em_route(votes, windows[:, :, 16], self.beta_a, self.beta_u, self.iterations)[2]
        return assignments.unflatten(1, (self.kernel_size**2, -1)).mean(1)


class Reconstruction(nn.Module):
    """Three 1x1 convolutions that redraw the image from features (Eq. 1.14), and give 0 outside ``mask``."""

    def __init__(self, features: int, hidden: Sequence[int], channels: int, *, bounded: bool = False) -> None:
        super().__init__()
        layers = [
            layer for widths in pairwise([features, *hidden]) for layer in (nn.Linear(*widths), nn.ReLU(inplace=True))
        ]
        self.layers = nn.Sequential(*layers, nn.Linear(hidden[-1], channels), *([nn.Sigmoid()] if bounded else []))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """``features`` is ``[B, features, *grid]``; ``mask`` is boolean, ``[B, 1, *grid]``."""
        voxels = features.movedim(1, -1)
        rows = voxels.flatten(0, -2)
        if mask is None:
            drawn = self.layers(rows)
        elif not mask.is_cpu:  # Counting the mask would make the host wait for the card.
            drawn = self.layers(rows) * mask.reshape(-1, 1)
        else:
            chosen = mask.flatten().nonzero()[:, 0]
            drawn = self.layers(rows.index_select(0, chosen))
            drawn = drawn.new_zeros(len(rows), drawn.shape[1]).index_copy(0, chosen, drawn)
        return drawn.unflatten(0, voxels.shape[:-1]).movedim(-1, 1)
