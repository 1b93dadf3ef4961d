"""Spatial augmentation: a patch is cut from its scan at an angle, so that turning it leaves no empty corners."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import grid_sample


@dataclass(frozen=True, kw_only=True)
class RandomPose:
    """Turns and scales a ``share`` of the patches, and shifts all of them.

    Args:
        degrees: the most about one axis, chosen at random.
        tilt: the most about the other two, as a fraction of ``degrees``.
        zoom: the most by which a patch grows or shrinks, as a fraction.
        squeeze: the most by which each axis grows or shrinks besides.
        shift: the most along each axis, as a fraction of the patch, also beyond the scan. Where patches are as large
            as the scans, a network otherwise learns to tell classes by their distance from the patch's edge.
        axis: turn only about this axis and keep its slices, as thick slices need.
    """

    share: float = 0.5
    degrees: float = 50.0
    tilt: float = 0.2
    zoom: float = 0.1
    squeeze: float = 0.0
    shift: float = 0.2
    axis: int | None = None

    def __post_init__(self) -> None:
        is_small = all(0 <= each <= 0.5 for each in (self.zoom, self.squeeze, self.shift))
        if not (0 <= self.share <= 1 and 0 <= self.tilt <= 1 and 0 <= self.degrees <= 180 and is_small):
            raise ValueError("share and tilt must be from 0 to 1, degrees from 0 to 180, and the others from 0 to 0.5")

    def move(self, rng: np.random.Generator, corner: np.ndarray, size: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Shift a patch's corner. The patch always keeps some of the scan."""
        reach = (self.shift * size * (shape > 1)).astype(int)
        return np.clip(corner + rng.integers(-reach, reach + 1), 1 - size, shape - 1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], spacing: Sequence[float]) -> np.ndarray | None:
        """Draw a matrix from steps in the patch to steps in the scan, or None for an upright patch."""
        if rng.random() >= self.share:
            return None
        is_kept = np.equal(shape, 1) if self.axis is None else np.arange(3) == self.axis
        limits = is_kept * 1.0 if is_kept.any() else np.where(np.arange(3) == rng.integers(3), 1.0, self.tilt)
        turn = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * limits * self.degrees, degrees=True).as_matrix()
        scales = np.full(3, 1 + rng.uniform(-self.zoom, self.zoom))
        if self.squeeze:
            scales *= 1 + rng.uniform(-self.squeeze, self.squeeze, 3)
        return turn * np.where(is_kept, 1, scales) * np.array(spacing) / np.array(spacing)[:, None]


def box_around(centre: np.ndarray, size: Sequence[int], matrix: np.ndarray, shape: Sequence[int]) -> tuple[slice, ...]:
    """Return the part of a volume that an oblique cut reads."""
    reach = np.abs(matrix) @ (np.array(size) / 2) + 1
    low = np.clip(centre - reach, 0, np.subtract(shape, 1)).astype(int)
    return tuple(map(slice, low, np.clip(centre + reach + 1, low + 1, shape).astype(int)))


def cut_obliquely(
    volume: Tensor, centre: np.ndarray, size: Sequence[int], matrix: np.ndarray, mode: str, outside: str = "zeros"
) -> Tensor:
    """Sample ``[channels, *size]`` around ``centre``, in two or three dimensions. The modes are ``grid_sample``'s."""
    shape = np.array(volume.shape[1:])
    source = volume.float()
    # grid_sample's coordinates run from -1 to 1 over the volume, with the last axis first.
    steps = source.new_tensor((2 * matrix / shape[:, None])[::-1].T.copy())
    grid = source.new_tensor(((2 * centre + 1) / shape - 1)[::-1].copy())
    for step, count in zip(steps, size):
        grid = grid[..., None, :] + (torch.arange(count, device=volume.device)[:, None] - (count - 1) / 2) * step
    return grid_sample(source[None], grid[None], mode, outside, align_corners=False)[0].to(volume.dtype)
