"""Reading the image of a case, and refusing one that no network could make sense of."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel import Nifti1Header
from nibabel.spatialimages import HeaderDataError

from capsule_transforms.errors import InputError
from capsule_transforms.io.files import is_picture
from capsule_transforms.io.reading import read_channels
from capsule_transforms.io.scans import Scan

logger = logging.getLogger(__name__)


def read_image(paths: Sequence[Path], channels: int | None = None, *, quiet: bool = False) -> Scan:
    """Read one file, or one for each channel. ``quiet`` leaves out the warnings, for a second reading."""
    return checked_image(read_channels(paths), channels, paths, quiet=quiet)


def checked_image(scan: Scan, channels: int | None, paths: Sequence[Path] = (), *, quiet: bool = False) -> Scan:
    path, voxels = scan.path, scan.voxels
    if channels == 3 and len(voxels) == 1 and is_picture(path):
        scan = Scan(path, voxels := voxels.repeat(3, 0), scan.affine)
    if channels is not None and len(voxels) != channels:
        raise InputError(
            f"{path} has {len(voxels)} channel(s), but {channels} are expected. Split a time series into its frames. "
            f"Otherwise give a scan with {channels}, on the last axis or in a file each; or correct the channels in "
            "dataset.json or the overlay."
        )
    missing, constant = 0, []
    for channel in voxels:
        known = channel
        if channel.dtype.kind == "f" and not (finite := np.isfinite(channel)).all():
            known = channel[finite]
        missing += channel.size - known.size
        constant.append(known.size == 0 or known.min() == known.max())
    if all(constant) or (any(constant) and not is_picture(path)):  # One empty colour is usual in microscopy.
        source = paths[constant.index(True)] if len(paths) == len(voxels) else path
        raise InputError(f"{source} has a channel that is constant or empty. Export it again, or leave it out.")
    if not quiet:
        if missing:
            logger.warning("%s: %d NaN or infinite voxels are treated as missing.", path, missing)
        warn_of_orientation(scan)
    return scan


def warn_of_orientation(scan: Scan) -> None:
    if not isinstance(scan.header, Nifti1Header):
        return
    try:
        qform, sform = scan.header.get_qform(coded=True)[0], scan.header.get_sform(coded=True)[0]
    except ValueError, HeaderDataError:  # A broken qform. The scan was read, so the sform is the one in use.
        return
    if qform is None and sform is None:
        logger.warning("%s states no orientation, and is read as LAS. If that is wrong, set its sform.", scan.path)
    elif qform is not None and sform is not None and not np.allclose(qform, sform, atol=0.01):
        logger.warning("%s: qform and sform disagree. The sform is used, and the mask keeps both.", scan.path)


def digest(voxels: np.ndarray, dtype: type = np.float32) -> str:
    """A digest that is the same for the same values, whatever the file's format or data type."""
    state = hashlib.sha256(str(voxels.shape).encode())
    for plane in voxels.T:
        state.update(np.ascontiguousarray(plane, dtype).data)
    return state.hexdigest()[:24]
