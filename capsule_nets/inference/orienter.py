"""Segmenting at any orientation: find the anatomy's frame, segment the scan in that frame, and turn the logits back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from capsule_nets.inference.doubt import class_sums, expected_dice
from capsule_nets.inference.locator import CERTAIN
from capsule_nets.runs.stored import FRAME_FILE
from capsule_nets.runs.tensors import load_tensors, load_weights
from capsule_transforms.augmentation.frames import shrunk, view
from capsule_transforms.augmentation.poses import cut_obliquely
from capsule_transforms.preprocessing.resampling import VALUES_AT_ONCE

LOOKS = Rotation.create_group("D2").as_matrix()  # As it is, and half a turn about each axis.
QUARTER_TURNS = Rotation.create_group("O")
SNAP_DEGREES = 22  # Training covers as much, and quarter turns need no interpolation.
LEAST_AGREEMENT = 0.5  # The pose's length along its second axis. Two axes fix the third.
SLIGHT_DEGREES = 45  # An unusual upright scan can seem turned by as much, and no such turn swaps sides.
SURE = 0.95  # An expected Dice that needs no second opinion. A wholly wrong mask can expect 0.9.
OVERRULING_DOUBT = 0.7  # As a share of the turned mask's. Where left is like right, a swapped mask is just as sure.
MOST_POINTS = 2**18


@dataclass
class Turn:
    """From a scan's voxels to an upright box around its content, and back."""

    matrix: np.ndarray  # From steps in the box to steps in the scan.
    centre: np.ndarray  # Of the box, in the scan.
    size: list[int]

    @classmethod
    def of(cls, image: Tensor, frame: np.ndarray, spacing: Sequence[float]) -> Turn:
        matrix = frame * np.array(spacing) / np.array(spacing)[:, None]
        step = int(np.ceil((image[0].numel() / MOST_POINTS) ** (1 / 3)))
        # Normalising leaves zeros where there was padding.
        points = step * image[:, ::step, ::step, ::step].any(0).nonzero().cpu().numpy() @ np.linalg.inv(matrix).T
        low, high = points.min(0).round() - step + 1, points.max(0).round() + step - 1
        return cls(matrix, matrix @ (low + high) / 2, (high - low + 1).astype(int).tolist())

    @property
    def is_slight(self) -> bool:
        """The spacing does not change the trace, which gives a rotation's angle."""
        return bool(np.trace(self.matrix) > 1 + 2 * np.cos(np.radians(SLIGHT_DEGREES)))

    def upright(self, volume: Tensor, mode: str = "bilinear") -> Tensor:
        return cut_obliquely(volume, self.centre, self.size, self.matrix, mode)

    def back(self, logits: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
        """Yield the logits on the scan's grid, which is background outside the box."""
        inverse, at_once = np.linalg.inv(self.matrix), max(VALUES_AT_ONCE // (len(logits) * shape[1] * shape[2]), 1)
        logits[0] -= CERTAIN
        for start in range(0, shape[0], at_once):
            size = [min(at_once, shape[0] - start), *shape[1:]]
            middle = (np.array(size) - 1) / 2 + [start, 0, 0]
            centre = inverse @ (middle - self.centre) + (np.array(self.size) - 1) / 2
            block = cut_obliquely(logits, centre, size, inverse, "bilinear")
            block[0] += CERTAIN
            yield block


def sureness(logits: Tensor) -> float:
    probabilities = logits.softmax(0)
    return expected_dice(class_sums(probabilities.sum((1, 2, 3)), *probabilities.max(0))) or 0.0


@dataclass(kw_only=True)
class Orienter:
    """A scan that lies about as the training scans did, or whose frame is unclear, is segmented as it is.

    Args:
        network: gives a view's frame, with the weights in ``bundle_root``'s models/frame.pt.
        side: of its views, in millimetres.
        spacing: of the pre-processed scan.
    """

    network: nn.Module
    side: float
    spacing: Sequence[float]
    bundle_root: str | None

    @cached_property
    def trained(self) -> nn.Module:
        path = Path(self.bundle_root or ".", FRAME_FILE)
        load_weights(self.network, load_tensors(path), path)
        return self.network.eval()

    @torch.no_grad()
    def frame(self, image: Tensor) -> tuple[np.ndarray, float]:
        """Return the anatomy's R, A and S as the columns of a rotation, and how well the looks agree on it."""
        scan = shrunk(image, self.spacing, self.side).cpu()
        poses = self.trained(torch.stack([view(scan, look) for look in LOOKS])).double().numpy()
        left, lengths, right = np.linalg.svd((LOOKS @ poses).mean(0))
        left[:, 2] *= np.linalg.det(left @ right)  # Never a mirror image.
        return left @ right, min(float(lengths[1]), 1.0)

    def turn(self, image: Tensor) -> Turn | None:
        frame, agreement = self.frame(image)
        distances = np.degrees((QUARTER_TURNS.inv() * Rotation.from_matrix(frame)).magnitude())
        if distances.min() < SNAP_DEGREES:
            frame = QUARTER_TURNS[distances.argmin()].as_matrix().round()
        if agreement < LEAST_AGREEMENT or np.allclose(frame, np.eye(3)) or not image.any():
            return None
        return Turn.of(image, frame, self.spacing)

    def rows(self, image: Tensor, segment: Callable[[Tensor], Iterator[Tensor]]) -> Iterator[Tensor]:
        """Yield the logits of ``[channels, R, A, S]`` in consecutive blocks along R."""
        if (turn := self.turn(image)) is None:
            return segment(image)
        logits = torch.cat(list(segment(turn.upright(image))), 1)
        if (expected := sureness(logits)) < SURE or turn.is_slight:  # The frame may be wrong.
            as_given = torch.cat(list(segment(image)), 1)
            if 1 - sureness(as_given) < (1 if turn.is_slight else OVERRULING_DOUBT) * (1 - expected):
                return iter([as_given])
        return turn.back(logits, image.shape[1:])
