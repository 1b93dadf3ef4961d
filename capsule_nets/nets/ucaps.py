"""3D-UCaps (section 1.4.3): a convolutional stem, a capsule encoder and a convolutional decoder."""

from collections.abc import Sequence
from math import prod

import torch
from monai.networks.layers import Conv
from torch import Tensor, nn

from capsule_nets.layers import ConvCapsule, Reconstruction, Shape, crop_like
from capsule_nets.nets import CapsuleOutput
from capsule_nets.nets.base import CapsuleNetwork
from capsule_nets.nets.blocks import Norm, conv_block
from capsule_nets.ops.convolution import CONVOLUTIONS, channels_last
from capsule_nets.ops.routing import Agreement, length


class UCaps3D(CapsuleNetwork):
    """The defaults are the compact network. ``paper.yaml`` has the chapter's arguments, and
    :data:`capsule_nets.nets.reference.AUTHORS` those of the authors' code.

    Args:
        spatial_dims: 3, or 2 for thick slices and pictures.
        stem_channels: outputs of the stem's convolutions, each with its entry of ``stem_dilations``.
        primary: ``(types, atoms)`` of the capsules made from the stem's features.
        encoder: ``(types, atoms)`` of all encoder layers but the last, which has ``out_channels`` types of
            ``class_atoms``. Every other layer halves the grid, starting with the first.
        up_channels: outputs of the transposed convolutions, one for each halving.
        decoder_channels: outputs of the convolutions after them. The last may be left out.
        shared: one vote kernel for all child types.
        vote_bias: a bias on each vote.
        act: an activation of MONAI's factory. ``stem_act`` replaces it at the end of the stem.
        bounded_reconstruction: end the reconstruction in a sigmoid, for images scaled to [0, 1].
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        spatial_dims: int = 3,
        stem_channels: Sequence[int] = (8, 16),
        stem_kernel: int = 3,
        stem_dilations: Sequence[int] = (1, 1),
        primary: Shape = (2, 4),
        primary_kernel: int = 1,
        encoder: Sequence[Shape] = ((4, 8), (4, 8), (4, 16), (4, 16), (4, 24)),
        class_atoms: int = 32,
        up_channels: Sequence[int] = (64, 32, 8),
        decoder_channels: Sequence[int] = (64, 32, 16),
        reconstruction_channels: Sequence[int] = (64, 128),
        shared: bool = True,
        vote_bias: bool = False,
        iterations: int = 3,
        agreement: Agreement = "cosine",
        norm: Norm = "batch",
        act: str = "relu",
        stem_act: str | None = None,
        bounded_reconstruction: bool = False,
    ) -> None:
        super().__init__()
        if len(encoder) != 2 * len(up_channels) - 1 or len(up_channels) - len(decoder_channels) not in (0, 1):
            raise ValueError("For n up_channels, give 2n - 1 encoder layers, and n or n - 1 decoder_channels.")
        self.spatial_dims = dims = spatial_dims
        acts = [act] * (len(stem_channels) - 1) + [stem_act or act]
        stem = zip([in_channels, *stem_channels[:-1]], stem_channels, stem_dilations, acts, strict=True)
        self.stem = nn.Sequential(*(conv_block(dims, i, o, stem_kernel, d, norm, a) for i, o, d, a in stem))
        self.in_channels, self.stem_channels, self.class_atoms = in_channels, stem_channels[-1], class_atoms

        self.primary = ConvCapsule(
            dims,
            (1, self.stem_channels),
            primary,
            kernel_size=primary_kernel,
            vote_bias=vote_bias,
            iterations=1,
            child_length=(self.stem_channels / 2) ** 0.5,
        )
        shapes = [primary, *encoder, (out_channels, class_atoms)]
        self.encoder = nn.ModuleList(
            ConvCapsule(
                dims,
                shapes[k],
                shapes[k + 1],
                stride=2 - k % 2,
                shared=shared,
                vote_bias=vote_bias,
                iterations=iterations,
                agreement=agreement,
            )
            for k in range(len(shapes) - 1)
        )

        self.ups, self.decoder = nn.ModuleList(), nn.ModuleList()
        width = prod(shapes[-1])
        for level, (up, skip) in enumerate(zip(up_channels, shapes[-3::-2])):
            self.ups.append(Conv["convtrans", dims](width, up, 2, 2))
            width = up + prod(skip)
            if level < len(decoder_channels):
                self.decoder.append(conv_block(dims, width, decoder_channels[level], 3, 1, norm, act))
                width = decoder_channels[level]
            else:
                self.decoder.append(nn.Identity())
        self.head = CONVOLUTIONS[dims](width, out_channels, 1)
        self.reconstruct = Reconstruction(width, reconstruction_channels, in_channels, bounded=bounded_reconstruction)
        # With one input channel only the weights can tell a convolution which layout to write.
        self.to(memory_format=torch.channels_last if dims == 2 else torch.channels_last_3d)  # type: ignore[call-overload]

    @property
    def class_layer(self) -> nn.Module:
        return self.encoder[-1]

    def forward(self, image: Tensor, label: Tensor | None = None) -> Tensor | CapsuleOutput:
        capsules = self.primary(self.stem(channels_last(image)).unsqueeze(1))
        skips = []
        for index, layer in enumerate(self.encoder):
            if index % 2 == 0:
                skips.append(channels_last(capsules.flatten(1, 2)))
            capsules = layer(capsules)
        features = channels_last(capsules.flatten(1, 2))
        for up, block in zip(self.ups, self.decoder):
            skip = skips.pop()
            features = block(torch.cat([crop_like(up(features), skip, self.spatial_dims), skip], 1))
        logits = self.head(features)
        if label is None:
            return logits
        return CapsuleOutput(logits, length(capsules), self.reconstruct(features, label > 0), image)
