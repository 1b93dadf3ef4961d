"""To the model's grid and intensities, and back to the scan's own grid."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from nibabel.orientations import apply_orientation, axcodes2ornt, ornt_transform
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import interpolate

from capsule_transforms.errors import InputError
from capsule_transforms.files import is_picture
from capsule_transforms.plan import Plan
from capsule_transforms.scans import MOST_VOXELS, Scan
from capsule_transforms.stripes import remove_stripes

MOST_ZOOM = 10
VALUES_AT_ONCE = 2**24


def model_shape(path: Path, shape: Sequence[int], spacing: np.ndarray, plan: Plan) -> list[int]:
    """The size at the model's spacing of a grid on RAS axes. A 2D model's slices, and lone ones, stay as they are."""
    if is_picture(path) != plan.pictures:
        kind = "pictures, such as PNG" if plan.pictures else "scans with a spacing and an orientation, such as NIfTI"
        raise InputError(f"{path} does not suit a model of {kind}. Give it in that form.")
    resampled = [axis for axis in range(3) if axis != plan.slice_axis and shape[axis] > 1]
    zoom = np.array([spacing[axis] / plan.spacing[axis] if axis in resampled else 1.0 for axis in range(3)])
    sizes = np.maximum(np.round(np.multiply(shape, zoom.round(3))), 1)
    overall = zoom.prod() ** (1 / max(len(resampled), 1))
    if not 1 / MOST_ZOOM < overall < MOST_ZOOM or sizes.prod() * len(plan.channels) > MOST_VOXELS:
        raise InputError(
            f"{path} has voxels of {np.round(spacing, 4).tolist()} mm, too far from the model's {plan.spacing}. "
            "Check the spacing and its unit in the header."
        )
    if plan.slice_axis is not None and shape[plan.slice_axis] > 1 and 1 in shape:
        raise InputError(f"{path} is one slice in another plane than the model's. Check the directions in its header.")
    return sizes.astype(int).tolist()


def is_more_than_a_mask(channel: np.ndarray) -> bool:
    """Where all other voxels are alike, the zeros are the picture."""
    values = channel[np.isfinite(channel) & (channel != 0)]
    return values.size > 0 and values.min() < values.max()


def normalise(channel: np.ndarray, window: Sequence[float] | None, ignore_zeros: bool = False) -> None:
    """In place. A missing voxel takes the mean."""
    missing = ~np.isfinite(channel)
    if window is None:
        if ignore_zeros and is_more_than_a_mask(channel):
            missing |= channel == 0
        deviation, mean = (
            float(x) for x in torch.std_mean(torch.from_numpy(channel[~missing] if missing.any() else channel))
        )
    else:
        low, high, mean, deviation = window
        channel.clip(low, high, out=channel)
    channel -= mean
    channel /= deviation or 1.0
    channel[missing] = 0


def prepare_image(scan: Scan, plan: Plan) -> Tensor:
    """``[channels, R, A, S]`` in float32, normalised, at the model's spacing."""
    scan = scan.upright()
    size = model_shape(scan.path, scan.shape, scan.spacing, plan)
    voxels = np.array(scan.voxels, np.float32, order="C")
    for channel, window in zip(voxels, plan.windows, strict=True):
        normalise(channel, window, plan.ignore_zeros)
        if plan.remove_stripes and window is None and remove_stripes(torch.from_numpy(channel)):
            normalise(channel, None)
    image = torch.from_numpy(voxels)
    return image if size == list(scan.shape) else interpolate(image[None], size, mode="trilinear")[0]


def prepare_label(classes: np.ndarray, scan: Scan, size: Sequence[int]) -> Tensor:
    """Class indices on the scan's axes, as ``[1, R, A, S]`` of the prepared image's ``size``."""
    label = torch.from_numpy(np.array(apply_orientation(classes, scan.orientation), order="C"))[None]
    return label if label.shape[1:] == tuple(size) else interpolate(label[None], list(size), mode="nearest-exact")[0]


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


def keep_largest_component(classes: np.ndarray) -> None:
    """In place. All classes count as one foreground."""
    for box in ndimage.find_objects((classes > 0).view(np.uint8)):
        pieces = ndimage.label(classes[box], np.ones((3, 3, 3)))[0]
        classes[box][pieces != 1 + np.bincount(pieces[pieces > 0])[1:].argmax()] = 0


def finish_mask(upright: np.ndarray, scan: Scan, plan: Plan) -> np.ndarray:
    """From the likeliest classes on RAS axes, to the mask's classes on the file's axes."""
    if plan.largest_component:
        keep_largest_component(upright)
    return to_own_axes(upright, scan)


def own_axes(scan: Scan) -> np.ndarray:
    """The flips and the order that lead from RAS axes to those of the scan's file."""
    return ornt_transform(axcodes2ornt("RAS"), scan.orientation)


def to_own_axes(upright: np.ndarray, scan: Scan) -> np.ndarray:
    """From RAS axes, which come first, to those of the scan's file."""
    return apply_orientation(upright, own_axes(scan))


def clamped_slices(image: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Slices ``start`` to ``stop`` of ``[channels, R, A, S]``. The first and last stand in for those beyond them."""
    indices = torch.arange(start, stop, device=image.device).clamp(0, image.shape[1 + axis] - 1)
    return image.index_select(1 + axis, indices)


def with_neighbours(image: Tensor, axis: int, start: int, stop: int, count: int) -> Tensor:
    """Slices ``start`` to ``stop``, each with ``count`` adjacent ones as channels."""
    shifts = range(-(count // 2), count - count // 2)
    return torch.cat([clamped_slices(image, axis, start + shift, stop + shift) for shift in shifts])
