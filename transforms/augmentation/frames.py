"""Coarse views of a whole scan at any rotation, from which a network learns and tells the anatomy's frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.transforms import Randomizable
from scipy.spatial.transform import Rotation
from torch import Tensor

from capsule_transforms.augmentation.poses import cut_obliquely
from capsule_transforms.preprocessing.resampling import resize, zoomed_shape

VIEW_VOXELS = 20  # Along each side.
OVERSAMPLING = 1.3  # A scan is first shrunk to a little finer than its views, which turning then blurs no further.
MOST_ZOOM, MOST_SHIFT = 0.15, 0.1


def shrunk(image: Tensor, spacing: Sequence[float], side: float) -> Tensor:
    """Prepare ``[channels, R, A, S]`` for views that are ``side`` millimetres wide."""
    return resize(image, zoomed_shape(image.shape[1:], np.multiply(spacing, OVERSAMPLING * VIEW_VOXELS / side)))


def view(scan: Tensor, turn: np.ndarray, shift: np.ndarray | float = 0.0, outside: str = "zeros") -> Tensor:
    """Look at a shrunk scan so that the view's axes are the columns of ``turn``."""
    centre = (np.array(scan.shape[1:]) - 1) / 2 + shift
    return cut_obliquely(scan, centre, [VIEW_VOXELS] * 3, OVERSAMPLING * turn, "bilinear", outside)


@dataclass(kw_only=True)
class TurnedViews:
    """``views(step)`` is a batch of views at uniformly random rotations, and the anatomy's axes in each, as columns.

    Views are never mirrored, so a frame cannot swap left and right.
    """

    scans: Sequence[Tensor]
    batch_size: int = 16
    seed: int = 0
    augmentation: Callable | None = None

    def __call__(self, step: int) -> tuple[Tensor, Tensor]:
        rng = np.random.default_rng([self.seed, 5, step])
        if isinstance(self.augmentation, Randomizable):
            self.augmentation.set_random_state(int(rng.integers(2**31)))
        turns = Rotation.random(self.batch_size, rng).as_matrix()
        views = torch.stack([self.draw(self.scans[rng.choice(len(self.scans))], turn, rng) for turn in turns])
        return views, views.new_tensor(turns.transpose(0, 2, 1))

    def draw(self, scan: Tensor, turn: np.ndarray, rng: np.random.Generator) -> Tensor:
        scales, shift = 1 + rng.uniform(-MOST_ZOOM, MOST_ZOOM, 3), rng.uniform(-1, 1, 3) * MOST_SHIFT * VIEW_VOXELS
        # When a patient lies askew, the scan's edges do not turn with them. Half of the views hide the true edges.
        is_recropped = rng.random() < 0.5
        image = view(scan, turn * scales, shift, "border" if is_recropped else "zeros")
        for axis, cut in enumerate(rng.integers(0, VIEW_VOXELS // 5 + 1, 3) * is_recropped, 1):
            for start in (0, VIEW_VOXELS - cut):
                image.narrow(axis, start, cut).zero_()
        return image if self.augmentation is None else self.augmentation({"image": image})["image"]
