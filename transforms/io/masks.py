"""Masks and probability maps as files, on the grid of the scan that they belong to."""

import gzip
import io
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image, ImageColor

from capsule_transforms.io.files import is_picture
from capsule_transforms.io.scans import Scan

MASK_SUFFIX, PROBABILITY_SUFFIX = "_seg.nii.gz", "_prob.nii.gz"
# After Okabe and Ito, for any colour vision. A strong blue comes first, since it shows on photographs of tissue too.
CLASS_COLOURS = ("#00aaff", "#e69f00", "#009e73", "#f0e442", "#cc79a7", "#d55e00", "#0072b2", "#9467bd", "#8c564b")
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
        directions = scan.affine[:3, :3] / scan.spacing
        # A qform cannot hold the shear of a tilted gantry, and would put the mask elsewhere.
        image.set_qform(scan.affine, "scanner" if np.allclose(directions.T @ directions, np.eye(3), atol=1e-3) else 0)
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


def png_bytes(mask: np.ndarray, values: Sequence[int] | np.ndarray) -> bytes:
    """The pixels hold the label values. A palette gives each of ``values`` a colour, so that a viewer shows them."""
    picture, buffer = Image.fromarray(mask[:, :, 0].T), io.BytesIO()
    if picture.mode == "L":
        palette = np.zeros((256, 3), np.uint8)
        for value, colour in zip(values[1:], cycle(CLASS_COLOURS if len(values) > 2 else ["white"])):
            palette[value] = ImageColor.getrgb(colour)
        picture.putpalette(palette.tobytes())
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def mask_files(
    scan: Scan, classes: np.ndarray, values: np.ndarray, analyze_suffix: str | None = None
) -> dict[str, bytes]:
    """Encode class indices on the scan's own axes as label ``values``, under the suffixes of their files."""
    mask, contents = values[classes], {}
    if is_picture(scan.path):
        contents["_seg.png"] = png_bytes(mask, values)
    if analyze_suffix:
        contents |= {analyze_suffix + ending: content for ending, content in analyze_bytes(mask, scan).items()}
    return contents | {MASK_SUFFIX: nifti_bytes(mask, scan)}
