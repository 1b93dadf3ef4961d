"""Labelled scans as the files of a Decathlon folder, which training and evaluation read."""

import io

import numpy as np
from PIL import Image

from capsule_transforms.io.masks import nifti_bytes, png_bytes
from capsule_transforms.io.scans import Scan


def entry_of(name: str, channels: int, is_picture: bool) -> dict:
    """Return a case's entry in dataset.json."""
    if is_picture:  # Float TIFF has one channel a file.
        return {"image": [f"imagesTr/{name}_{k:04}.tif" for k in range(channels)], "label": f"labelsTr/{name}.png"}
    return {"image": f"imagesTr/{name}.nii.gz", "label": f"labelsTr/{name}.nii.gz"}


def case_files(entry: dict, scan: Scan, classes: np.ndarray, values: np.ndarray) -> dict[str, bytes]:
    if isinstance(entry["image"], str):
        voxels = scan.voxels[0] if len(scan.voxels) == 1 else np.moveaxis(scan.voxels, 0, -1)
        image = nifti_bytes(voxels.astype(np.float32), scan)
        return {entry["image"]: image, entry["label"]: nifti_bytes(values[classes], scan)}
    contents = {entry["label"]: png_bytes(values[classes], values)}
    for name, channel in zip(entry["image"], scan.voxels):
        buffer = io.BytesIO()
        Image.fromarray(channel[:, :, 0].T.astype(np.float32)).save(buffer, "TIFF")
        contents[name] = buffer.getvalue()
    return contents
