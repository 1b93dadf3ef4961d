"""The seven views of the pretext task (Fig. 1.10). Each maps a z-scored ``[channels, *grid]`` to the same shape."""

from collections.abc import Callable
from functools import partial

import torch
from monai.networks.layers import GaussianFilter
from torch import Tensor

SWAPS = 4
BAND_EDGES = (-float("inf"), -0.43, 0.43, float("inf"))  # The thirds of a normal distribution.


def identity(image: Tensor) -> Tensor:
    return image


def zero_channel(image: Tensor, index: int) -> Tensor:
    """The chapter zeroes red, green or blue. A scan loses that modality if it has others, else that intensity band."""
    if len(image) > max(index, 1):
        return torch.cat([image[:index], torch.zeros_like(image[:1]), image[index + 1 :]])
    return image.masked_fill((image >= BAND_EDGES[index]) & (image < BAND_EDGES[index + 1]), 0)


def swap_patches(image: Tensor) -> Tensor:
    def draw_box() -> tuple[slice, ...]:
        sizes = [(n, max(n // 5, 1)) for n in image.shape[1:]]
        return slice(None), *(slice(k := int(torch.randint(n - size + 1, ())), k + size) for n, size in sizes)

    image = image.clone()
    for _ in range(SWAPS):
        first, second = draw_box(), draw_box()
        image[first], image[second] = image[second].clone(), image[first].clone()
    return image


def blur(image: Tensor) -> Tensor:
    return GaussianFilter(image.ndim - 1, 0.5 + float(torch.rand(())))(image[None])[0]


def add_noise(image: Tensor) -> Tensor:
    return image + (0.1 + 0.3 * float(torch.rand(()))) * torch.randn_like(image)


VIEWS: tuple[Callable[[Tensor], Tensor], ...] = (
    identity,
    *(partial(zero_channel, index=index) for index in range(3)),
    swap_patches,
    blur,
    add_noise,
)


def view_pairs(images: Tensor) -> Tensor:
    """Two different random views of each of ``B`` images: all first views, then all second views."""
    chosen = [torch.randperm(len(VIEWS))[:2].tolist() for _ in images]
    return torch.stack([VIEWS[pair[k]](image) for k in (0, 1) for image, pair in zip(images, chosen)])
