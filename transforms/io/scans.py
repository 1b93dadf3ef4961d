"""A scan: ``[channels, X, Y, Z]`` voxels, and an affine to RAS millimetres."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from nibabel import orientations

from capsule_transforms.errors import InputError

MOST_VOXELS = 2**31  # Counting every channel. A whole-body CT of 512 x 512 x 2000 has a quarter of this.
GRID_TOLERANCE = 0.1  # In voxels, at the corners: far above header rounding, far below a real shift.
THICK = 2.5  # Slices so many times as far apart as their pixels are segmented and drawn one at a time.
MILLIMETRES = {"m": 1e3, "meter": 1e3, "cm": 10.0, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "microns": 1e-3}
BYTES_A_VOXEL = 12  # The least that reading and preparing a scan need.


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

    def turned(self, orientation: np.ndarray) -> Scan:
        """The same anatomy on flipped and reordered axes, without a copy."""
        voxels = np.moveaxis(orientations.apply_orientation(np.moveaxis(self.voxels, 0, -1), orientation), -1, 0)
        return Scan(self.path, voxels, self.affine @ orientations.inv_ornt_aff(orientation, self.shape))

    def to_ras(self) -> Scan:
        return self.turned(self.orientation)

    @property
    def own_axes(self) -> np.ndarray:
        """The flips and the order that lead from RAS axes to those of the file."""
        return orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self.orientation)

    def on_ras_axes(self, volume: np.ndarray) -> np.ndarray:
        """Turn a volume whose first three axes are the file's."""
        return orientations.apply_orientation(volume, self.orientation)

    def on_own_axes(self, volume: np.ndarray) -> np.ndarray:
        """Turn a volume whose first three axes are R, A and S."""
        return orientations.apply_orientation(volume, self.own_axes)

    def on_grid_of(self, other: Scan) -> Scan:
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
    """Refuse from the header, since the system would kill the process for a scan that cannot fit."""
    most = min(MOST_VOXELS, psutil.virtual_memory().total // BYTES_A_VOXEL)
    if not 0 < math.prod(map(int, shape)) <= most:
        size = " x ".join(map(str, shape))
        raise InputError(f"{path} has {size} voxels; the limit is 1 to {most:,} here. Crop it, or check its header.")


def thick_axis(spacing: np.ndarray, is_flat: np.ndarray) -> int | None:
    """Return the axis across a lone slice or across thick ones, or None for voxels about as deep as wide."""
    if is_flat.any():
        return int(np.flatnonzero(is_flat)[-1])
    return int(spacing.argmax()) if spacing.max() >= THICK * np.median(spacing) else None
