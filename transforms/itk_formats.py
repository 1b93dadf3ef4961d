"""NRRD, MetaImage and DICOM, through SimpleITK. Only voxels and geometry leave this file, never a tag."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from capsule_transforms import files
from capsule_transforms.errors import InputError
from capsule_transforms.scans import GRID_TOLERANCE, MILLIMETRES, Scan, check_size

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def header_reader(path: Path, image_io: str) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def voxels_and_affine(image: Any) -> tuple[np.ndarray, np.ndarray]:
    """Channels come after the three axes of space. The affine is to ITK's LPS."""
    axes = image.GetDimension()
    space = min(axes, 3)
    affine = np.eye(4)
    affine[:space, :space] = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:space, :space]
    affine[:space, 3] = image.GetOrigin()[:space]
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


def read_dicom(path: Path) -> Scan:
    folder = path if path.is_dir() else path.parent
    slices = [file for file in files.visible(folder) if files.is_dicom(file)]
    first = header_reader(slices[0] if path.is_dir() else path, "GDCMImageIO") if slices else None
    if first is None:
        raise InputError(f"{path} holds no DICOM files. Give a scan's file, or the folder of one series.")
    if len(slices) == 1 or (path.is_file() and first.GetSize()[2] > 1):  # All frames in one file.
        check_size(path, first.GetSize())
        voxels, affine = voxels_and_affine(first.Execute())
        return Scan(path, voxels, LPS_TO_RAS @ affine)
    if path.is_file():
        raise InputError(f"{path} is one slice of many. Give its folder, {folder}.")
    series = sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    if len(series) != 1:
        raise InputError(f"{folder} holds {len(series)} DICOM series. Put each in a folder of its own.")
    names = [name for name in sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)) if Path(name).name[0] != "."]
    if skipped := sorted({file.name for file in slices} - {Path(name).name for name in names}):
        raise InputError(f"{folder / skipped[0]} is truncated, or no slice of the series. Restore or remove it.")
    check_size(path, (*first.GetSize(), len(names)))

    # Slice by slice, since each has its own scaling and position, and ITK's series reader drops a gantry's tilt.
    parts = [voxels_and_affine(sitk.ReadImage(name, imageIO="GDCMImageIO")) for name in names]
    affine, origins = parts[0][1].copy(), np.array([each[:3, 3] for _, each in parts])
    affine[:3, 2] = (origins[-1] - origins[0]) / (len(parts) - 1)
    step = np.linalg.norm(affine[:3, 2])
    is_even = np.abs(origins - np.linspace(origins[0], origins[-1], len(parts))).max() < GRID_TOLERANCE * step
    is_parallel = all(np.allclose(each[:3, :2], affine[:3, :2], atol=1e-3) for _, each in parts)
    if not is_even or not is_parallel or {voxels.shape[:3] for voxels, _ in parts} != {(*first.GetSize()[:2], 1)}:
        raise InputError(f"{folder} has missing, repeated or unevenly spaced slices. Export one whole volume again.")
    return Scan(path, np.concatenate([voxels for voxels, _ in parts], 2), LPS_TO_RAS @ affine)


def write_volume(path: Path, voxels: np.ndarray, affine: np.ndarray) -> None:
    """``[X, Y, Z]`` as NRRD or MHA."""
    image, to_lps = sitk.GetImageFromArray(voxels.T), LPS_TO_RAS @ affine  # Its own inverse.
    spacing = np.linalg.norm(to_lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((to_lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(to_lps[:3, 3].tolist())
    sitk.WriteImage(image, str(path), useCompression=True)
