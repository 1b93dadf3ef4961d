"""Training batches. Each depends on the seed and its step alone, so a resumed run sees what an unbroken one does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from monai.transforms import Randomizable
from torch import Tensor
from torch.nn.functional import pad

from capsule_transforms.augmentation.poses import RandomPose, box_around, cut_obliquely
from capsule_transforms.augmentation.prepared import POINTS_PER_CLASS, Prepared, foreground_fractions, opened
from capsule_transforms.preprocessing.resampling import clamped_slices

CPU = torch.device("cpu")
EMPTY_SLICES = 2  # At each end of a located box.


@lru_cache(maxsize=2)
def case_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@dataclass(kw_only=True)
class Patches:
    """``patches(step)`` is a batch ``{"image": [B, C, *patch], "label": [B, 1 or classes, *patch]}``.

    Args:
        patch_size: along R, A and S, with 1 along ``slice_axis``.
        slices: adjacent slices that a 2D network takes as channels.
        classes: with the background. Soft labels come as this many fractions.
        foreground_share: how many patches lie around a voxel of a random class. The rest lie anywhere.
        locator_share: how many come from a case's coarse form, where it has one.
        augmentation: a dictionary transform of one patch's ``image`` and ``label``, such as MONAI's.
        pose: turns and scales patches as they are cut.
    """

    cases: Sequence[Prepared] = ()
    patch_size: Sequence[int]
    spacing: Sequence[float] = (1, 1, 1)
    slice_axis: int | None = None
    slices: int = 1
    classes: int = 2
    mirror_axes: Sequence[int] = ()
    batch_size: int = 1
    device: torch.device = CPU
    seed: int = 0
    foreground_share: float = 0.5
    locator_share: float = 0.0
    augmentation: Callable | None = None
    pose: RandomPose | None = None

    def __call__(self, step: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.seed, 1, step])
        if isinstance(self.augmentation, Randomizable):
            self.augmentation.set_random_state(int(rng.integers(2**31)))
        patches = []
        for sample in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, place = divmod(sample, len(self.cases))
            patch = self.draw(self.cases[case_order(self.seed, epoch, len(self.cases))[place]], rng)
            # Asking for a Compose's truth or length would reseed it at random.
            patches.append(patch if self.augmentation is None else self.augmentation(patch))
        return {key: torch.stack([patch[key].as_subclass(Tensor) for patch in patches]) for key in patches[0]}

    def draw(self, case: Prepared, rng: np.random.Generator) -> dict[str, Tensor]:
        if case.coarse and rng.random() < self.locator_share:
            case = case.coarse
        image = opened(case.image)
        corner = self.draw_corner(case, np.array(image.shape[1:]), rng)
        matrix = self.pose.draw(rng, image.shape[1:], self.spacing) if self.pose else None
        flips = [1 + axis for axis in self.mirror_axes if rng.random() < 0.5]
        blocks = {"image": self.cut(image, corner, self.slices, matrix)}
        if case.label is not None and len(label := opened(case.label)) == 1:
            blocks["label"] = self.cut(label, corner, 1, matrix, "nearest")
        elif case.label is not None:
            fractions = self.cut(label, corner, 1, matrix, expand=partial(foreground_fractions, classes=self.classes))
            blocks["label"] = torch.cat([1 - fractions.sum(0, keepdim=True), fractions])
        return {key: self.as_input(block.flip(flips) if flips else block) for key, block in blocks.items()}

    def draw_corner(self, case: Prepared, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Place the patch inside a larger scan, and around a smaller one."""
        size = np.array(self.patch_size)
        lowest, highest = np.minimum(shape - size, 0), np.maximum(shape - size, 0)
        if case.points and rng.random() < self.foreground_share:
            point = case.points[rng.integers(len(case.points))][rng.integers(POINTS_PER_CLASS)]
            if case.coarse:  # At inference the window lies on the located box, so training patches do too.
                points = np.concatenate(case.points)
                low, room = points.min(0), np.ptp(points, axis=0) + 1 - size
                lowest = highest = np.where(room > 0, np.clip(point - size // 2, low, low + room), low + room // 2)
                if (axis := self.slice_axis) is not None:
                    # Most errors lie where a structure ends, so small and empty slices are drawn as often as others.
                    first, last = points[:, axis].min() - EMPTY_SLICES, points[:, axis].max() + EMPTY_SLICES
                    lowest[axis] = rng.integers(max(first, 0), min(last + 1, shape[axis]))
            else:
                lowest, highest = np.maximum(lowest, point - size + 1), np.minimum(highest, point)
        corner = rng.integers(lowest, highest + 1)
        return self.pose.move(rng, corner, size, shape) if self.pose else corner

    def cut(
        self,
        volume: Tensor,
        corner: np.ndarray,
        slices: int = 1,
        matrix: np.ndarray | None = None,
        mode: str = "bilinear",
        expand: Callable[[Tensor], Tensor] = lambda box: box,
    ) -> Tensor:
        """Cut ``[channels, R, A, S]``, with ``slices`` along a 2D network's slice axis.

        Only the box around the patch is read, moved to the device, and passed through ``expand``.
        """
        axis, size = self.slice_axis, np.array(self.patch_size)
        if axis is not None:
            corner, size[axis] = corner - slices // 2 * (np.arange(3) == axis), slices
        centre, shape = corner + (size - 1) / 2, volume.shape[1:]
        box = list(box_around(centre, size.tolist(), np.eye(3) if matrix is None else matrix, shape))
        low = np.array([side.start for side in box])
        part = volume[:, *box]
        stays_in_plane = axis is not None and (matrix is None or np.allclose(matrix[axis], np.eye(3)[axis]))
        if axis is not None and stays_in_plane:
            part = clamped_slices(part, axis, corner[axis] - low[axis], corner[axis] - low[axis] + slices)
            low[axis] = corner[axis]
        part = expand(part.to(self.device))
        if matrix is None:
            before = low - corner
            padding = np.c_[before, size - before - part.shape[1:]]
            return pad(part, padding[::-1].ravel().tolist())  # Negative padding crops.
        if axis is None or not stays_in_plane:
            return cut_obliquely(part, centre - low, size.tolist(), matrix, mode)
        plane = np.delete(np.arange(3), axis)  # Sampling in two dimensions is several times faster.
        flat = cut_obliquely(
            self.as_input(part), (centre - low)[plane], size[plane].tolist(), matrix[plane][:, plane], mode
        )
        return flat.unflatten(0, (slices, -1)).movedim(0, 1 + axis)

    def as_input(self, block: Tensor) -> Tensor:
        """Make a 2D network's slices its channels."""
        axis = self.slice_axis
        return block if axis is None else block.movedim(1 + axis, 0).flatten(0, 1)
