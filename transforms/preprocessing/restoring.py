"""Post-processing: from logits on the model's grid to class indices on the scan's own voxels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from monai.transforms import Transform
from scipy import ndimage
from torch import Tensor

from capsule_transforms.errors import InputError
from capsule_transforms.io.scans import GRID_TOLERANCE
from capsule_transforms.preprocessing.loading import scan_grid
from capsule_transforms.preprocessing.resampling import VALUES_AT_ONCE, resample_rows


class Logits(NamedTuple):
    """A model's ``[classes, R, A, S]`` in consecutive blocks along R, so that they never exist whole."""

    blocks: Iterator[Tensor]
    shape: tuple[int, ...]


def check_same_box(data: dict) -> None:
    """Refuse a prepared image that does not span the scan on RAS axes, since its mask would land elsewhere."""
    grid, image = scan_grid(data).to_ras(), data["image"]
    corners = np.array(list(product((0, 1), repeat=3)))
    prepared, own = (np.c_[corners * shape - 0.5, np.ones(8)].T for shape in (image.shape[1:], grid.shape))
    if np.abs(np.linalg.inv(grid.affine) @ image.affine.cpu().numpy() @ prepared - own).max() > GRID_TOLERANCE:
        raise InputError(
            f"preprocessing crops, pads or turns {grid.path}, so the mask could not be put back. Keep Orientationd "
            "at RAS, and change the grid only with Resampled."
        )


def restored_blocks(members: Sequence[Logits], shape: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Yield the members' mean probabilities on a grid of ``shape``, with the rows that each block covers."""

    def probabilities(logits: Logits) -> Iterator[Tensor]:
        rows = max(1, VALUES_AT_ONCE * logits.shape[1] // int(np.prod(logits.shape)))
        parts = (part.float().softmax(0) for block in logits.blocks for part in block.split(rows, 1))
        return resample_rows(parts, logits.shape[1], shape, logits.shape[0])

    row = 0
    for blocks in zip(*map(probabilities, members)):
        mean = torch.stack(blocks).mean(0) if len(blocks) > 1 else blocks[0]
        yield slice(row, row + mean.shape[1]), mean
        row += mean.shape[1]


class RestoreClassesd(Transform):
    """Turns the logits in ``pred`` into probabilities, resamples those to the scan, and takes the likeliest class.

    It does the work of MONAI's ``Activationsd``, ``Invertd`` and ``AsDiscreted`` a few rows at a time. Whole, the
    probabilities of a 512 × 512 × 600 scan with 14 classes would take 8.8 GB. ``pred`` becomes ``[1, R, A, S]``.
    A function ``on_block(rows, probabilities, max_probability, classes)`` in the data sees each block.
    """

    def __call__(self, data: dict) -> dict:
        members, grid = data["pred"], scan_grid(data).to_ras()
        if isinstance(members, Tensor):
            check_same_box(data)
            members = [Logits(iter([members.as_subclass(Tensor)]), tuple(members.shape))]
        classes = torch.empty((1, *grid.shape), dtype=torch.uint8)
        for rows, probabilities in restored_blocks(members, grid.shape):
            best = probabilities.max(0)
            if not best.values.sum().isfinite():
                raise InputError(f"The network gives NaN for {grid.path}. Check its values, or try --precision fp32.")
            classes[0, rows] = best.indices
            if on_block := data.get("on_block"):
                on_block(rows, probabilities, best.values, best.indices)
        return data | {"pred": classes}


@dataclass(kw_only=True)
class KeepLargestd(Transform):
    """Keeps only the largest connected piece of some classes in ``pred``.

    MONAI's ``KeepLargestConnectedComponentd`` labels the whole scan for each class, and needs scikit-image.

    Args:
        classes: the class indices to clean, each by itself. True takes all of the foreground as one.
        together: the classes touch, so first keep only the piece of foreground that holds the most of them all.
    """

    classes: Sequence[int] | bool
    together: bool = False

    def __call__(self, data: dict) -> dict:
        mask = data["pred"][0].numpy()
        for box in ndimage.find_objects((mask > 0).view(np.uint8)) if self.together else ():
            pieces, count = ndimage.label(is_marked := mask[box] > 0, np.ones((3, 3, 3)))
            width = int(mask[box].max()) + 1
            sizes = np.bincount(pieces[is_marked] * width + mask[box][is_marked], minlength=(count + 1) * width)
            mask[box][pieces != np.log1p(sizes.reshape(-1, width)).sum(1).argmax()] = 0
        groups = (mask > 0).view(np.uint8) if self.classes is True else mask
        for index, box in enumerate(ndimage.find_objects(groups), 1):
            if box and (self.classes is True or index in (self.classes or ())):
                pieces = ndimage.label(groups[box] == index, np.ones((3, 3, 3)))[0]
                mask[box][(pieces > 0) & (pieces != 1 + np.bincount(pieces[pieces > 0])[1:].argmax())] = 0
        return data


class RestoreAxesd(Transform):
    """Flips and reorders ``pred`` from RAS axes to those of the scan's file."""

    def __call__(self, data: dict) -> dict:
        grid = scan_grid(data)
        mask = np.ascontiguousarray(grid.on_own_axes(np.asarray(data["pred"][0])))
        return data | {"pred": torch.from_numpy(mask)[None], "image_meta_dict": {"original_affine": grid.affine}}
