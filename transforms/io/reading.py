"""Reading a scan in any format. NIfTI, Analyze and MGZ are read here, and the others in modules of their own."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image

from capsule_transforms.errors import InputError
from capsule_transforms.io import files
from capsule_transforms.io.pictures import read_picture
from capsule_transforms.io.scans import MILLIMETRES, Scan, check_size

NIBABEL_KINDS = (nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair, nib.Nifti2Pair, nib.Spm2AnalyzeImage)
DAMAGE = (OSError, EOFError, ValueError, RuntimeError, SyntaxError, KeyError, TypeError, zlib.error)
FORMAT_ERRORS = (ImageFileError, HeaderDataError, WrapStructError, MGHError, Image.DecompressionBombError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises for a bad file into a message that names it."""
    if not path.exists():
        raise InputError(f"{path} is missing. Restore it, or take it off the list of cases.")
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{error.filename or path} may not be read. Change its permissions.") from error
    except (*DAMAGE, *FORMAT_ERRORS) as error:
        cause = str(error).strip().splitlines()[-1:]
        raise InputError(f"{path} is truncated or damaged ({''.join(cause)}). Copy or export it again.") from error


def read_scan(path: Path) -> Scan:
    with reading(path):
        scan = reader_for(path)(path)
    return with_channels_first(scan)


def with_channels_first(scan: Scan) -> Scan:
    """Check a scan whose channels follow its axes of space, as files have them, and move them to the front."""
    path = scan.path
    voxels: np.ndarray = scan.voxels.reshape(scan.voxels.shape + (1,) * (3 - scan.voxels.ndim))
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


def reader_for(path: Path) -> Callable[[Path], Scan]:
    suffix = "" if path.is_dir() else files.suffix_of(path)
    if suffix in files.PICTURE_SUFFIXES:
        return read_picture
    if suffix in files.FREESURFER_SUFFIXES:
        return read_freesurfer
    if suffix in files.NIBABEL_SUFFIXES + files.VOXEL_SUFFIXES:
        return read_with_nibabel
    if suffix or path.is_dir() or files.is_dicom(path):
        from capsule_transforms.io import dicom, itk_formats  # SimpleITK and pydicom are slow to load.

        return itk_formats.read_file if suffix else dicom.read_dicom
    raise InputError(
        f"{path} is not a scan. Give NIfTI, Analyze, MGZ, NRRD, MHA, a picture or a folder of DICOM files."
    )


def read_freesurfer(path: Path) -> Scan:
    with ImageOpener(str(path)) as file:
        image: Any = nib.MGHImage.from_stream(file.fobj)
        check_size(path, image.shape)
        voxels = np.asarray(image.dataobj)
        file.read()  # gzip compares its checksum only at the end of the file.
    return Scan(path, voxels, image.affine)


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
    return Scan(path, voxels, in_millimetres(image), image.header)


def in_millimetres(image: Any) -> np.ndarray:
    """Return a nibabel image's affine, scaled by the unit that its header states."""
    unit = "mm"
    if isinstance(image.header, nib.Nifti1Header):
        unit = {1: "meter", 3: "micron"}.get(int(image.header["xyzt_units"]) % 8, "mm")
    elif isinstance(image.header, nib.AnalyzeHeader):
        unit = image.header["vox_units"].item().decode("latin-1").strip(". ")
    return np.diag([MILLIMETRES.get(unit, 1.0)] * 3 + [1]) @ image.affine
