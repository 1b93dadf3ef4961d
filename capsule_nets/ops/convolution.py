"""The fastest form of each convolution, for the device and the sizes at hand. All give the module's own result."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from capsule_nets.ops import spectral, winograd
from capsule_nets.ops.routing import is_exporting


def channels_last(features: Tensor) -> Tensor:
    """Convolutions are fastest in this layout, and keep it."""
    if is_exporting():
        return features
    moved = features.movedim(1, -1)
    # Through one axis, since contiguous() leaves a batch of one with any stride, and torch then misreads the layout.
    return moved.contiguous().view(-1).view(moved.shape).movedim(-1, 1)


def convolve_densely(conv: nn.modules.conv._ConvNd, features: Tensor) -> Tensor:
    """Convolve with the groups on the diagonal of one kernel. Despite the zeros, cuDNN is far faster so."""
    weight = torch.diag_embed(conv.weight.unflatten(0, (conv.groups, -1)).movedim(0, -1), dim1=0, dim2=2)
    function = torch.conv2d if features.ndim == 4 else torch.conv3d
    return function(features, weight.flatten(2, 3).flatten(0, 1), conv.bias, conv.stride, conv.padding)


def in_safe_precision(
    convolution: Callable[[Tensor], Tensor], conv: nn.modules.conv._ConvNd, features: Tensor
) -> Tensor:
    """Apply ``conv`` in fp32 where its kernel is wider than the grid.

    There, oneDNN's bf16 gradient of the weights is wrong, or reads memory that is not its own (torch 2.13, AVX-512).
    """
    reaches = (dilation * (size - 1) for size, dilation in zip(conv.kernel_size, conv.dilation))
    is_mixed = features.is_cpu and torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    if not is_mixed or all(side > reach for side, reach in zip(features.shape[2:], reaches)):
        return convolution(features)
    with torch.autocast("cpu", enabled=False):
        return convolution(features.float()).to(torch.get_autocast_dtype("cpu"))


def make_safe(network: nn.Module) -> None:
    """Give the convolutions of any network, such as one of MONAI's, that guard."""
    for conv in network.modules():
        if isinstance(conv, nn.modules.conv._ConvNd):
            conv.forward = partial(in_safe_precision, conv.forward, conv)  # type: ignore[method-assign]


def convolve_slab(conv: nn.modules.conv._ConvNd, features: Tensor) -> Tensor:
    """Convolve features that are already padded along their first axis."""
    function = torch.conv2d if features.ndim == 4 else torch.conv3d
    arguments = conv.weight, conv.bias, conv.stride, (0, *conv.padding[1:]), 1, conv.groups
    return in_safe_precision(lambda slab: function(slab, *arguments), conv, features)


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result.add_(bias.view(-1, *[1] * (result.ndim - 2)))


def convolve(conv: nn.modules.conv._ConvNd, features: Tensor) -> Tensor:
    """Compute ``conv(features)``, for a kernel that is centred and alike on all axes."""
    own = super(FastestForm, conv).forward if isinstance(conv, FastestForm) else conv
    standard = partial(in_safe_precision, own, conv)
    if conv.transposed or is_exporting():
        return standard(features)
    if features.is_cuda and conv.groups > 1:
        return convolve_densely(conv, features)
    if not features.is_cpu or conv.groups > 1 or conv.weight.dtype != torch.float32 or torch.compiler.is_compiling():
        return standard(features)
    is_dense = conv.stride[0] == 1
    if is_dense and conv.kernel_size[0] == 1:  # Torch's gradient would have the channels first, and slow all below.
        return functional.linear(features.movedim(1, -1), conv.weight.flatten(1), conv.bias).movedim(-1, 1)
    if is_dense and winograd.is_faster(features, conv.weight, conv.dilation[0]):
        return with_bias(winograd.WinogradConvolution.apply(features, conv.weight), conv.bias)
    if is_dense and spectral.is_faster(features, conv.weight, conv.dilation[0]):
        return with_bias(spectral.SpectralConvolution.apply(features, conv.weight, conv.dilation[0]), conv.bias)
    if len(features) == 1 and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu"):
        padding = list(map(int, conv.padding))
        # For one small scan, torch would choose a form that is several times slower.
        return torch.mkldnn_convolution(features, conv.weight, conv.bias, padding, conv.stride, conv.dilation, 1)
    return standard(features)


class FastestForm(nn.modules.conv._ConvNd):
    def forward(self, features: Tensor) -> Tensor:
        return convolve(self, features)


class Conv2d(FastestForm, nn.Conv2d):
    pass


class Conv3d(FastestForm, nn.Conv3d):
    pass


CONVOLUTIONS: dict[int, type[Conv2d | Conv3d]] = {2: Conv2d, 3: Conv3d}
