"""Reading: every format becomes ``[channels, X, Y, Z]`` voxels and an affine to RAS millimetres."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image

from capsule_transforms import files
from capsule_transforms.errors import InputError

MOST_VOXELS = 2**31  # Counting every channel. A whole-body CT of 512 x 512 x 2000 has a quarter of this.
GRID_TOLERANCE = 0.1  # In voxels, at the corners: far above header rounding, far below a real shift.
MILLIMETRES = {"m": 1e3, "meter": 1e3, "cm": 10.0, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "microns": 1e-3}
NIBABEL_KINDS = (nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair, nib.Nifti2Pair, nib.Spm2AnalyzeImage)
DAMAGE = (OSError, EOFError, ValueError, RuntimeError, SyntaxError, zlib.error)


@dataclass(frozen=True)
class Scan:
    path: Path
    voxels: np.ndarray
    affine: np.ndarray
    header: Any = None  # Of NIfTI and Analyze files, so that the mask can repeat its geometry.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape[1:]

    @property
    def orientation(self) -> np.ndarray:
        """The flips and the order of axes that come closest to RAS."""
        return orientations.io_orientation(self.affine)

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def turned(self, orientation: np.ndarray) -> "Scan":
        """The same anatomy on flipped and reordered axes, without a copy."""
        voxels = np.moveaxis(orientations.apply_orientation(np.moveaxis(self.voxels, 0, -1), orientation), -1, 0)
        return Scan(self.path, voxels, self.affine @ orientations.inv_ornt_aff(orientation, self.shape))

    def upright(self) -> "Scan":
        return self.turned(self.orientation)

    def on_grid_of(self, other: "Scan") -> "Scan":
        """On the axes of ``other``, which must cover the same voxels in the world."""
        to_other = np.linalg.inv(other.affine)
        turned = self.turned(orientations.io_orientation(to_other @ self.affine))
        corners = np.array([(*corner, 1) for corner in product(*((0, n - 1) for n in other.shape))]).T
        offset = np.abs(to_other @ turned.affine @ corners - corners).max()
        if turned.shape != other.shape:
            cause = f"its size is {turned.shape}, not {other.shape}"
        elif offset > GRID_TOLERANCE:
            cause = f"spacing, origin or direction differ, by up to {offset:.1f} voxels"
        else:
            return turned
        raise InputError(f"{self.path} is not on the grid of {other.path}: {cause}. Resample it onto that image.")


def check_size(path: Path, shape: Sequence[int]) -> None:
    if not 0 < math.prod(map(int, shape)) <= MOST_VOXELS:
        size = " x ".join(map(str, shape))
        raise InputError(f"{path} has {size} voxels; the limit is 1 to {MOST_VOXELS:,}. Crop it, or check its header.")


def read_scan(path: Path, *, is_label: bool = False) -> Scan:
    if not path.exists():
        raise InputError(f"{path} is missing. Restore it, or take it off the list of cases.")
    try:
        scan = read_picture(path, is_label) if files.is_picture(path) else reader_for(path)(path)
    except InputError:
        raise
    except (*DAMAGE, ImageFileError, HeaderDataError, WrapStructError, Image.DecompressionBombError) as error:
        cause = str(error).strip().splitlines()[-1:]
        raise InputError(f"{path} is truncated or damaged ({''.join(cause)}). Copy or export it again.") from error
    voxels = scan.voxels.reshape(scan.voxels.shape + (1,) * (3 - scan.voxels.ndim))
    if sum(n > 1 for n in voxels.shape[3:]) > 1 or voxels.dtype.kind not in "buif":
        raise InputError(f"{path} holds {voxels.dtype} of size {voxels.shape}. Save one real-valued volume a channel.")
    if not np.isfinite(scan.affine).all() or np.linalg.matrix_rank(scan.affine[:3, :3]) < 3:
        raise InputError(f"{path} has no usable spacing or direction. Correct its header.")
    voxels = voxels.reshape(*voxels.shape[:3], -1).astype(voxels.dtype.newbyteorder("="), copy=False)
    return replace(scan, voxels=np.moveaxis(voxels, -1, 0))


def read_channels(paths: Sequence[Path]) -> Scan:
    """One scan from a file for each channel, on the grid of the first."""
    first, *others = map(read_scan, paths)
    if not others:
        return first
    return replace(first, voxels=np.concatenate([first.voxels, *(scan.on_grid_of(first).voxels for scan in others)]))


def reader_for(path: Path) -> Any:
    suffix = "" if path.is_dir() else files.suffix_of(path)
    if suffix in files.NIBABEL_SUFFIXES + files.VOXEL_SUFFIXES:
        return read_with_nibabel
    if suffix or path.is_dir() or files.is_dicom(path):
        from capsule_transforms import itk_formats  # SimpleITK is slow to load.

        return itk_formats.read_file if suffix else itk_formats.read_dicom
    raise InputError(f"{path} is not a scan. Give NIfTI, Analyze, NRRD, MHA, PNG, TIFF or a folder of DICOM files.")


def read_with_nibabel(path: Path) -> Scan:
    header_path = voxel_path = path
    if not files.suffix_of(path).startswith(".nii"):
        found = files.partner(path, (".hdr", ".hdr.gz")), files.partner(path, files.VOXEL_SUFFIXES)
        if found[0] is None or found[1] is None:
            raise InputError(f"{path} lacks its {'.img' if found[0] else '.hdr'} file. Put the two side by side.")
        header_path, voxel_path = found[0], found[1]
    with ImageOpener(str(header_path)) as header_file, ImageOpener(str(voxel_path)) as voxel_file:
        start = header_file.read(1024)
        kinds = NIBABEL_KINDS[:2] if header_path == voxel_path else NIBABEL_KINDS[2:]
        kind: Any = next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)
        if kind is None:
            raise ValueError("no NIfTI or Analyze header")
        # SPM keeps an Analyze file's orientation in a .mat file beside it.
        spm = str(path.with_name(files.base_name(path) + ".mat"))
        sources = {"header": header_file.fobj, "image": voxel_file.fobj, "mat": spm}
        image = kind.from_file_map(kind.make_file_map(sources), mmap=False)
        check_size(path, image.shape)
        voxels = np.asarray(image.dataobj)
        voxel_file.read(1)  # gzip compares its checksum only at the end of the file.
    if voxels.dtype.names:
        voxels = structured_to_unstructured(voxels)[..., :3]
    if kind is nib.Spm2AnalyzeImage:
        unit = image.header["vox_units"].item().decode("latin-1").strip(". ")
    else:
        unit = {1: "meter", 3: "micron"}.get(int(image.header["xyzt_units"]) % 8, "mm")
    return Scan(path, voxels, np.diag([MILLIMETRES.get(unit, 1.0)] * 3 + [1]) @ image.affine, image.header)


def read_picture(path: Path, is_label: bool) -> Scan:
    """One slice of unit pixels. Grey saved as colour is one channel, and a label's palette gives its indices."""
    with Image.open(path) as picture:
        if getattr(picture, "n_frames", 1) > 1:
            raise InputError(f"{path} is a stack of pictures, which has no spacing. Save it as NIfTI or NRRD.")
        needs_colours = picture.mode == "CMYK" or (picture.mode == "P" and not is_label)
        colours = np.atleast_3d(np.asarray(picture.convert("RGB") if needs_colours else picture))
        pixels = colours[..., : 3 if colours.shape[2] > 2 else 1]
    if (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    return Scan(path, pixels.swapaxes(0, 1)[:, :, None], np.eye(4))
