"""3-wide convolutions on the CPU, by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

A tile of 4 × 4 outputs takes 36 multiplications for each pair of channels, in place of 144. A third axis is convolved
directly. The direct convolutions of oneDNN already run near the CPU's peak, so only less arithmetic can be faster.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

TILE, SPAN, CHANNEL_STEP = 4, 6, 8
FEWEST_TILES = 64  # To share the cost of transforming the kernel.
POINTS = np.array([0, 1, -1, 2, -2])  # Where the polynomials are evaluated; the sixth point is infinity.
OUTPUT_TRANSFORM = np.c_[np.vander(POINTS, TILE, increasing=True).T, [0, 0, 0, 1]]
INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
KERNEL_TRANSFORM = np.r_[np.vander(POINTS, 3, increasing=True) / np.c_[[4, -6, -6, 24, 24]], [[0, 0, 1]]]
BOTH_AXES = torch.from_numpy(np.kron(KERNEL_TRANSFORM, KERNEL_TRANSFORM)).float()


def is_faster(features: Tensor, weight: Tensor, dilation: int) -> bool:
    """Tell whether the kernel takes this convolution, and has enough tiles to beat a direct one in fp32."""
    (outputs, inputs, *kernel), (batch, _, *slices, height, width) = weight.shape, features.shape
    fits = set(kernel) == {3} and dilation == 1 and inputs % CHANNEL_STEP == outputs % (2 * CHANNEL_STEP) == 0
    is_plain = features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return fits and is_plain and batch * math.prod(slices) * (height // TILE) * (width // TILE) >= FEWEST_TILES


def as_slices(features: Tensor) -> Tensor:
    """``[B, slices, H, W, channels]``, dense. A picture is one slice."""
    return (features if features.ndim == 5 else features[:, :, None]).movedim(1, -1).contiguous()


def convolve_slices(features: Tensor, weight: Tensor) -> Tensor:
    from capsule_nets.ops import winograd_cpu

    panels = weight.unflatten(0, (-1, winograd_cpu.panel_width(len(weight)))).flatten(-2)
    kernel = BOTH_AXES @ panels.movedim((-1, 1, 2), (0, -1, -2)).flatten(1)
    result = features.new_empty(len(features), *features.shape[2:], len(weight)).movedim(-1, 1)
    winograd_cpu.launch(as_slices(features), kernel, as_slices(result), weight[0, 0].numel() // 9)
    return result.detach()  # Not a view, so it may change in place.


class WinogradConvolution(torch.autograd.Function):
    """``conv(features, weight, padding=1)``, in two or three dimensions, with the channels last in memory."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight)
        return convolve_slices(features, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:  # type: ignore[override]
        from capsule_nets.ops import winograd_cpu

        (features, weight), grad = ctx.saved_tensors, grad.movedim(1, -1).contiguous().movedim(-1, 1)
        outputs, inputs, *kernel = weight.shape
        sums = winograd_cpu.launch(as_slices(features), weight.new_empty(0), as_slices(grad), math.prod(kernel[:-2]))
        weight_grad = (BOTH_AXES.T @ sums.flatten(1)).view(3, 3, *kernel[:-2], inputs, outputs)
        mirrored = weight.flip(list(range(2, weight.ndim))).transpose(0, 1)
        features_grad = convolve_slices(grad, mirrored) if ctx.needs_input_grad[0] else None
        return features_grad, weight_grad.movedim((-1, -2, 0, 1), (0, 1, -2, -1))
