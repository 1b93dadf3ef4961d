"""Sliding windows over a scan of any size, for 3D networks and for 2D ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from monai.data.utils import compute_importance_map
from monai.inferers import Inferer, sliding_window_inference
from torch import Tensor
from torch.nn.functional import pad

from capsule_nets.inference.locator import Locator
from capsule_nets.inference.orienter import Orienter
from capsule_transforms.preprocessing.resampling import with_neighbours

STRETCH_STEP = 8
# How much goes through the network in one call: enough to fill the device, and little enough for its cache or memory.
VOXELS_AT_ONCE = {"cpu": 2**17, "cuda": 2**21}
PIXELS_AT_ONCE = {"cpu": 2**15, "cuda": 2**19}


@dataclass
class WindowInferer(Inferer):
    """MONAI's sliding windows, a row of windows at a time, so that a large scan's logits never exist whole.

    Args:
        patch_size: along R, A and S.
        slice_axis: for a 2D network, which takes ``slices`` adjacent slices as channels.
        stretch: along an axis where the scan is at most this many patches long, one window takes all of it.
        mirror_axes: each window's logits are averaged over its mirror images along these axes.
        locator: finds the structures first, so that only the boxes around them are swept.
        orienter: before all else, turns the scan to lie as the training scans did.
    """

    patch_size: Sequence[int]
    slice_axis: int | None = None
    slices: int = 1
    overlap: float = 0.25
    stretch: float = 1.5
    mirror_axes: Sequence[int] = ()
    locator: Locator | None = None
    orienter: Orienter | None = None

    def __call__(self, inputs: Tensor, network: Callable) -> Tensor:  # type: ignore[override]
        return torch.stack([torch.cat(list(self.rows(image, network, image.device)), 1) for image in inputs])

    def window(self, shape: Sequence[int], device: torch.device) -> list[int]:
        sizes = [
            math.ceil(n / STRETCH_STEP) * STRETCH_STEP if size < n <= self.stretch * size else size
            for n, size in zip(shape, self.patch_size)
        ]
        if self.slice_axis is not None:
            sizes[self.slice_axis] = 1
            at_once = PIXELS_AT_ONCE.get(device.type, 1) // math.prod(sizes)
            count = shape[self.slice_axis]
            sizes[self.slice_axis] = math.ceil(count / math.ceil(count / max(at_once, 1)))
        return sizes

    def predict(self, windows: Tensor, network: Callable, mirror_axes: Sequence[int]) -> Tensor:
        axis = self.slice_axis
        if mirror_axes:
            first, *others = mirror_axes
            if first == axis:  # A slice's neighbours are among its channels.
                mirrored = self.predict(windows.unflatten(1, (self.slices, -1)).flip(1).flatten(1, 2), network, others)
            else:
                mirrored = self.predict(windows.flip(2 + first), network, others).flip(2 + first)
            return (self.predict(windows, network, others) + mirrored) / 2
        if axis is None:
            return network(windows).float()
        return network(windows[0].movedim(1 + axis, 0)).float().movedim(0, 1 + axis)[None]

    def rows(self, image: Tensor, network: Callable, device: torch.device) -> Iterator[Tensor]:
        """Yield the logits of ``[channels, R, A, S]`` in consecutive blocks along R."""
        if self.orienter:
            upright = partial(replace(self, orienter=None).rows, network=network, device=device)
            return self.orienter.rows(image.as_subclass(Tensor), upright)
        sweep = partial(self.sweep, network=network, device=device)
        if self.locator is None:
            return sweep(image)
        glance = partial(replace(self, mirror_axes=()).sweep, network=network, device=device)
        return self.locator.rows(image, self.patch_size, glance, sweep)

    def sweep(self, image: Tensor, network: Callable, device: torch.device) -> Iterator[Tensor]:
        axis, length = self.slice_axis, image.shape[1]
        window = self.window(image.shape[1:], device)
        overlap = [0.0 if k == axis else self.overlap for k in range(3)]
        at_once = 1 if axis is not None else max(1, VOXELS_AT_ONCE.get(device.type, 1) // math.prod(window))

        predict = partial(self.predict, network=network, mirror_axes=self.mirror_axes)
        thickness = min(window[0], length)
        count = math.ceil((length - thickness) / max(thickness * (1 - overlap[0]), 1)) + 1
        starts = np.linspace(0, length - thickness, count).round().astype(int).tolist()
        weight = compute_importance_map((thickness,), "gaussian", device=device)
        total = torch.stack([pad(weight, (start, length - thickness - start)) for start in starts]).sum(0)
        unfinished = None
        for start, following in pairwise([*starts, length]):
            stop = start + thickness
            if axis == 0:
                slab = with_neighbours(image, 0, start, stop, self.slices)
            elif axis is None:
                slab = image[:, start:stop]
            else:
                slab = with_neighbours(image[:, start:stop], axis, 0, image.shape[1 + axis], self.slices)
            blended = sliding_window_inference(slab[None].to(device), window, at_once, predict, overlap, "gaussian")
            logits = cast(Tensor, blended)[0].mul_((weight / total[start:stop])[:, None, None])
            if unfinished is not None:
                logits[:, : unfinished.shape[1]] += unfinished
            unfinished = logits[:, following - start :].clone()
            yield logits[:, : following - start]
            del logits, blended
