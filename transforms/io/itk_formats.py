"""NRRD and MetaImage, through SimpleITK."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from capsule_transforms.io import files
from capsule_transforms.io.scans import MILLIMETRES, Scan, check_size

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


class Segment(NamedTuple):
    name: str
    value: int
    layer: int


def header_reader(path: Path, image_io: str) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def affine_of(image: Any) -> np.ndarray:
    """Return the affine to ITK's LPS of an image or a header reader."""
    axes = image.GetDimension()
    space = min(axes, 3)
    affine = np.eye(4)
    affine[:space, :space] = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:space, :space]
    affine[:space, 3] = image.GetOrigin()[:space]
    return affine


def voxels_and_affine(image: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels, with the channels after the three axes of space, and the affine to LPS."""
    axes, affine = image.GetDimension(), affine_of(image)
    voxels = sitk.GetArrayFromImage(image).reshape(*image.GetSize()[::-1], -1)
    voxels = voxels.transpose(*reversed(range(axes)), axes)
    return (voxels[:, :, None] if axes == 2 else voxels), affine


def read_file(path: Path) -> Scan:
    reader = header_reader(path, files.ITK_READERS[files.suffix_of(path)])
    check_size(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
    voxels, affine = voxels_and_affine(reader.Execute())
    with path.open("rb") as file:  # ITK drops the unit.
        header = file.read(65536).replace(b"\r", b"").split(b"\n\n")[0]
    unit = re.search(rb'^(?:(?:space )?units: *(?:"" +)*"|DistanceUnits *= *)([^"\s]+)', header, re.MULTILINE)
    scale = MILLIMETRES.get(unit[1].decode(errors="replace"), 1.0) if unit else 1.0
    return Scan(path, voxels, np.diag([scale] * 3 + [1]) @ LPS_TO_RAS @ affine)


def read_segments(path: Path) -> list[Segment]:
    """List the segments that 3D Slicer names in the header of a .seg.nrrd file."""
    reader = header_reader(path, "NrrdImageIO")
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    numbers = sorted(int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_Name", key)))
    # Before Slicer 4.11, each segment had a layer of its own, with the value 1.
    return [
        Segment(
            fields[f"Segment{k}_Name"].strip(),
            int(fields.get(f"Segment{k}_LabelValue", 1)),
            int(fields.get(f"Segment{k}_Layer", k)),
        )
        for k in numbers
    ]


def affine_in_itk(path: Path) -> np.ndarray:
    """Return the affine to RAS that ITK, and so 3D Slicer, gives a file."""
    return LPS_TO_RAS @ affine_of(header_reader(path, ""))


def write_volume(path: Path, voxels: np.ndarray, affine: np.ndarray, segments: Mapping[str, int]) -> None:
    """Write ``[X, Y, Z]`` as NRRD or MHA. ``segments`` names its values as 3D Slicer does."""
    image, to_lps = sitk.GetImageFromArray(voxels.T), LPS_TO_RAS @ affine  # Its own inverse.
    spacing = np.linalg.norm(to_lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((to_lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(to_lps[:3, 3].tolist())
    for k, (name, value) in enumerate(segments.items()):
        for field, text in {"ID": name, "Name": name, "LabelValue": value, "Layer": 0}.items():
            image.SetMetaData(f"Segment{k}_{field}", str(text))
    sitk.WriteImage(image, str(path), useCompression=True)
