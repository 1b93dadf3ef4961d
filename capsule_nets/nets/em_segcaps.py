"""EM-routing SegCaps (Fig. 1.7): a 2D U of matrix capsules."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from capsule_nets.layers import MatrixCapsule, Reconstruction, crop_like
from capsule_nets.nets import CapsuleOutput
from capsule_nets.nets.base import CapsuleNetwork
from capsule_nets.nets.segcaps import capsule_of_label


class EMSegCaps2D(CapsuleNetwork):
    """The activations of the last layer are the classes. The defaults are the compact network.

    Args:
        types: capsule types on each level below the single primary one; each level halves the grid.
        kernel_size: of the layers down.
        up_kernels: of the layers that follow each nearest-neighbour upsampling, from the bottom up.
    """

    spatial_dims, class_atoms = 2, 16

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        stem_channels: int = 32,
        types: Sequence[int] = (2, 4, 4),
        kernel_size: int = 3,
        up_kernels: Sequence[int] = (3, 3, 1),
        reconstruction_channels: Sequence[int] = (64, 128),
        iterations: int = 3,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.stem = nn.Sequential(
            nn.Conv2d(in_channels, stem_channels, 3, padding=1), nn.ReLU(), nn.Conv2d(stem_channels, 17, 1)
        )
        levels = [1, *types]
        self.encoder = nn.ModuleList(
            MatrixCapsule(above, below, kernel_size=kernel_size, stride=2, iterations=iterations)
            for above, below in pairwise(levels)
        )
        outputs = [*levels[-2:0:-1], out_channels]
        self.decoder = nn.ModuleList(
            MatrixCapsule(below + skip, output, kernel_size=size, iterations=iterations)
            for (below, skip), output, size in zip(pairwise(reversed(levels)), outputs, up_kernels, strict=True)
        )
        self.reconstruct = Reconstruction(16, reconstruction_channels, in_channels)

    def forward(self, image: Tensor, label: Tensor | None = None) -> Tensor | CapsuleOutput:
        capsules = self.stem(image).unsqueeze(1)
        skips = []
        for layer in self.encoder:
            skips.append(capsules)
            capsules = layer(capsules)
        for layer in self.decoder:
            skip = skips.pop()
            enlarged = interpolate(capsules.flatten(1, 2), scale_factor=2.0).unflatten(1, (-1, 17))
            capsules = layer(torch.cat([crop_like(enlarged, skip, 2), skip], 1))
        logits = capsules[:, :, 16]
        if label is None:
            return logits
        own = capsule_of_label(capsules[:, :, :16], label)
        return CapsuleOutput(logits, logits.sigmoid(), self.reconstruct(own, label > 0), image)
