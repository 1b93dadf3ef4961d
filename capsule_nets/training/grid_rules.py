"""The working resolution, the patch, and whether to locate the structures first."""

import math
from collections import Counter

import numpy as np

from capsule_nets.training.label_rules import Anatomy
from capsule_transforms.io.scans import thick_axis

VOXELS_ACROSS, FEWEST_ACROSS = 13, 3  # Across the thinnest class: those that it needs, and those that it must keep.
MOST_REGION_VOXELS = 3e6  # A short training cannot cover more.
PATCH_VOXELS, PATCH_PIXELS = 40 * 48 * 48, 96**2
MARGIN = 4  # Voxels around a located box.
MOST_LOCATED = 0.25  # Of the scan. Locating a larger box would gain little.
LEAST_COARSENING, MOST_COARSENING = 1.5, 4


def working_spacing(native: np.ndarray, is_flat: np.ndarray, anatomy: Anatomy) -> tuple[np.ndarray, str]:
    """Return the coarsest spacing that resolves the thinnest class. It is never finer than the scans."""
    if not anatomy.cases:
        return native.copy(), "the median of the scans"
    axes = np.arange(3) != thick_axis(native, is_flat)
    thinnest = min(anatomy.thickness(value, axes) for value in anatomy.classes)
    size, reason = thinnest / VOXELS_ACROSS, f"the thinnest class is {thinnest:.3g} across"
    extent = np.median(anatomy.all(0, "extent"), 0)
    while (extent / np.maximum(native, size)).prod() > MOST_REGION_VOXELS and size < thinnest / FEWEST_ACROSS:
        size, reason = 1.02 * size, f"the structures' region is large, and the thinnest class is {thinnest:.3g} across"
    # Resampling blurs, so it is not worth a small gain.
    spacing = np.where(~is_flat & (size > 1.15 * native), float(f"{size:.2g}"), native)
    return spacing, reason + (", so the scans keep their own" if (spacing == native).all() else "")


def region(shape: np.ndarray, spacing: np.ndarray, anatomy: Anatomy) -> np.ndarray:
    """Return the size in voxels of a large case's foreground, with a margin."""
    if not anatomy.cases:
        return shape
    return np.minimum(np.percentile(anatomy.all(0, "extent"), 90, axis=0) / spacing + 2 * MARGIN, shape).round()


def margin(slice_axis: int | None, is_thick: bool) -> list[int]:
    return [2 if is_thick and axis == slice_axis else MARGIN for axis in range(3)]


def has_fixed_places(anatomy: Anatomy) -> bool:
    """Tell whether most cases have the same number of pieces, as organs do and lesions do not."""

    def is_fixed(value: int) -> bool:
        pieces = anatomy.all(value, "pieces").tolist()
        count, cases = Counter(pieces).most_common(1)[0]
        return cases >= 0.8 * len(pieces) and count <= 2 * len(anatomy.classes)

    return is_fixed(0) or all(map(is_fixed, anatomy.classes))


def locator_zoom(
    shape: np.ndarray, spacing: np.ndarray, slice_axis: int | None, anatomy: Anatomy, is_forced: bool
) -> tuple[list[float] | None, str]:
    """Return the locator's grid over the working one, or None where locating would not help or might miss."""
    if not anatomy.cases:
        return None, "the labels are not measured"
    axes = (np.arange(3) != slice_axis) & (shape > 1)
    if not axes.any():
        return None, "the scans are too small"
    patch = (PATCH_VOXELS if slice_axis is None else PATCH_PIXELS) ** (1 / axes.sum())
    wanted = shape[axes].prod() ** (1 / axes.sum()) / patch
    fraction = float((region(shape, spacing, anatomy) / shape)[axes].prod())
    visible = anatomy.thickness(0, axes) / FEWEST_ACROSS / np.median(spacing[axes])
    if not is_forced:
        if wanted < LEAST_COARSENING:
            return None, "a patch sees most of a scan"
        if fraction > MOST_LOCATED:
            return None, "the structures spread over much of a scan"
        if not has_fixed_places(anatomy):
            return None, "the number of pieces varies, and a coarse look might miss one"
        if visible < LEAST_COARSENING:
            return None, "the structures are too thin for a coarse look"
    coarsening = np.clip(min(wanted, visible), LEAST_COARSENING, MOST_COARSENING)
    return np.where(axes, round(1 / coarsening, 2), 1).tolist(), f"the structures' box is {fraction:.0%} of a scan"


def cut_down(patch: np.ndarray, spacing: np.ndarray, most: int, step: int, least: int) -> np.ndarray:
    """Shorten the longest side in millimetres until a laptop can train on the patch."""
    while math.prod(patch) > most:
        patch[np.argmax(patch * spacing * (patch > least))] -= step
    return patch


def fit_patch(region: np.ndarray, spacing: np.ndarray, slice_axis: int | None, *, grows: bool) -> list[int]:
    """Fit the patch to a region. One that ``grows`` spends the whole budget, on the context around a small box."""
    most, step = (PATCH_VOXELS, 8) if slice_axis is None else (PATCH_PIXELS, 16)
    is_free = np.arange(3) != slice_axis
    patch = np.where(is_free, np.maximum(np.round(region / step) * step, 16), 1).astype(int)
    while grows and math.prod(patch) < most:
        patch += step * is_free
    return at_least_32(cut_down(patch, spacing, int(1.07 * most), step, 16), region)


def plain_patch(shape: np.ndarray, spacing: np.ndarray, slice_axis: int | None) -> list[int]:
    """Return the median scan in steps of 16, up to 64³ voxels or 128² pixels."""
    patch = np.where(np.arange(3) != slice_axis, np.maximum(shape // 16, 1) * 16, 1).astype(int)
    return at_least_32(cut_down(patch, spacing, 64**3 if slice_axis is None else 128**2, 16, 16), shape)


def at_least_32(patch: np.ndarray, shape: np.ndarray) -> list[int]:
    """Lengthen one side of a tiny patch. After four halvings, a U-Net still needs two voxels to normalise."""
    if patch.max() < 32:
        patch[np.argmax(shape * (patch > 1))] = 32
    return patch.tolist()
