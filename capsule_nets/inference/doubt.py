"""How far a mask can be trusted: by the Dice that its own probabilities expect, and by the sizes of its classes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capsule_nets.runs.plan import Plan

IMPLAUSIBLE = 3  # Times the largest volume of a class in training, or under the smallest.


def class_sums(totals: Tensor, max_probability: Tensor, classes: Tensor) -> np.ndarray:
    """Stack, by foreground class: its total probability, that inside its mask, and its voxels. Blocks add up."""
    is_foreground = classes > 0
    winners, count = classes[is_foreground], len(totals)
    wins = winners.bincount(max_probability[is_foreground], count), winners.bincount(minlength=count)
    return torch.stack([totals, *wins])[:, 1:].cpu().double().numpy()


def expected_dice(sums: np.ndarray, is_usual: Sequence[bool] = ()) -> float | None:
    """Return the mean over the mask's classes and the usual ones, or None if there is none of either."""
    total, agreed, wins = sums
    counts = (wins > 0) | np.array(is_usual or False)
    return float((2 * agreed / np.maximum(total + wins, 1e-9))[counts].mean()) if counts.any() else None


def doubt(sums: np.ndarray, plan: Plan) -> float:
    """Return one minus the expected Dice. A class that the mask lacks counts only if all training cases had it."""
    is_usual = [least > 0 for least, _ in plan.volumes] if plan.volumes else [True]
    dice, total = expected_dice(sums, is_usual), float(sums[0].sum())
    return total / (1 + total) if dice is None else 1 - dice


def odd_sizes(volumes: Sequence[float], plan: Plan) -> list[str]:
    """Describe each foreground class whose volume is far from those of the training cases."""
    return [
        f"{name} is {'missing' if not size else 'far smaller' if size < least else 'far larger'}"
        for name, size, (least, most) in zip(list(plan.labels.values())[1:], volumes, plan.volumes or ())
        if not least / IMPLAUSIBLE <= size <= most * IMPLAUSIBLE
    ]
