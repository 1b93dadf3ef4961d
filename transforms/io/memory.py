"""Scans that a program already holds."""

from pathlib import Path
from typing import Any

import numpy as np
from monai.data import MetaTensor
from nibabel.spatialimages import SpatialImage

from capsule_transforms.errors import InputError
from capsule_transforms.io.reading import in_millimetres, with_channels_first
from capsule_transforms.io.scans import Scan


def scan_in_memory(image: Any, affine: Any, is_picture: bool) -> Scan:
    """Take a ``MetaTensor`` ``[channels, X, Y, Z]``, a nibabel image, or an array ``[X, Y, Z, channels]``."""
    if isinstance(image, SpatialImage):
        voxels, own = np.asarray(image.dataobj), None if image.affine is None else in_millimetres(image)
    elif isinstance(image, MetaTensor):
        voxels, own = image.as_tensor().detach().cpu().numpy(), image.affine.cpu().numpy()
        if voxels.ndim == 4 or (is_picture and voxels.ndim == 3 and len(voxels) <= 3):
            voxels = np.moveaxis(voxels, 0, -1).reshape(*voxels.shape[1:3], -1, len(voxels))
        if str(image.meta.get("space")) == "LPS":
            own = np.diag([-1, -1, 1, 1]) @ own
    else:
        voxels, own = np.asarray(image), None
    if is_picture:
        affine, voxels = np.eye(4), voxels.reshape(*voxels.shape[:2], 1, -1)
    affine = own if affine is None else np.asarray(affine, float)
    if affine is None or affine.shape != (4, 4):
        raise InputError("An array has no spacing or orientation. Give its 4 × 4 affine to RAS millimetres as affine=.")
    return with_channels_first(Scan(Path("the image.png" if is_picture else "the image"), voxels, affine))
