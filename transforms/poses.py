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
        degrees: the most about one axis, chosen at random. The other two get up to a fifth of it.
        zoom: the most by which a patch grows or shrinks, as a fraction.
        shift: the most along each axis, as a fraction of the patch, also beyond the scan. Where patches are as large
            as the scans, a network otherwise learns to tell classes by their distance from the patch's edge.
    """

    share: float = 0.5
    degrees: float = 50.0
    zoom: float = 0.1
    shift: float = 0.2

    def __post_init__(self) -> None:
        if not (0 <= self.share <= 1 and 0 <= self.degrees <= 180 and 0 <= self.zoom <= 0.5 and 0 <= self.shift <= 0.5):
            raise ValueError("share must be from 0 to 1, degrees from 0 to 180, and zoom and shift from 0 to 0.5")

    def move(self, rng: np.random.Generator, corner: np.ndarray, size: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """The patch always keeps some of the scan."""
        reach = (self.shift * size * (shape > 1)).astype(int)
        return np.clip(corner + rng.integers(-reach, reach + 1), 1 - size, shape - 1)

    def draw(self, rng: np.random.Generator, shape: Sequence[int], spacing: Sequence[float]) -> np.ndarray | None:
        """A matrix from steps in the patch to steps in the scan, or None for an upright patch."""
        if rng.random() >= self.share:
            return None
        is_flat = np.equal(shape, 1)
        limits = is_flat * 1.0 if is_flat.any() else np.where(np.arange(3) == rng.integers(3), 1.0, 0.2)
        turn = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * limits * self.degrees, degrees=True).as_matrix()
        return (1 + rng.uniform(-self.zoom, self.zoom)) * turn * np.array(spacing) / np.array(spacing)[:, None]


def cut_obliquely(
    volume: Tensor, centre: np.ndarray, size: Sequence[int], matrix: np.ndarray, mode: str, device: torch.device
) -> Tensor:
    """``[channels, *size]`` around ``centre``, with 0 outside the volume. Only the box around the patch is read."""
    reach, shape = np.abs(matrix) @ (np.array(size) / 2) + 1, np.array(volume.shape[1:])
    low = np.clip(centre - reach, 0, shape - 1).astype(int)
    high = np.clip(centre + reach + 1, low + 1, shape).astype(int)
    box = volume[:, *map(slice, low, high)].to(device, torch.float32)
    # grid_sample's coordinates run from -1 to 1 over the box, with the last axis first.
    steps = torch.tensor((2 * matrix / (high - low)[:, None])[::-1].T.copy(), dtype=torch.float32, device=device)
    grid = torch.tensor(((2 * (centre - low) + 1) / (high - low) - 1)[::-1].copy(), dtype=torch.float32, device=device)
    for step, count in zip(steps, size):
        grid = grid[..., None, :] + (torch.arange(count, device=device)[:, None] - (count - 1) / 2) * step
    return grid_sample(box[None], grid[None], mode, align_corners=False)[0].to(volume.dtype)
