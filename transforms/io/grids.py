"""Putting a label on its image's voxels, also where the program that drew it read the image's header otherwise."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from nibabel import Nifti1Header, orientations
from nibabel.affines import from_matvec
from nibabel.spatialimages import HeaderDataError

from capsule_transforms.errors import InputError
from capsule_transforms.io import files
from capsule_transforms.io.pictures import exif_orientation
from capsule_transforms.io.scans import Scan

SAME_AXES = [[0, 1], [1, 1], [2, 1]]
# By EXIF orientation: the axis and direction, in the stored pixels, of the shown picture's columns and rows.
EXIF_AXES = {
    2: [[0, -1], [1, 1]],
    3: [[0, -1], [1, -1]],
    4: [[0, 1], [1, -1]],
    5: [[1, 1], [0, 1]],
    6: [[1, -1], [0, 1]],
    7: [[1, -1], [0, -1]],
    8: [[1, 1], [0, -1]],
}


def is_read_otherwise_by_itk(image: Scan) -> bool:
    if not isinstance(image.header, Nifti1Header):
        return files.is_picture(image.path) or image.header is not None
    with suppress(ValueError, HeaderDataError):
        qform = image.header.get_qform(coded=True)[0]
        return qform is None or not np.allclose(qform, image.affine, atol=1e-3)
    return True


def axes_in_itk(image: Scan) -> np.ndarray:
    """Return the flips and the order that lead from our axes to ITK's, which ignores a JPEG's or PNG's EXIF."""
    is_turned = files.suffix_of(image.path) in (".jpg", ".jpeg", ".png")
    return np.array([*EXIF_AXES.get(exif_orientation(image.path) if is_turned else 1, SAME_AXES[:2]), [2, 1]])


def as_in_itk(image: Scan) -> Scan:
    """Return a scan, or a mask in place of its voxels, on the grid that ITK and 3D Slicer give its file."""
    from capsule_transforms.io.itk_formats import affine_in_itk

    with suppress(RuntimeError):  # ITK cannot read every file that we can.
        return replace(image.turned(axes_in_itk(image)), affine=affine_in_itk(image.path))
    return image


def padded_to(label: Scan, image: Scan) -> Scan:
    """Extend a cropped label over the image. What lies outside the image must be empty."""
    label = label.turned(orientations.io_orientation(np.linalg.inv(image.affine) @ label.affine))
    corner = (np.linalg.inv(image.affine) @ label.affine)[:3, 3].round().astype(int)
    low, high = np.clip(corner, 0, image.shape), np.clip(corner + label.shape, 0, image.shape)
    voxels = np.zeros((1, *image.shape), label.voxels.dtype)
    if (low < high).all():
        voxels[:, *map(slice, low, high)] = label.voxels[:, *map(slice, low - corner, high - corner)]
    if np.count_nonzero(voxels) < np.count_nonzero(label.voxels):
        raise InputError(f"{label.path} is not on the grid of {image.path}: it reaches beyond it. Check the pairing.")
    return Scan(label.path, voxels, label.affine @ from_matvec(np.eye(3), -corner))


def on_grid_of_image(label: Scan, image: Scan, *, may_be_cropped: bool = False) -> np.ndarray:
    """Return the label's voxels ``[X, Y, Z]`` on the image's axes."""

    def fitted(grid: Scan) -> np.ndarray:
        return (padded_to(label, grid) if may_be_cropped else label).on_grid_of(grid).voxels[0]

    def has_axes_of(grid: Scan) -> bool:
        return np.allclose(label.affine[:3, :3], grid.affine[:3, :3], atol=1e-3)

    if files.is_picture(label.path) or not is_read_otherwise_by_itk(image):
        return fitted(image)
    if has_axes_of(image):
        with suppress(InputError):
            return fitted(image)
    if has_axes_of(theirs := as_in_itk(image)):
        with suppress(InputError):
            back = orientations.ornt_transform(np.array(SAME_AXES), axes_in_itk(image))
            return orientations.apply_orientation(fitted(theirs), back)
    return fitted(image)
