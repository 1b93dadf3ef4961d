"""Dice, precision, recall and HD95, by case and class.

A class absent from both truth and prediction is not scored. Absent from just one, it has Dice 0, and its HD95 is the
scan's diagonal; whichever of precision and recall would be 0 / 0 is left out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

MEASURES = ("dice", "precision", "recall", "hd95")
SAMPLE_STEP = 37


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


def percentile_95(points: np.ndarray, others: np.ndarray) -> float:
    """Of the distances from ``points`` to the nearest of ``others``, exactly.

    Distance maps of a large scan do not fit in memory, and a tree is slow for points far from it. So a sample is
    measured first. It bounds every other point's distance, and only those that could be the percentile are measured.
    """
    tree, sample = KDTree(others, balanced_tree=False, compact_nodes=False), points[::SAMPLE_STEP]
    workers = torch.get_num_threads() if len(points) > 10_000 else 1
    slack, nearest = KDTree(sample).query(points, workers=workers)
    distances = tree.query(sample, workers=workers)[0][nearest]
    low = np.percentile(distances - slack, 95, method="lower")
    high = np.percentile(distances + slack, 95, method="higher")
    undecided = (distances + slack >= low) & (distances - slack <= high)
    distances[undecided] = tree.query(points[undecided], workers=workers)[0]
    return float(np.percentile(distances, 95))


def hd95(truth: np.ndarray, prediction: np.ndarray, axes: np.ndarray) -> float:
    """The larger of the two directed 95th percentiles, as in MONAI."""
    first, second = surface(truth, axes), surface(prediction, axes)
    return max(percentile_95(first, second), percentile_95(second, first))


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
        distance = diagonal if not all(boxes) else hd95(true, predicted, axes) if distances else math.nan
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
