"""A trained model, or several, applied to a scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from capsule_nets.hardware import Hardware
from capsule_nets.inference.doubt import class_sums, doubt, odd_sizes
from capsule_nets.inference.model import Model, apply, prepare
from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import find_model
from capsule_transforms.errors import InputError
from capsule_transforms.io.images import checked_image, read_image
from capsule_transforms.io.memory import scan_in_memory
from capsule_transforms.io.scans import Scan

EXTENT_SLACK = 1.2


@dataclass
class Segmentation:
    """A mask on its scan's own axes. ``affine`` leads from its voxels to RAS millimetres."""

    classes: np.ndarray  # [X, Y, Z] indices into the plan's labels.
    affine: np.ndarray
    plan: Plan
    doubt: float  # One minus the mean Dice that the probabilities expect of this mask.
    probabilities: np.ndarray | None = None  # [X, Y, Z, classes]

    @property
    def mask(self) -> np.ndarray:
        """The mask in the data set's label values."""
        return self.plan.values[self.classes]

    @property
    def volumes(self) -> dict[str, float]:
        """Each foreground class's cubic millimetres, or its pixels in a picture."""
        counts = np.bincount(self.classes[self.classes > 0], minlength=len(self.plan.labels))
        volumes = counts * abs(np.linalg.det(self.affine[:3, :3]))
        return dict(list(zip(self.plan.labels.values(), volumes.tolist()))[1:])

    @property
    def warning(self) -> str:
        """What is implausible about the mask, if anything is."""
        volumes = self.volumes
        if not any(volumes.values()):
            return "the mask is empty"
        odd = odd_sizes(list(volumes.values()), self.plan)
        odd += ["the scan's axes seem to be swapped, by its header or its pose"] * self.seems_turned()
        return "; ".join(odd) + ", unlike in any training case" * bool(odd)

    def seems_turned(self) -> bool:
        """Tell whether the scan has the training scans' proportions only with its axes in another order."""
        if self.plan.pictures or self.plan.frame_side or not self.plan.extent_range:
            return False
        grid = Scan(Path(), self.classes[None], self.affine).to_ras()
        least, most = np.array(self.plan.extent_range)
        orders = np.array(list(permutations(grid.spacing * grid.shape)))
        fits = ((least / EXTENT_SLACK <= orders) & (orders <= most * EXTENT_SLACK)).all(1)
        return bool(fits.any() and not fits[0])


class Segmenter:
    """``Segmenter.load("runs/a")("scan.nii.gz")`` is the mask, on the file's own axes and in the data set's values.

    Args:
        allow_unlike: also segment a scan that is grossly unlike the training scans.
    """

    def __init__(self, models: Sequence[Model], allow_unlike: bool = False) -> None:
        self.models, self.plan, self.allow_unlike = models, models[0].plan, allow_unlike
        if any((m.plan.labels, m.plan.channels) != (self.plan.labels, self.plan.channels) for m in models):
            raise InputError("The runs differ in their channels or labels. Give runs on one data set.")

    @classmethod
    def load(
        cls, *runs: str | PathLike, device: str = "auto", precision: str = "auto", allow_unlike: bool = False
    ) -> Segmenter:
        """Load a run, a bundle, or a pretrained model by its name. Several are an ensemble."""
        return cls([Model.load(find_model(run), Hardware.choose(device, precision)) for run in runs], allow_unlike)

    def __call__(self, *image: Any, affine: Any = None) -> np.ndarray:
        return self.segment(*image, affine=affine).mask

    def read(self, *image: Any, affine: Any = None, quiet: bool = False) -> Scan:
        if all(isinstance(each, str | PathLike) for each in image) and affine is None:
            return read_image(list(map(Path, image)), len(self.plan.channels), quiet=quiet)
        if len(image) != 1:
            raise InputError("Give files, or one image that holds all of its channels.")
        if isinstance(image[0], Scan):
            return image[0]
        return checked_image(scan_in_memory(image[0], affine, self.plan.pictures), len(self.plan.channels))

    @torch.no_grad()
    def segment(
        self, *image: Any, affine: Any = None, probabilities: bool = False, on_block: Callable | None = None
    ) -> Segmentation:
        """Segment a file or one for each channel, a ``MetaTensor``, a nibabel image, or an array with its ``affine``.

        ``on_block`` is that of :class:`capsule_transforms.RestoreClassesd`.
        """
        scan, count = self.read(*image, affine=affine), len(self.plan.labels)
        kept = np.empty((*scan.to_ras().shape, count), np.float32) if probabilities else None
        sums: list[np.ndarray] = []

        def observe(rows: slice, block: Tensor, max_probability: Tensor, classes: Tensor) -> None:
            sums.append(class_sums(block.sum((1, 2, 3)), max_probability, classes))
            if kept is not None:
                kept[rows] = block.movedim(0, -1).cpu().numpy()
            if on_block:
                on_block(rows, block, max_probability, classes)

        prepared = [prepare(model.preprocessing, scan, self.allow_unlike) for model in self.models]
        members: Any = [model.logits(data["image"]) for model, data in zip(self.models, prepared)]
        data, first = prepared[0], self.models[0]
        if not first.streams and len(members) == 1:  # MONAI's transforms need the logits whole.
            grid = scan.to_ras()
            steps = np.divide(grid.shape, data["image"].shape[1:])
            placed = grid.affine @ np.block([[np.diag(steps), (steps[:, None] - 1) / 2], [np.zeros(3), 1]])
            data["image"], members = MetaTensor(data["image"], affine=placed), torch.cat(list(members[0].blocks), 1)
        data = apply(first.postprocessing, data | {"pred": members, "on_block": observe})
        if "image_meta_dict" not in data or not sums or data["pred"].shape != (1, *scan.shape):
            raise InputError("postprocessing must hold RestoreClassesd, and end with RestoreAxesd. Correct it.")
        classes = np.asarray(data["pred"][0]).astype(np.uint8, copy=False)
        kept = None if kept is None else scan.on_own_axes(kept)
        return Segmentation(classes, scan.affine, self.plan, doubt(np.sum(sums, 0), self.plan), kept)
