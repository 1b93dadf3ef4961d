"""Writing masks and probability maps on the grid of the scan that they belong to."""

import gzip
import hashlib
import io
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image

from capsule_transforms.errors import InputError
from capsule_transforms.files import is_picture, write_atomically
from capsule_transforms.scans import Scan

MASK_SUFFIX, PROBABILITY_SUFFIX = "_seg.nii.gz", "_prob.nii.gz"
NIFTI_GEOMETRY = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def nifti_bytes(voxels: np.ndarray, scan: Scan, zipped: bool = True) -> bytes:
    """Of the scan's header, only the geometry is repeated: its text fields may name a patient."""
    image: Any
    if isinstance(scan.header, nib.Nifti1Header):
        image = (nib.Nifti2Image if isinstance(scan.header, nib.Nifti2Header) else nib.Nifti1Image)(voxels, None)
        for field in NIFTI_GEOMETRY:
            image.header[field] = scan.header[field]
        image.header["pixdim"][:4] = scan.header["pixdim"][:4]
    else:
        image = nib.Nifti1Image(voxels, scan.affine)
        image.set_qform(scan.affine, "scanner")
        image.set_sform(scan.affine, "scanner")
        image.header.set_xyzt_units("mm")
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0) if zipped else image.to_bytes()


def analyze_bytes(mask: np.ndarray, scan: Scan) -> dict[str, bytes]:
    shape = (*scan.shape, 1) if scan.header and scan.header.get_data_shape()[3:] == (1,) else scan.shape
    image = nib.AnalyzeImage(mask.reshape(shape), scan.affine, dtype=np.uint8 if mask.itemsize == 1 else np.int32)
    if scan.header and not isinstance(scan.header, nib.Nifti1Header):
        image.header["orient"] = scan.header["orient"]
    buffers = {"header": io.BytesIO(), "image": io.BytesIO()}
    image.to_file_map(image.make_file_map(buffers))  # type: ignore[arg-type]
    return {".img": buffers["image"].getvalue(), ".hdr": buffers["header"].getvalue()}


def png_bytes(mask: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(mask[:, :, 0].T).save(buffer, "PNG")
    return buffer.getvalue()


class MaskFolder:
    """Replaces only files that it wrote and nobody has changed since: never a user's label or corrected mask."""

    def __init__(self, folder: Path, analyze_suffix: str | None = None) -> None:
        self.folder, self.analyze_suffix = folder, analyze_suffix
        self.ledger = folder / ".capsule-nets-masks"
        self.written = set(self.ledger.read_text().split()) if self.ledger.is_file() else set()

    def mask_path(self, name: str) -> Path:
        return self.folder / (name + MASK_SUFFIX)

    def save(self, name: str, scan: Scan, mask: np.ndarray, probabilities: np.ndarray | None = None) -> None:
        """``mask`` is ``[X, Y, Z]`` and ``probabilities`` ``[X, Y, Z, classes]``, on the scan's own axes."""
        contents = {}
        if probabilities is not None:
            contents[PROBABILITY_SUFFIX] = nifti_bytes(probabilities, scan)
        if is_picture(scan.path):
            contents["_seg.png"] = png_bytes(mask)
        if self.analyze_suffix:
            contents |= {self.analyze_suffix + end: content for end, content in analyze_bytes(mask, scan).items()}
        contents[MASK_SUFFIX] = nifti_bytes(mask, scan)  # Last, so that it marks a finished case.
        paths = {self.folder / (name + suffix): content for suffix, content in contents.items()}
        for path in paths:
            if path.exists() and self.entry(path, path.read_bytes()) not in self.written:
                raise InputError(f"{path} is not an unchanged output, so it stays. Move it, or change --output_dir.")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.ledger.open("a") as ledger:
            ledger.writelines(f"\n{self.entry(path, content)}" for path, content in paths.items())
        for path, content in paths.items():
            write_atomically(path, content)

    @staticmethod
    def entry(path: Path, content: bytes) -> str:
        return hashlib.sha256(bytes(Path(path.name)) + content).hexdigest()
