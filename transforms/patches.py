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
from capsule_transforms.preprocess import prepare_image, prepare_label, with_neighbours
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
    """

    cases: Sequence[Prepared]
    plan: Plan
    batch_size: int
    device: torch.device
    seed: int = 0
    foreground_share: float = 0.5
    augmentation: Callable | None = None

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
            patch = {"image": self.cut(image, corner, self.plan.slices)}
            if case.label is not None:
                patch["label"] = self.cut(opened(case.label), corner, 1)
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
        return rng.integers(lowest, highest + 1)

    def cut(self, volume: Tensor, corner: np.ndarray, slices: int) -> Tensor:
        axis = self.plan.slice_axis
        padding: list[int] = []
        for k, (start, size) in enumerate(zip(corner.tolist(), self.plan.patch_size)):
            if k != axis:
                before, after = max(-start, 0), max(start + size - volume.shape[1 + k], 0)
                volume, padding = volume.narrow(1 + k, start + before, size - before - after), [before, after, *padding]
        if axis is not None:
            volume = with_neighbours(volume, axis, corner[axis], corner[axis] + 1, slices).squeeze(1 + axis)
        return pad(volume, padding).to(self.device)
