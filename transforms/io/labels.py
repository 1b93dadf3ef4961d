"""Label files: from what is stored to label values, and from those to class indices."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from capsule_transforms.errors import InputError
from capsule_transforms.io import files
from capsule_transforms.io.grids import on_grid_of_image
from capsule_transforms.io.pictures import read_picture_mask
from capsule_transforms.io.reading import read_scan, reading
from capsule_transforms.io.scans import Scan
from capsule_transforms.io.segments import Labels, is_folder_of_masks, merge_masks, merge_segments, segments_in

# Rescaling to 8 or 16 bits on saving moves a value by a few hundredths.
ROUNDING = 0.1
# More distinct values than this, undeclared, are an image or a smoothed mask.
MOST_UNDECLARED = 32


def read_label(path: Path, image: Scan, labels: Labels | None = None) -> np.ndarray:
    """Read label values ``[X, Y, Z]`` on the image's axes. Classes that a file names take their value in ``labels``."""
    if is_folder_of_masks(path):
        return merge_masks(path, labels or {}, lambda each: read_label(each, image) > 0)
    if files.is_picture(path):
        with reading(path):
            stored = Scan(path, read_picture_mask(path, labels or {}).T[None, :, :, None], np.eye(4))
    else:
        stored = read_scan(path)
    if segments := segments_in(path):
        merged = replace(stored, voxels=merge_segments(stored, segments, labels or {})[None])
        return whole_numbers(on_grid_of_image(merged, image, may_be_cropped=True), path)
    if len(stored.voxels) != 1:
        raise InputError(f"{path} has {len(stored.voxels)} channels or colours. Save a label as one number a voxel.")
    return whole_numbers(on_grid_of_image(stored, image), path)


def whole_numbers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind == "f":
        exact = np.where(np.isnan(values), 0, values)  # Masking tools leave NaN for background.
        values = np.rint(exact)
        if not np.isfinite(exact).all() or np.abs(exact - values).max() > ROUNDING:
            raise InputError(f"{path} holds fractions, as after interpolation. Resample it with nearest neighbours.")
    if values.min() < 0 or values.max() >= 2**16:
        raise InputError(f"{path} holds values from {values.min()} to {values.max()}. Use labels from 0 to 65535.")
    return values.astype(np.uint8 if values.max() < 256 else np.uint16, copy=False)


def count_values(values: np.ndarray) -> dict[int, int]:
    flat = values.ravel("K")
    found, counts = np.unique(flat[flat != 0], return_counts=True)
    return {0: flat.size - int(counts.sum())} | dict(zip(found.tolist(), counts.tolist()))


def discover_labels(found: Collection[Collection[int]], source: Path) -> dict[int, str]:
    """The labels of a data set that declares none, from the values in each of its files."""
    values = {value for each in found for value in each} - {0}
    if values == {1, 255} and not any({1, 255} <= set(each) for each in found):
        values = {1}
    if not values:
        raise InputError(f"Every label beside {source} is empty. Check that these are the right files.")
    if len(values) > MOST_UNDECLARED:
        raise InputError(
            f"The labels beside {source} hold {len(values)} values, as smoothed masks do. "
            "Save them without smoothing or, if they are all classes, name them in dataset.json."
        )
    return {0: "background"} | {value: f"label {value}" for value in sorted(values)}


def class_indices(
    path: Path, found: Collection[int], labels: Mapping[int, str], aliases: Mapping[int, int]
) -> dict[int, int]:
    """From the values in one file to class indices. A file uses either the labels or their aliases."""
    index = {value: k for k, value in enumerate(labels)}
    if len(index) == 2:
        aliases = {255: max(index), 1: max(index)} if max(index) in (1, 255) else aliases
    for mapping in (index, {0: 0} | {alias: index[value] for alias, value in aliases.items() if value in index}):
        if set(found) <= mapping.keys() and len({mapping[value] for value in found}) == len(found):
            return mapping
    unknown = sorted(set(found) - index.keys())
    raise InputError(
        f"{path} holds the value {', '.join(map(str, unknown[:8]))}, but the labels are {list(labels)}. "
        "Correct the file, or declare the value in dataset.json."
    )


def read_classes(path: Path, image: Scan, labels: Mapping[int, str], aliases: Mapping[int, int]) -> np.ndarray:
    """Class indices ``[X, Y, Z]`` on the image's axes."""
    values = read_label(path, image, dict(labels))
    mapping = class_indices(path, count_values(values), labels, aliases)
    table = np.zeros(2**16, np.uint8)
    table[list(mapping)] = list(mapping.values())
    return table[values]
