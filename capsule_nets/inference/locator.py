"""Locate, then refine: a coarse look at the whole scan chooses the boxes that are segmented at full resolution."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from capsule_transforms.datasets.structures import enclosing
from capsule_transforms.preprocessing.resampling import VALUES_AT_ONCE, resize, zoomed_shape

Box = tuple[slice, ...]
Sweep = Callable[[Tensor], Iterator[Tensor]]
CERTAIN = 20.0  # The background's lead outside the boxes, as a logit.
MOST_PLACES, MOST_GROWTHS = 8, 3
MOST_VALUES = 2**27  # The logits of larger boxes are not held whole.
TOO_SMALL = 0.25  # Of the smallest that a class was in training.


@dataclass(kw_only=True)
class Locator:
    """The same network serves both looks, since it is trained on coarse patches too.

    A locator's mistake costs only time. Every place that it finds is refined, a box grows while the mask touches its
    side, and the whole scan is swept if the boxes hold nothing, or too little of a class that every training case had.

    Args:
        zoom: the coarse grid over the working one, along R, A and S.
        margin: working voxels around each place.
        least_voxels: for each foreground class, the fewest that a training case had.
        scales: each box is segmented at these sizes, and the logits are averaged.
    """

    zoom: Sequence[float]
    margin: Sequence[int]
    least_voxels: Sequence[int] = ()
    scales: Sequence[float] = (1.0,)

    def rows(self, image: Tensor, window: Sequence[int], glance: Sweep, sweep: Sweep) -> Iterator[Tensor]:
        """Yield the logits of ``[channels, R, A, S]`` in consecutive blocks along R."""
        shape = image.shape[1:]
        coarse = resize(image, zoomed_shape(shape, self.zoom))
        blocks = [(len(block), 1 - block.softmax(0)[0]) for block in glance(coarse)]
        classes, foreground = blocks[0][0], torch.cat([block for _, block in blocks]).cpu().numpy()
        boxes, refined = self.places(foreground, shape, window), {}
        for _ in range(MOST_GROWTHS + 1):
            if not boxes or sum(map(volume_of, boxes)) > min(MOST_VALUES / classes, 0.7 * np.prod(shape)):
                break
            for box in boxes:
                if str(box) not in refined:
                    refined[str(box)] = self.refine(image[:, *box], sweep)
            found = [(box, refined[str(box)]) for box in boxes]
            masks = [logits.max(0).indices for _, logits in found]
            grown = merged([self.grown(box, mask, shape, window) for box, mask in zip(boxes, masks)])
            if grown == boxes:
                if self.is_enough(masks, classes):
                    return pasted(found, shape)
                break
            boxes = grown
        return sweep(image)

    def refine(self, part: Tensor, sweep: Sweep) -> Tensor:
        shape, is_zoomed = part.shape[1:], np.not_equal(self.zoom, 1)
        scaled = (resize(part, zoomed_shape(shape, np.where(is_zoomed, scale, 1))) for scale in self.scales)
        return reduce(torch.add, (resize(torch.cat(list(sweep(each)), 1), shape) for each in scaled)) / len(self.scales)

    def places(self, foreground: np.ndarray, shape: Sequence[int], window: Sequence[int]) -> list[Box]:
        """Return a box on the working grid, at least a window in size, around each of the likeliest places."""
        pieces, count = ndimage.label(foreground > max(0.5 * foreground.max(), 0.05), np.ones((3, 3, 3)))
        masses = np.bincount(pieces.ravel(), foreground.ravel(), count + 1)[1:]
        spans, scale, boxes = ndimage.find_objects(pieces), np.divide(shape, foreground.shape), []
        for index in np.argsort(-masses)[:MOST_PLACES]:
            low, high = (scale * [getattr(side, end) for side in spans[index]] for end in ("start", "stop"))
            size = np.minimum(np.maximum(np.ceil(high - low) + 2 * np.array(self.margin), window), shape).astype(int)
            corner = np.clip(np.round((low + high - size) / 2), 0, shape - size).astype(int)
            boxes.append(tuple(map(slice, corner.tolist(), (corner + size).tolist())))
        return merged(boxes)

    def grown(self, box: Box, mask: Tensor, shape: Sequence[int], window: Sequence[int]) -> Box:
        """Move out each side of the box that the mask touches."""
        sides = []
        for axis, side in enumerate(box):
            step = max(window[axis] // 3, 2 * self.margin[axis])
            before, after = (step * bool(mask.select(axis, end).any()) for end in (0, -1))
            sides.append(slice(max(side.start - before, 0), min(side.stop + after, shape[axis])))
        return tuple(sides)

    def is_enough(self, masks: Sequence[Tensor], classes: int) -> bool:
        counts = sum(mask.flatten().bincount(minlength=classes)[1:].cpu().numpy() for mask in masks)
        return bool(np.any(counts) and np.all(counts >= TOO_SMALL * np.array(self.least_voxels or 0)))


def volume_of(box: Box) -> int:
    return int(np.prod([side.stop - side.start for side in box]))


def merged(boxes: list[Box]) -> list[Box]:
    """Replace boxes that overlap by one around them."""
    for k, first in enumerate(boxes):
        for second in boxes[k + 1 :]:
            if all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second)):
                return merged([enclosing([first, second]), *(box for box in boxes if box not in (first, second))])
    return boxes


def pasted(found: Sequence[tuple[Box, Tensor]], shape: Sequence[int]) -> Iterator[Tensor]:
    """Yield the logits of the whole grid, which is background outside the boxes."""
    some = found[0][1]
    at_once = max(1, VALUES_AT_ONCE // (len(some) * shape[1] * shape[2]))
    for start in range(0, shape[0], at_once):
        block = some.new_zeros(len(some), min(at_once, shape[0] - start), *shape[1:])
        block[0] = CERTAIN
        for (rows, *others), logits in found:
            first, end = max(rows.start, start), min(rows.stop, start + at_once)
            if first < end:
                block[:, first - start : end - start, *others] = logits[:, first - rows.start : end - rows.start]
        yield block
