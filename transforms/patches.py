"""Training batches. Each depends on the seed and its step alone, so a resumed run sees what an unbroken one does."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from monai.transforms import Randomizable
from torch import Tensor
from torch.nn.functional import pad
from tqdm import tqdm

from capsule_transforms.inputs import Case
from capsule_transforms.labels import read_classes
from capsule_transforms.plan import Plan
from capsule_transforms.poses import RandomPose, cut_obliquely
from capsule_transforms.preprocess import clamped_slices, prepare_image, prepare_label
from capsule_transforms.survey import read_image

POINTS_PER_CLASS = 500


@dataclass
class Prepared:
    image: Tensor | Path
    label: Tensor | Path | None
    points: list[np.ndarray]  # For each class that the case has, some of its voxels.


def opened(stored: Tensor | Path) -> Tensor:
    return stored if isinstance(stored, Tensor) else torch.from_numpy(np.load(stored, mmap_mode="c"))


def prepare_cases(
    cases: Sequence[Case], plan: Plan, device: torch.device, spill: Path, memory_bytes: float
) -> list[Prepared]:
    """On the device up to ``memory_bytes``, and the rest in ``spill``. That is emptied first, so it is never stale."""
    shutil.rmtree(spill, ignore_errors=True)

    def keep(tensor: Tensor, name: str) -> Tensor | Path:
        nonlocal memory_bytes
        memory_bytes -= tensor.nbytes
        if memory_bytes >= 0:
            return tensor.to(device)
        spill.mkdir(parents=True, exist_ok=True)
        np.save(spill / name, tensor.numpy())
        return spill / name

    prepared = []
    for index, case in enumerate(tqdm(cases, "Preparing", unit="case", leave=False, delay=2)):
        scan = read_image(case, len(plan.channels), quiet=True)
        image = prepare_image(scan, plan)
        each = Prepared(keep(image, f"{index}_image.npy"), None, [])
        if case.label:
            label = prepare_label(
                read_classes(case.label, scan, plan.labels, plan.label_aliases), scan, image.shape[1:]
            )
            each.label, each.points = keep(label, f"{index}_label.npy"), foreground_points(label[0].numpy())
        prepared.append(each)
    return prepared


def foreground_points(label: np.ndarray) -> list[np.ndarray]:
    where = np.flatnonzero(label)
    classes, rng = label.ravel()[where], np.random.default_rng(0)
    chosen = (rng.choice(where[classes == each], POINTS_PER_CLASS) for each in np.unique(classes))
    return [np.stack(np.unravel_index(flat, label.shape), 1).astype(np.int32) for flat in chosen]


@lru_cache(maxsize=2)
def case_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@dataclass
class Patches:
    """``patches(step)`` is a batch ``{"image": [B, C, *patch], "label": [B, 1, *patch]}``.

    Args:
        foreground_share: how many patches lie around a voxel of a random class. The rest lie anywhere.
        augmentation: a dictionary transform of one patch's ``image`` and ``label``, such as MONAI's.
        pose: turns and scales patches as they are cut.
    """

    cases: Sequence[Prepared]
    plan: Plan
    batch_size: int
    device: torch.device
    seed: int = 0
    foreground_share: float = 0.5
    augmentation: Callable | None = None
    pose: RandomPose | None = None

    def __call__(self, step: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.seed, 1, step])
        if isinstance(self.augmentation, Randomizable):
            self.augmentation.set_random_state(int(rng.integers(2**31)))
        patches = []
        for sample in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, place = divmod(sample, len(self.cases))
            case = self.cases[case_order(self.seed, epoch, len(self.cases))[place]]
            image = opened(case.image)
            corner = self.draw_corner(case, np.array(image.shape[1:]), rng)
            matrix = self.pose.draw(rng, image.shape[1:], self.plan.spacing) if self.pose else None
            flips = [1 + axis for axis in self.plan.mirror_axes if rng.random() < 0.5]
            blocks = {"image": self.cut(image, corner, self.plan.slices, matrix, "bilinear")}
            if case.label is not None:
                blocks["label"] = self.cut(opened(case.label), corner, 1, matrix, "nearest")
            patch = {key: self.as_input(block.flip(flips) if flips else block) for key, block in blocks.items()}
            # Asking for a Compose's truth or length would reseed it at random.
            patches.append(patch if self.augmentation is None else self.augmentation(patch))
        return {key: torch.stack([patch[key].as_subclass(Tensor) for patch in patches]) for key in patches[0]}

    def draw_corner(self, case: Prepared, shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The patch lies inside a larger scan, and around a smaller one."""
        size = np.array(self.plan.patch_size)
        lowest, highest = np.minimum(shape - size, 0), np.maximum(shape - size, 0)
        if case.points and rng.random() < self.foreground_share:
            point = case.points[rng.integers(len(case.points))][rng.integers(POINTS_PER_CLASS)]
            lowest, highest = np.maximum(lowest, point - size + 1), np.minimum(highest, point)
        corner = rng.integers(lowest, highest + 1)
        return self.pose.move(rng, corner, size, shape) if self.pose else corner

    def cut(self, volume: Tensor, corner: np.ndarray, slices: int, matrix: np.ndarray | None, mode: str) -> Tensor:
        """``[channels, R, A, S]``, with ``slices`` along a 2D network's slice axis."""
        axis, size = self.plan.slice_axis, np.array(self.plan.patch_size)
        if axis is not None:
            corner, size[axis] = corner - slices // 2 * (np.arange(3) == axis), slices
        if matrix is not None:
            return cut_obliquely(volume, corner + (size - 1) / 2, size.tolist(), matrix, mode, self.device)
        padding: list[int] = []
        for k, (start, length) in enumerate(zip(corner.tolist(), size.tolist())):
            before, after = (0, 0) if k == axis else (max(-start, 0), max(start + length - volume.shape[1 + k], 0))
            padding = [before, after, *padding]
            if k != axis:
                volume = volume.narrow(1 + k, start + before, length - before - after)
        if axis is not None:
            volume = clamped_slices(volume, axis, corner[axis], corner[axis] + slices)
        return pad(volume, padding).to(self.device)

    def as_input(self, block: Tensor) -> Tensor:
        """A 2D network takes the slices as channels."""
        axis = self.plan.slice_axis
        return block if axis is None else block.movedim(1 + axis, 0).flatten(0, 1)
