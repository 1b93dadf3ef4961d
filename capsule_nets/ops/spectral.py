"""Wide convolutions on the CPU, as products of spectra.

A 5³ kernel costs 125 multiplications a voxel and pair of channels; in the Fourier domain it costs about four. The
input is cut into overlapping tiles, and each interleaved grid of a dilated convolution is tiled by itself. At this
size a transform is fastest as a matrix product along each axis, with the channels last.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# What transforming a voxel of one channel costs, in the multiplications of a direct fp32 convolution.
TRANSFORM_COST = {2: 260, 3: 700}
FEWEST_TILES = 8  # To share the cost of the kernel's spectrum.
VALUES_AT_ONCE = 2**24


def is_faster(features: Tensor, weight: Tensor, dilation: int) -> bool:
    """Than a direct convolution. Under autocast, that has the advantage of bf16 instructions."""
    outputs, inputs, *kernel = weight.shape
    advantage = 1 if not torch.is_autocast_enabled("cpu") else 8 if torch.cpu._is_amx_tile_supported() else 2.3
    grid = [size // dilation for size in features.shape[2:]]
    return (
        math.prod(kernel) * inputs * outputs > advantage * TRANSFORM_COST[len(kernel)] * (inputs + outputs)
        and min(grid) >= kernel[0] - 1
        and features[:, 0].numel() >= FEWEST_TILES * 8 ** len(kernel)
    )


@cache
def fourier_matrices(periods: tuple[int, ...], sizes: tuple[int, ...], reach: int) -> list[Tensor]:
    """For each axis, from (part, place) to (frequency, part), where the parts are real and imaginary.

    Places start at ``-reach``. The first axis takes real values, so it needs only half of the frequencies.
    """
    matrices = []
    for axis, (period, size) in enumerate(zip(periods, sizes)):
        frequencies = torch.arange(period if axis else period // 2 + 1, dtype=torch.float64)
        angles = torch.outer(frequencies, torch.arange(size) - reach) * (2 * math.pi / period)
        cos, sin = angles.cos(), angles.sin()
        rows = torch.stack([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)], 1).flatten(0, 1).float()
        matrices.append(rows if axis else rows[:, :size].contiguous())
    return matrices


def to_spectrum(tiles: Tensor, periods: tuple[int, ...], reach: int) -> Tensor:
    """``[*places, ..., channels]`` to ``[frequencies, real then imaginary parts, channels]``."""
    values, done = tiles.contiguous().float(), 1
    for matrix in fourier_matrices(periods, tiles.shape[: len(periods)], reach):
        values = matrix @ values.view(done, matrix.shape[1], -1)
        done *= len(matrix) // 2
    return values.view(done, -1, tiles.shape[-1])


def from_spectrum(spectrum: Tensor, periods: tuple[int, ...], shape: Sequence[int], reach: int) -> Tensor:
    first, *others = fourier_matrices(periods, tuple(shape[: len(periods)]), reach)
    # A frequency of the first axis stands for its negative too, unless it is its own.
    counts = 2 - (torch.arange(len(first)) // 2 * 2 % periods[0] == 0).float()
    values, left = spectrum, len(spectrum)
    for matrix in reversed([first * counts[:, None] / math.prod(periods), *others]):
        left //= len(matrix) // 2
        values = matrix.T @ values.view(left, len(matrix), -1)
    return values.view(*shape)


def times_i(spectrum: Tensor) -> Tensor:
    real, imaginary = spectrum.chunk(2, 1)
    return torch.cat([-imaginary, real], 1)


class Tiling:
    """How ``[B, channels, *grid]`` is cut, for a centred kernel."""

    def __init__(self, features: Tensor, weight: Tensor, dilation: int) -> None:
        self.batch, _, *self.grid = features.shape
        self.dilation, self.reach, dims = dilation, weight.shape[-1] // 2, len(self.grid)
        longest = 16 if self.reach > 1 and features[:, 0].numel() >= 2 * FEWEST_TILES * 16**dims else 8
        self.counts = [math.ceil(size / dilation / longest) for size in self.grid]
        self.sizes = [math.ceil(size / dilation / count) for size, count in zip(self.grid, self.counts)]
        # A lone tile needs no margin: zeros follow it, and in a circle they also precede it.
        self.margin = self.reach if max(self.counts) > 1 else 0
        self.periods = tuple(max(size + self.reach + self.margin, 2 * self.reach + 1) for size in self.sizes)
        self.covered = [dilation * count * size for count, size in zip(self.counts, self.sizes)]
        row = self.batch * max(weight.shape[:2]) * math.prod(self.covered) // self.counts[0]
        self.rows_at_once = max(VALUES_AT_ONCE // row, 1)

    def tiles(self, padded: Tensor, margin: int) -> tuple[Tensor, ...]:
        """Views ``[*places, tiles..., channels]`` of ``[B, *grid, channels]``, a few rows of tiles each."""
        item, *steps, channel = padded.stride()
        axes = [(size + 2 * margin, step * self.dilation) for size, step in zip(self.sizes, steps)]
        axes += [(n, step * self.dilation * size) for n, size, step in zip(self.counts, self.sizes, steps)]
        axes += [(self.batch, item), *((self.dilation, step) for step in steps), (padded.shape[-1], channel)]
        return padded.as_strided([size for size, _ in axes], [step for _, step in axes]).split(
            self.rows_at_once, len(steps)
        )

    def spectra(self, features: Tensor, margin: int) -> Iterator[Tensor]:
        before = margin * self.dilation
        ends = [end for size, covered in zip(self.grid, self.covered) for end in (covered - size + before, before)]
        padded = features.movedim(1, -1)
        if any(ends):
            padded = pad(padded, [0, 0, *reversed(ends)])
        return (to_spectrum(tiles, self.periods, margin) for tiles in self.tiles(padded, margin))

    def assemble(self, spectra: Iterator[Tensor], channels: int, dtype: torch.dtype) -> Tensor:
        result = torch.empty(self.batch, *self.covered, channels, dtype=dtype)
        for tiles, spectrum in zip(self.tiles(result, 0), spectra):
            tiles.copy_(from_spectrum(spectrum, self.periods, tiles.shape, 0))
        return result[:, *map(slice, self.grid)].contiguous().movedim(-1, 1)


class SpectralConvolution(torch.autograd.Function):
    """``conv(features, weight, padding="same", dilation=dilation)``, computed in fp32. It keeps no spectrum."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.tiling = tiling = Tiling(features, weight, dilation)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else features.dtype
        with torch.autocast("cpu", enabled=False):
            real, imaginary = to_spectrum(weight.movedim((1, 0), (-2, -1)), tiling.periods, tiling.reach).chunk(2, 1)
            spectra = tiling.spectra(features, tiling.margin)
            products = ((each @ real).baddbmm_(times_i(each), imaginary, alpha=-1) for each in spectra)
            return tiling.assemble(products, len(weight), dtype).detach()  # Not a view, so it may change in place.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        (features, weight), tiling = ctx.saved_tensors, ctx.tiling
        kernel = weight.movedim((0, 1), (-2, -1))
        with torch.autocast("cpu", enabled=False):
            real, imaginary = to_spectrum(kernel, tiling.periods, tiling.reach).chunk(2, 1)
            sums = real.new_zeros(len(real), 2 * len(weight), weight.shape[1])

            def products() -> Iterator[Tensor]:
                for grads, inputs in zip(tiling.spectra(grad, tiling.margin), tiling.spectra(features, 0)):
                    turned = times_i(grads)
                    sums.baddbmm_(torch.cat([grads, turned], 2).mT, inputs)
                    yield (grads @ real).baddbmm_(turned, imaginary)

            features_grad = tiling.assemble(products(), weight.shape[1], features.dtype)
            weight_grad = from_spectrum(sums, tiling.periods, kernel.shape, tiling.reach)
        return features_grad, weight_grad.movedim((-2, -1), (0, 1)).to(weight.dtype), None
