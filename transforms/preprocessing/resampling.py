"""Changing the grid of a volume, which keeps covering the same box in the world."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from nibabel.affines import from_matvec
from torch import Tensor
from torch.nn.functional import interpolate

from capsule_transforms.errors import InputError
from capsule_transforms.io.scans import MOST_VOXELS

MOST_ZOOM = 20
VALUES_AT_ONCE = 2**24


def zoomed_shape(shape: Sequence[int], zoom: Sequence[float] | np.ndarray) -> list[int]:
    """Scale a grid's size. A lone slice stays one."""
    sizes = np.maximum(np.round(np.multiply(shape, np.round(zoom, 3))), 1)
    return np.where(np.equal(shape, 1), 1, sizes).astype(int).tolist()


def filter_matrix(source: int, target: int) -> Tensor:
    """Return the ``[target, source]`` weights of linear resampling, widened to cover the voxel where it shrinks."""
    scale = source / target
    distances = (torch.arange(target)[:, None] + 0.5) * scale - (torch.arange(source) + 0.5)
    weights = (1 - distances.abs() / max(scale, 1)).relu()
    return weights / weights.sum(1, keepdim=True)


def resize(volume: Tensor, size: Sequence[int], antialias: bool = True) -> Tensor:
    """Resample ``[channels, R, A, S]`` linearly. With ``antialias``, a coarser voxel averages all that it covers."""
    if not antialias and volume.shape[1:] != tuple(size):
        return interpolate(volume[None], list(size), mode="trilinear")[0]
    # Torch's own antialiasing takes only two axes, and is wrong where the second has one voxel.
    for axis, target in enumerate(size, 1):
        if (source := volume.shape[axis]) != target:
            weights, shape = filter_matrix(source, target).to(volume.device), volume.shape
            columns = volume.reshape(-1, source, shape[axis + 1 :].numel())
            product = columns[..., 0] @ weights.T if columns.shape[2] == 1 else weights @ columns
            volume = product.view(*shape[:axis], target, *shape[axis + 1 :])
    return volume


@dataclass(kw_only=True)
class Resampled(Transform):
    """Resamples ``image``, on RAS axes, to about ``spacing``. MONAI's ``Spacingd`` cannot average when it shrinks.

    Args:
        spacing: millimetres along R, A and S.
        keep_axis: an axis whose slices stay as they are.
        antialias: average the voxels that a coarser voxel covers.
    """

    spacing: Sequence[float]
    keep_axis: int | None = None
    antialias: bool = True

    def shape_of(self, path: Path | str, shape: Sequence[int], spacing: np.ndarray) -> list[int]:
        resampled = [axis for axis in range(3) if axis != self.keep_axis and shape[axis] > 1]
        zoom = np.array([spacing[axis] / self.spacing[axis] if axis in resampled else 1.0 for axis in range(3)])
        size, overall = zoomed_shape(shape, zoom), zoom.prod() ** (1 / max(len(resampled), 1))
        if not 1 / MOST_ZOOM**2 < overall < MOST_ZOOM or np.prod(size, dtype=float) > MOST_VOXELS:
            raise InputError(
                f"{path} has voxels of {np.round(spacing, 4).tolist()} mm, too far from the model's {self.spacing}. "
                "Check the spacing and its unit in the header."
            )
        if self.keep_axis is not None and shape[self.keep_axis] > 1 and 1 in shape:
            raise InputError(f"{path} is one slice in another plane than the model's. Check its header's directions.")
        return size

    def __call__(self, data: dict) -> dict:
        image, affine = data["image"].as_tensor(), data["image"].affine.numpy()
        size = self.shape_of(data["image_files"][0], image.shape[1:], np.linalg.norm(affine[:3, :3], axis=0))
        steps = np.divide(image.shape[1:], size)
        affine = torch.tensor(affine @ from_matvec(np.diag(steps), (steps - 1) / 2))
        return data | {"image": MetaTensor(resize(image, size, self.antialias), affine=affine)}


def resample_rows(blocks: Iterator[Tensor], rows: int, shape: Sequence[int], classes: int) -> Iterator[Tensor]:
    """Linearly resample a volume to ``shape`` without ever holding all of it.

    It arrives as blocks ``[classes, some of its rows, A, S]``, and leaves in blocks that depend only on ``shape``
    and ``classes``, so that the streams of several models line up.
    """
    held, first = next(blocks), 0
    at_once = max(1, VALUES_AT_ONCE // (classes * shape[1] * shape[2]))
    for wanted in torch.arange(shape[0], dtype=torch.float64).split(at_once):
        source = ((wanted + 0.5) * rows / shape[0] - 0.5).clamp(0, rows - 1)
        below, above = source.floor().long(), source.ceil().long()
        while first + held.shape[1] <= above[-1]:
            done = min(int(below[0]) - first, held.shape[1])
            held, first = torch.cat([held[:, done:], next(blocks)], 1), first + done
        if rows == shape[0]:
            block = held[:, below[0] - first : above[-1] - first + 1]
        else:
            block = held[:, below - first].lerp_(held[:, above - first], (source - below).to(held)[:, None, None])
        yield block if block.shape[2:] == tuple(shape[1:]) else interpolate(block, list(shape[1:]), mode="bilinear")


def clamped_slices(image: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Slices ``start`` to ``stop`` of ``[channels, R, A, S]``. The first and last stand in for those beyond them."""
    indices = torch.arange(start, stop, device=image.device).clamp(0, image.shape[1 + axis] - 1)
    return image.index_select(1 + axis, indices)


def with_neighbours(image: Tensor, axis: int, start: int, stop: int, count: int) -> Tensor:
    """Slices ``start`` to ``stop``, each with ``count`` adjacent ones as channels."""
    shifts = range(-(count // 2), count - count // 2)
    return torch.cat([clamped_slices(image, axis, start + shift, stop + shift) for shift in shifts])
