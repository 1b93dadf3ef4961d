"""DICOM: pydicom reads where each frame lies, and SimpleITK decodes it. No tag leaves this module."""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.errors import InvalidDicomError

from capsule_transforms.errors import InputError
from capsule_transforms.io import files
from capsule_transforms.io.itk_formats import LPS_TO_RAS, voxels_and_affine
from capsule_transforms.io.scans import GRID_TOLERANCE, Scan, check_size

TAGS = ["SOPClassUID", "SeriesInstanceUID", "Modality", "ImageType", "Rows", "NumberOfFrames", "ImagePositionPatient"]
NOT_SCANS = ("RTDOSE", "SEG")  # Modalities that have pixels all the same.
Frame = tuple[Path, np.ndarray, np.ndarray]  # Its file, its voxels [X, Y, 1, channels], and its affine to LPS.


def volumes_in(folder: Path) -> list[list[Path]]:
    """Group a folder's files by volume. Reports and contours are left out, and so are localisers beside a volume."""
    volumes, extras = defaultdict[object, list[Path]](list), defaultdict[object, list[Path]](list)
    for path in filter(files.is_dicom, files.visible(folder)):
        if files.is_dead_link(path):
            raise InputError(f"{path} is missing: it is a link that leads nowhere. Restore it.")
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=TAGS, force=True)
            kind = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
            is_cut_short = "Rows" not in header and "Image" in kind.name
        except InvalidDicomError, AttributeError, EOFError, OSError, ValueError, NotImplementedError:
            is_cut_short = True
        if is_cut_short:
            raise InputError(f"{path} is truncated or damaged. Restore or remove it.")
        if "Rows" in header and header.get("Modality") not in NOT_SCANS:
            has_frames = int(header.get("NumberOfFrames") or 1) > 1
            is_extra = "LOCALIZER" in header.get("ImageType", ()) or "Secondary Capture" in kind.name
            is_extra &= "LOCALIZER" in header.get("ImageType", ()) or "ImagePositionPatient" not in header
            (extras if is_extra else volumes)[path if has_frames else header.get("SeriesInstanceUID")].append(path)
    return list((volumes or extras).values())


def series_in(folder: Path) -> list[Path]:
    """List the paths that stand for a folder's volumes: the folder itself if there is only one."""
    try:
        volumes = volumes_in(folder)
    except InputError:
        return [folder]  # Reading it gives the message.
    return [folder] if len(volumes) == 1 else [paths[0] for paths in volumes]


def read_dicom(path: Path) -> Scan:
    folder = path if path.is_dir() else path.parent
    volumes = volumes_in(folder)
    chosen = [paths for paths in volumes if path.is_dir() or path in paths]
    if not chosen:
        raise InputError(f"{path} holds no DICOM image. Give a scan's file, or the folder of one series.")
    if len(chosen) > 1:
        raise InputError(
            f"{folder} holds {len(chosen)} DICOM series. Give the first file of one, such as {chosen[0][0]}."
        )
    if path.is_file() and len(volumes) == 1 and len(chosen[0]) > 1:
        raise InputError(f"{path} is one slice of many. Give its folder, {folder}.")
    first = pydicom.dcmread(chosen[0][0], stop_before_pixels=True, force=True)
    check_size(path, (first.Columns, first.Rows, int(first.get("NumberOfFrames") or 1), len(chosen[0])))
    # File by file, since each has its own scaling and position, and ITK's series reader drops a gantry's tilt.
    read = enhanced_frames if "PerFrameFunctionalGroupsSequence" in first else lambda each: [(each, *decode(each))]
    return stacked(path, [frame for each in chosen[0] for frame in read(each)])


def decode(path: Path) -> tuple[np.ndarray, np.ndarray]:
    return voxels_and_affine(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))


def enhanced_frames(path: Path) -> list[Frame]:
    """Give each frame of a multi-frame file its own position and scaling. ITK gives all of them the first one's."""
    dataset = pydicom.dcmread(path, force=True)
    shared, own = list(dataset.get("SharedFunctionalGroupsSequence", [])), dataset.PerFrameFunctionalGroupsSequence

    def item(frame: Any, name: str) -> Any:
        return next((group[name][0] for group in (frame, *shared) if group.get(name)), dataset)

    geometry = []
    for frame in own:
        position = item(frame, "PlanePositionSequence").get("ImagePositionPatient")
        directions = item(frame, "PlaneOrientationSequence").get("ImageOrientationPatient")
        spacing = item(frame, "PixelMeasuresSequence").get("PixelSpacing")
        if not (position and directions and spacing):
            raise InputError(f"{path} does not say where its frames lie. Export it as a volume.")
        affine, axes = np.eye(4), np.reshape(directions, (2, 3)).astype(float)
        affine[:3] = np.c_[axes.T * np.array(spacing, float)[::-1], np.cross(*axes), np.array(position, float)]
        scaling = item(frame, "PixelValueTransformationSequence")
        geometry.append((affine, float(scaling.get("RescaleSlope", 1)), float(scaling.get("RescaleIntercept", 0))))
    for group in (dataset, *shared, *own):  # Without them, ITK gives the stored values.
        for name in {"PixelValueTransformationSequence", "RescaleSlope", "RescaleIntercept"} & set(group.dir()):
            delattr(group, name)
    with TemporaryDirectory() as folder:
        dataset.save_as(unscaled := Path(folder, "frames.dcm"))
        stored = np.moveaxis(decode(unscaled)[0], 2, 0)[:, :, :, None]
    return [
        (path, voxels.astype(np.float32) * slope + intercept, affine)
        for voxels, (affine, slope, intercept) in zip(stored, geometry, strict=True)
    ]


def stacked(path: Path, frames: list[Frame]) -> Scan:
    """Order the frames in space, and refuse any that are not one evenly spaced volume."""
    if len(frames) == 1:
        return Scan(path, frames[0][1], LPS_TO_RAS @ frames[0][2])
    plane = np.median([each[:3, :2] for _, _, each in frames], 0)
    shape = np.median([voxels.shape for _, voxels, _ in frames], 0)
    for source, voxels, each in frames:
        if not np.allclose(each[:3, :2], plane, atol=1e-3) or voxels.shape != tuple(shape):
            raise InputError(f"{source} has a slice of another plane or size than the rest of {path}. Remove it.")
    frames = sorted(frames, key=lambda frame: frame[2][:3, 3] @ np.cross(*plane.T))
    affine, origins = frames[0][2].copy(), np.array([each[:3, 3] for _, _, each in frames])
    repeats = np.unique(origins.round(2), axis=0, return_counts=True)[1]
    if repeats.min() > 1:
        raise InputError(f"{path} holds {repeats.min()} volumes, such as echoes or times. Export one of them alone.")
    affine[:3, 2] = (origins[-1] - origins[0]) / (len(frames) - 1)
    error = np.abs(origins - np.linspace(origins[0], origins[-1], len(frames))).max()
    if error >= GRID_TOLERANCE * np.linalg.norm(affine[:3, 2]):
        raise InputError(f"{path} has missing, repeated or unevenly spaced slices. Export one whole volume again.")
    return Scan(path, np.concatenate([voxels for _, voxels, _ in frames], 2), LPS_TO_RAS @ affine)
