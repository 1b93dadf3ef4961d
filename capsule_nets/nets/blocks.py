"""The plain convolution blocks of 3D-UCaps' stem and decoder."""

from typing import Any, Literal

import torch
from monai.networks.layers import get_act_layer
from torch import Tensor, nn

from capsule_nets.ops.convolution import CONVOLUTIONS
from capsule_nets.ops.routing import is_exporting

Norm = Literal["batch", "instance"]


def spatial_mean(features: Tensor) -> Tensor:
    return features.mean(tuple(range(2, features.ndim)), keepdim=True)


class Standardise(torch.autograd.Function):
    """Keeps only its output for the backward pass, which the activation after it keeps anyway."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        widest = torch.float32 if features.is_mps else torch.float64
        centred = features - spatial_mean(features)
        scale = (spatial_mean(centred * centred).to(widest) + 1e-5).rsqrt().to(features.dtype)
        ctx.save_for_backward(centred.mul_(scale), scale)
        return centred

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        output, scale = ctx.saved_tensors
        return (grad - spatial_mean(grad)).addcmul_(output, -spatial_mean(grad * output)).mul_(scale)


class InstanceNorm(nn.Module):
    """Non-affine, and with the channels last.

    Torch's own moves them first, and on a card gives a whole channel to one block of threads. Its ``group_norm``
    keeps the layout, but there loses so many digits on the CPU that gradients are off by 1e-3.
    """

    def forward(self, features: Tensor) -> Tensor:
        if is_exporting() or features.dtype == torch.float16:  # Squares would overflow fp16.
            return nn.functional.instance_norm(features)
        return Standardise.apply(features)


def conv_block(
    spatial_dims: int, inputs: int, outputs: int, kernel_size: int, dilation: int, norm: Norm, act: str
) -> nn.Sequential:
    if norm not in ("batch", "instance"):
        raise ValueError(f"norm must be batch or instance, not {norm!r}.")
    padding, batch_norm = dilation * (kernel_size // 2), nn.BatchNorm2d if spatial_dims == 2 else nn.BatchNorm3d
    return nn.Sequential(
        CONVOLUTIONS[spatial_dims](inputs, outputs, kernel_size, padding=padding, dilation=dilation, bias=False),
        batch_norm(outputs) if norm == "batch" else InstanceNorm(),
        nn.ReLU(inplace=True) if (norm, act) == ("batch", "relu") else get_act_layer(act),
    )
