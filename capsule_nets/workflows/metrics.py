"""Dice, precision, recall and HD95, by case and class.

A class absent from both truth and prediction is not scored. Absent from just one, it has Dice 0, and its HD95 is the
scan's diagonal; whichever of precision and recall would be 0 / 0 is left out.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

MEASURES = ("dice", "precision", "recall", "hd95")


class Score(NamedTuple):
    case: str
    label: str
    dice: float
    precision: float
    recall: float
    hd95: float


def surface(mask: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The voxels with a face on the outside, in millimetres."""
    return np.argwhere(mask & ~ndimage.binary_erosion(mask)) @ axes.T


def hd95(truth: np.ndarray, prediction: np.ndarray, axes: np.ndarray) -> float:
    """The larger of the two directed 95th percentiles, as in MONAI. Trees need far less memory than distance maps."""
    first, second = surface(truth, axes), surface(prediction, axes)
    tree = partial(KDTree, balanced_tree=False, compact_nodes=False)  # Far quicker to build on a grid.
    return max(np.percentile(tree(a).query(b)[0], 95) for a, b in ((first, second), (second, first)))


def score_case(
    case: str,
    truth: np.ndarray,
    prediction: np.ndarray,
    affine: np.ndarray,
    names: Sequence[str],
    distances: bool = True,
) -> list[Score]:
    """``truth`` and ``prediction`` are class indices; ``names`` has the background first."""
    axes = affine[:3, :3][:, np.array(truth.shape) > 1]  # A lone slice has an outline, not a surface.
    truth, prediction = truth.squeeze(), prediction.squeeze()
    diagonal = float(np.linalg.norm(axes * truth.shape))
    scores = []
    for index, boxes in enumerate(zip(*(ndimage.find_objects(x, len(names) - 1) for x in (truth, prediction))), 1):
        if not any(boxes):
            scores.append(Score(case, names[index], *[math.nan] * 4))
            continue
        box = tuple(
            slice(min(s.start for s in spans), max(s.stop for s in spans)) for spans in zip(*filter(None, boxes))
        )
        true, predicted = truth[box] == index, prediction[box] == index
        both, wanted, found = (np.count_nonzero(x) for x in (true & predicted, true, predicted))
        distance = diagonal if not all(boxes) else float(hd95(true, predicted, axes)) if distances else math.nan
        shares = (both / total if total else math.nan for total in ((wanted + found) / 2, found, wanted))
        scores.append(Score(case, names[index], *map(float, shares), distance))  # type: ignore[call-arg,arg-type]
    return scores


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    known = [value for value in values if not math.isnan(value)]
    return (float(np.mean(known)) if known else None), (float(np.std(known, ddof=1)) if len(known) > 1 else None)


def summarise(scores: Sequence[Score]) -> dict:
    """Each measure by class, over the cases. ``mean_dice`` is the mean of the classes' means."""
    summary: dict = {"mean_dice": None, "cases": len({score.case for score in scores})}
    for measure in MEASURES:
        by_label: dict[str, list[float]] = {}
        for score in scores:
            by_label.setdefault(score.label, []).append(getattr(score, measure))
        for k, key in enumerate((measure, f"{measure}_std")):
            summary[key] = {label: mean_and_deviation(values)[k] for label, values in by_label.items()}
    summary["mean_dice"] = mean_and_deviation([dice for dice in summary["dice"].values() if dice is not None])[0]
    return summary
