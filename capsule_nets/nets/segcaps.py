"""SegCaps (sections 1.4.1 and 1.4.2): a U of convolutional and transposed capsules, in 2D or 3D."""

from collections.abc import Sequence
from functools import partial

import torch
from monai.networks.layers import Conv
from torch import Tensor, nn

from capsule_nets.layers import ConvCapsule, Reconstruction, Shape, crop_like
from capsule_nets.nets import CapsuleOutput
from capsule_nets.nets.base import CapsuleNetwork
from capsule_nets.ops.convolution import channels_last
from capsule_nets.ops.routing import Agreement, length

# Lengths lie in [0, 1), so their plain softmax could never be confident.
LOGITS_PER_LENGTH = 10.0


class SegCaps(CapsuleNetwork):
    """The defaults are the compact network; ``paper.yaml`` has the chapter's arguments.

    The class with the longest output capsule wins.

    Args:
        spatial_dims: by default, that in the name of the class. 3D-SegCaps takes 2 for thick slices.
        encoder: ``(types, atoms)`` of the layers down. Every other one halves the grid, starting with the first.
        decoder: ``(types, atoms)`` of the layers up: transposed, plain, transposed and so on. Each transposed
            layer is joined with the encoder's capsules on its grid, or with the stem, and needs their atoms.
        class_atoms: atoms of the output capsules.
        background_capsule: without it, as in the original binary SegCaps, a voxel is background unless a capsule
            is longer than 0.5.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        spatial_dims: int | None = None,
        stem_channels: int = 16,
        stem_kernel: int = 5,
        encoder: Sequence[Shape] = ((2, 16), (2, 16), (2, 32), (2, 32), (2, 32), (2, 32)),
        decoder: Sequence[Shape] = ((2, 32), (2, 32), (2, 16), (2, 16), (1, 16)),
        class_atoms: int = 8,
        kernel_size: int = 3,
        up_kernel: int = 2,
        reconstruction_channels: Sequence[int] = (64, 128),
        background_capsule: bool = True,
        iterations: int = 3,
        agreement: Agreement = "cosine",
    ) -> None:
        super().__init__()
        self.spatial_dims = spatial_dims or self.spatial_dims
        shapes = [(1, stem_channels), *encoder]
        skips = shapes[-3::-2]
        if (
            len(encoder) % 2
            or len(decoder) != len(encoder) - 1
            or [s[1] for s in skips] != [d[1] for d in decoder[::2]]
        ):
            raise ValueError("Give 2n encoder and 2n - 1 decoder layers, with equal atoms where they are joined.")
        self.in_channels, self.class_atoms, dims = in_channels, class_atoms, self.spatial_dims
        capsule = partial(ConvCapsule, dims, kernel_size=kernel_size, iterations=iterations, agreement=agreement)
        stem = Conv["conv", dims](in_channels, stem_channels, stem_kernel, padding=stem_kernel // 2)
        self.stem = nn.Sequential(stem, nn.ReLU())
        self.encoder = nn.ModuleList([capsule(shapes[0], shapes[1], stride=2, iterations=1, child_length=1.5)])
        self.encoder.extend(capsule(shapes[k], shapes[k + 1], stride=2 - k % 2) for k in range(1, len(encoder)))

        self.background_capsule = background_capsule
        classes = (out_channels if background_capsule else out_channels - 1, class_atoms)
        self.ups, self.decoder = nn.ModuleList(), nn.ModuleList()
        for below, up, skip, above in zip([shapes[-1], *decoder[1::2]], decoder[::2], skips, [*decoder[1::2], classes]):
            self.ups.append(capsule(below, up, kernel_size=up_kernel, stride=2, transposed=True))
            joined = (up[0] + skip[0], up[1])
            self.decoder.append(capsule(joined, above, kernel_size=1 if above is classes else kernel_size))
        self.reconstruct = Reconstruction(class_atoms, reconstruction_channels, in_channels)
        # With one input channel only the weights can tell a convolution which layout to write.
        self.to(memory_format=torch.channels_last if dims == 2 else torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, image: Tensor, label: Tensor | None = None) -> Tensor | CapsuleOutput:
        capsules = self.stem(channels_last(image)).unsqueeze(1)
        skips = []
        for index, layer in enumerate(self.encoder):
            if index % 2 == 0:
                skips.append(capsules)
            capsules = layer(capsules)
        for up, layer in zip(self.ups, self.decoder):
            skip = skips.pop()
            parts = crop_like(up(capsules), skip, self.spatial_dims), skip
            last = skip.ndim - 1  # With the atoms innermost, as the next layer reads them. ONNX cannot take -1.
            capsules = layer(torch.cat([part.movedim(2, last) for part in parts], 1).movedim(last, 2))
        lengths = length(capsules)
        scores = lengths if self.background_capsule else torch.cat([torch.full_like(lengths[:, :1], 0.5), lengths], 1)
        logits = LOGITS_PER_LENGTH * scores
        if label is None:
            return logits
        own = capsule_of_label(capsules, label if self.background_capsule else label.long() - 1)
        return CapsuleOutput(logits, lengths, self.reconstruct(own, label > 0), image)


def capsule_of_label(capsules: Tensor, label: Tensor) -> Tensor:
    """At each voxel, the atoms of the type that ``label`` names."""
    index = label.long().clamp(min=0).unsqueeze(2)
    return capsules.gather(1, index.expand(-1, -1, *capsules.shape[2:]))[:, 0]


class SegCaps2D(SegCaps):
    spatial_dims = 2


class SegCaps3D(SegCaps):
    spatial_dims = 3
