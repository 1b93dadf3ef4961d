"""Training cases as the network sees them, kept on the device or on disk."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import interpolate

from capsule_transforms.preprocessing.resampling import resize, zoomed_shape

POINTS_PER_CLASS = 500


@dataclass
class Prepared:
    """One case at one resolution, on RAS axes."""

    image: Tensor | Path
    label: Tensor | Path | None = None  # Class indices [1, R, A, S], or the three channels of ``soft_label``.
    points: list[np.ndarray] = field(default_factory=list)  # For each class that the case has, some of its voxels.
    coarse: Prepared | None = None  # The same case as the locator sees it.


def opened(stored: Tensor | Path) -> Tensor:
    return stored if isinstance(stored, Tensor) else torch.from_numpy(np.load(stored, mmap_mode="c"))


def soft_label(classes: Tensor, size: Sequence[int]) -> Tensor:
    """Resample class indices ``[R, A, S]`` to each voxel's two commonest classes, and the first one's part of 255.

    That keeps where a border crosses a voxel, in three bytes however many classes there are.
    """
    if classes.shape == tuple(size):
        return torch.stack([classes, classes, torch.full_like(classes, 255)])
    winners, fractions = torch.zeros(2, *size, dtype=torch.uint8), torch.zeros(2, *size)
    for index in (0, *(k for k, box in enumerate(ndimage.find_objects(classes.numpy()), 1) if box)):
        fraction = resize((classes == index)[None].float(), size)[0]
        beats = fraction > fractions
        for ranks, new in ((winners, index), (fractions, fraction)):
            ranks[1] = torch.where(beats[0], ranks[0], torch.where(beats[1], new, ranks[1]))
            ranks[0] = torch.where(beats[0], new, ranks[0])
    return torch.cat([winners, (255 * fractions[:1] / fractions.sum(0)).round().to(torch.uint8)])


def foreground_fractions(soft: Tensor, classes: int) -> Tensor:
    """Expand a part of a ``soft_label`` to ``[classes - 1, *grid]``."""
    first = soft[2:].float() / 255
    indices = torch.arange(1, classes, dtype=torch.uint8, device=soft.device).view(-1, *[1] * (soft.ndim - 1))
    return torch.lerp((soft[1:2] == indices).float(), (soft[:1] == indices).float(), first)


def foreground_points(label: np.ndarray) -> list[np.ndarray]:
    where = np.flatnonzero(label)
    classes, rng = label.ravel()[where], np.random.default_rng(0)
    chosen = (rng.choice(where[classes == each], POINTS_PER_CLASS) for each in np.unique(classes))
    return [np.stack(np.unravel_index(flat, label.shape), 1).astype(np.int32) for flat in chosen]


class CaseStore:
    """Keeps up to ``memory_bytes`` on the device, and the rest in ``spill``, which is emptied first."""

    def __init__(self, device: torch.device, spill: Path, memory_bytes: float) -> None:
        self.device, self.spill, self.memory_bytes = device, spill, memory_bytes
        self.used_bytes = 0
        shutil.rmtree(spill, ignore_errors=True)

    def emptied(self, name: str) -> CaseStore:
        """Return a store inside this one for things that are replaced, with the memory that is left."""
        return CaseStore(self.device, self.spill / name, self.memory_bytes - self.used_bytes)

    def keep(self, tensor: Tensor) -> Tensor | Path:
        self.used_bytes += tensor.nbytes
        if self.used_bytes <= self.memory_bytes:
            return tensor.to(self.device)
        self.spill.mkdir(parents=True, exist_ok=True)
        np.save(path := self.spill / f"{self.used_bytes}.npy", tensor.numpy())
        return path

    def prepare(
        self, image: Tensor, classes: Tensor | None, is_soft: bool, locator_zoom: Sequence[float] | None = None
    ) -> Prepared:
        """Keep a pre-processed ``image``, with class indices that span the same box on any grid."""
        case = Prepared(self.keep(image))
        return case if classes is None else self.with_label(case, classes, is_soft, locator_zoom)

    def with_label(
        self, unlabelled: Prepared, classes: Tensor, is_soft: bool, locator_zoom: Sequence[float] | None
    ) -> Prepared:
        case, image = Prepared(unlabelled.image), opened(unlabelled.image)
        size = list(image.shape[1:])
        label = (
            soft_label(classes, size) if is_soft else interpolate(classes[None, None], size, mode="nearest-exact")[0]
        )
        case.label, case.points = self.keep(label), foreground_points(label[0].numpy())
        if locator_zoom:
            case.coarse = self.prepare(resize(image, zoomed_shape(size, locator_zoom)), label[0], is_soft)
        return case
