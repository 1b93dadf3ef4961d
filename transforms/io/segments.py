"""Labels whose classes go by name, not by value: 3D Slicer's segments, a file for each structure, and colours."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io import files
from capsule_transforms.io.pictures import BLACK, mask_pixels
from capsule_transforms.io.reading import reading
from capsule_transforms.io.scans import Scan

if TYPE_CHECKING:
    from capsule_transforms.io.itk_formats import Segment

Labels = dict[int, str]  # From value to name, with the background first.
PLACEHOLDER = re.compile(r"(segment|label)[_ ]?\d+", re.IGNORECASE)
MOST_COLOURS = 32
NOT_STRUCTURES = ("background", "foreground_scribbles", "background_scribbles")


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def value_named(name: str, labels: Labels, source: object) -> int:
    values = {plain(each): value for value, each in labels.items()} | dict.fromkeys(map(plain, NOT_STRUCTURES), 0)
    if plain(name) not in values:
        raise InputError(f"{source} has {name}, which is none of the labels {list(labels.values())}. Rename it.")
    return values[plain(name)]


def painted(masks: Iterable[tuple[int, np.ndarray]], shape: Sequence[int]) -> np.ndarray:
    """Merge binary masks. Where two overlap the smaller wins, as a tumour does inside its organ."""
    merged, sizes = np.zeros(shape, np.uint16), np.full(2**16, np.inf)
    for value, mask in masks:
        if value:
            sizes[value] = np.count_nonzero(mask)
            below = merged[mask]
            merged[mask] = np.where(sizes[below] >= sizes[value], value, below)
    return merged


def segments_in(path: Path) -> list[Segment]:
    if files.suffix_of(path) not in (".nrrd", ".nhdr"):
        return []
    from capsule_transforms.io.itk_formats import read_segments

    with reading(path):
        return read_segments(path)


def merge_segments(stored: Scan, segments: Sequence[Segment], labels: Labels) -> np.ndarray:
    """Give each segment the value of its name. Only where one side has no real names do the file's values count."""
    if max(each.layer for each in segments) >= len(stored.voxels):
        raise InputError(f"{stored.path} lacks a layer that its header names. Save it again from 3D Slicer.")
    masks = [(each, mask) for each in segments if (mask := stored.voxels[each.layer] == each.value).any()]
    ours, theirs = list(labels.values())[1:], [each.name for each, _ in masks]
    has_no_names = any(all(map(PLACEHOLDER.fullmatch, names)) for names in (ours, theirs))
    if has_no_names and len(stored.voxels) == 1 and not set(map(plain, theirs)) <= set(map(plain, ours)):
        return stored.voxels[0]
    return painted(((value_named(each.name, labels, stored.path), mask) for each, mask in masks), stored.shape)


def masks_in(folder: Path) -> list[Path]:
    return [path for path in files.find_scans(folder) if files.suffix_of(path)]


def is_folder_of_masks(path: Path) -> bool:
    return path.is_dir() and bool(masks_in(path))


def merge_masks(folder: Path, labels: Labels, read: Callable[[Path], np.ndarray]) -> np.ndarray:
    paths = masks_in(folder)
    masks = ((value_named(files.base_name(path), labels, folder), read(path)) for path in paths)
    return painted(masks, read(paths[0]).shape)


def names_in(path: Path) -> dict[str, int | None]:
    """Map each class that a label file names to the value that the file gives it, if it gives one."""
    if is_folder_of_masks(path):
        return dict.fromkeys(map(files.base_name, masks_in(path)))
    if not files.is_picture(path):
        return {each.name: each.value for each in segments_in(path) if each.name not in NOT_STRUCTURES}
    with reading(path):
        return {colour: number if number >= 0 else None for number, colour in mask_pixels(path)[1].items()}


def named_labels(paths: Sequence[Path], declared: Labels | None) -> Labels | None:
    """Work out the labels of a data set whose files name their classes. Declared labels stay as they are."""
    by_file = {}
    for path in paths:
        with Problems().collected():  # Reading the case reports it.
            by_file[path] = names_in(path)
    pairs = {pair for names in by_file.values() for pair in names.items()}
    values = dict(pairs)
    is_numbered = None not in values.values() and len(pairs) == len(values) == len(set(values.values()))
    if not any(name.startswith("#") for name in values):
        if declared or not values:
            return declared
        names = sorted({plain(name): name for name in sorted(values)}.values())
        keeps_values = is_numbered and len(names) == len(values)
        found = {values[name] or 0 if keeps_values else k: name for k, name in enumerate(names, 1)}
        return {0: "background"} | dict(sorted(found.items()))
    if is_numbered or all(len({v for n, v in pairs if n == name}) == 1 and values[name] is not None for name in values):
        return declared  # The palettes agree, so their indices are the values.
    if declared:
        if None not in values.values() and not any(name.startswith("#") for name in declared.values()):
            raise InputError(f"The palettes of the masks beside {paths[0]} differ. Name each label by its colour.")
        return declared
    if len(values) > MOST_COLOURS:
        raise InputError(f"The masks beside {paths[0]} hold {len(values)} colours. Save them without smoothing.")
    background = BLACK if BLACK in values else commonest_colour(paths[0])
    colours = sorted(values.keys() - {background}, reverse=True)
    return dict(enumerate(["background" if background == BLACK else background, *colours]))


def commonest_colour(path: Path) -> str:
    numbers, colours = mask_pixels(path)
    return colours.get(Counter(numbers.ravel().tolist()).most_common(1)[0][0], BLACK)
