"""Masks as 3D Slicer's plug-in reads and writes them: on ITK's grid, and numbered by the order of the segments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Protocol

import numpy as np
from PIL import Image

from capsule_transforms.errors import InputError
from capsule_transforms.io.files import is_picture
from capsule_transforms.io.grids import as_in_itk, is_read_otherwise_by_itk
from capsule_transforms.io.itk_formats import write_volume
from capsule_transforms.io.labels import count_values, read_classes, read_label
from capsule_transforms.io.masks import nifti_bytes
from capsule_transforms.io.scans import Scan
from capsule_transforms.io.segments import segments_in, value_named

ENDINGS = (".nii.gz", ".nii", ".nrrd", ".seg.nrrd", ".mha")


class Meaning(Protocol):
    labels: dict[int, str]
    label_aliases: dict[int, int]


def write_mask(mask: np.ndarray, scan: Scan, names: Mapping[str, int], ending: str | None) -> Path:
    """Write a mask on the scan's own axes to a temporary file, which MONAI Label removes once it is sent."""
    ending = ending or (".png" if is_picture(scan.path) else ".nii.gz")
    if ending not in (*ENDINGS, *[".png"] * is_picture(scan.path)):
        raise InputError(f"A mask cannot be sent as {ending}. Set result_extension to .nii.gz or .nrrd.")
    with NamedTemporaryFile(suffix=ending, delete=False) as file:
        path = Path(file.name)
    grid = replace(scan, voxels=mask[None])
    if ending == ".png":
        Image.fromarray(mask[:, :, 0].T).save(path)
        return path
    if is_read_otherwise_by_itk(scan):
        grid = as_in_itk(grid)
    if ending.startswith(".nii"):
        path.write_bytes(nifti_bytes(grid.voxels[0], grid, ending == ".nii.gz"))
    else:
        write_volume(path, grid.voxels[0], grid.affine, names if ending == ".seg.nrrd" else {})
    return path


def submitted_classes(path: Path, scan: Scan, meaning: Meaning, segments: Sequence[Mapping]) -> np.ndarray:
    """Read a client's label as class indices. ``segments`` is the ``label_info`` that came with it."""
    labels, indices = meaning.labels, {value: index for index, value in enumerate(meaning.labels)}
    if segments_in(path):
        return read_classes(path, scan, labels, meaning.label_aliases)
    numbers = read_label(path, scan, labels)
    found = set(count_values(numbers)) - {0}
    if not segments:
        are_indices, are_values = found <= set(indices.values()), found <= indices.keys()
        if are_indices and are_values and any(indices[number] != number for number in found):
            raise InputError(
                f"{path} holds {sorted(found)}, which may be label values or class indices. Send label_info."
            )
        return numbers.astype(np.uint8) if are_indices else read_classes(path, scan, labels, meaning.label_aliases)
    try:
        names = dict(sorted((int(each["idx"]), str(each["name"])) for each in segments if int(each["idx"])))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("Each entry of label_info needs a name, and a number as its idx.") from error
    # Slicer's idx counts the background and scribble segments that it skips, but the values that it exports do not.
    if max(found, default=0) <= len(names):
        names = dict(enumerate(names.values(), 1))
    table = np.zeros(2**16, np.uint8)
    for number in found:
        table[number] = indices[value_named(names.get(number, f"the value {number}"), labels, path)]
    return table[numbers]
