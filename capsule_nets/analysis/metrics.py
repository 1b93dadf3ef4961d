"""Overlap, surface distances and volume error, by case and class.

A class absent from both truth and prediction is not scored. Absent from just one, it has a Dice and a surface Dice of
0, and its distances are the scan's diagonal; whichever of precision and recall would be 0 / 0 is left out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from capsule_transforms.datasets.structures import enclosing

MEASURES = ("dice", "precision", "recall", "hd95", "surface_dice", "surface_distance", "volume_error")
SAMPLE_STEP = 37
NEAR_VOXELS, MOST_FAR_POINTS = 8, 5000


class Score(NamedTuple):
    case: str
    label: str
    dice: float
    precision: float
    recall: float
    hd95: float
    surface_dice: float = math.nan
    surface_distance: float = math.nan
    volume_error: float = math.nan  # Predicted minus true, in millilitres; in pixels for a picture.


def surface(mask: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Locate the voxels with a face on the outside, in millimetres."""
    return np.argwhere(mask & ~ndimage.binary_erosion(mask)) @ axes.T


def percentile_95(points: np.ndarray, others: np.ndarray) -> float:
    """Return the 95th percentile of the distances from ``points`` to the nearest of ``others``, exactly.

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


def directed(points: np.ndarray, others: np.ndarray, reach: float, tolerance: float) -> tuple[float, int, float]:
    """Return the 95th percentile of the distances to ``others``, how many are within ``tolerance``, and their sum.

    The sum over the points beyond ``reach`` is estimated from a sample, if they are many. All else is exact.
    """
    tree, workers = KDTree(others, balanced_tree=False), torch.get_num_threads() if len(points) > 10_000 else 1
    distances = tree.query(points, distance_upper_bound=reach + tolerance, workers=workers)[0]
    far = np.flatnonzero(np.isinf(distances))
    within, sample = (
        np.count_nonzero(distances <= tolerance + 1e-6),
        np.random.default_rng(0).permutation(far)[:MOST_FAR_POINTS],
    )
    sampled = tree.query(points[sample], workers=workers)[0]
    if len(sample) == len(far):
        distances[sample] = sampled
        return float(np.percentile(distances, 95)), int(within), float(distances.sum())
    return (
        percentile_95(points, others),
        int(within),
        float(np.delete(distances, far).sum() + sampled.mean() * len(far)),
    )


def surface_measures(truth: np.ndarray, prediction: np.ndarray, axes: np.ndarray, tolerance: float) -> list[float]:
    """Return HD95, the surface Dice and the mean surface distance, as MONAI defines them."""
    first, second = surface(truth, axes), surface(prediction, axes)
    reach, count = NEAR_VOXELS * float(np.linalg.norm(axes, axis=0).min()), len(first) + len(second)
    ours, theirs = directed(first, second, reach, tolerance), directed(second, first, reach, tolerance)
    return [max(ours[0], theirs[0]), (ours[1] + theirs[1]) / count, (ours[2] + theirs[2]) / count]


def score_case(
    case: str,
    truth: np.ndarray,
    prediction: np.ndarray,
    affine: np.ndarray,
    names: Sequence[str],
    tolerance: float | None = 2.0,
    is_picture: bool = False,
) -> list[Score]:
    """Score class indices, whose ``names`` have the background first. With no ``tolerance``, surfaces are left out."""
    voxel = 1.0 if is_picture else abs(float(np.linalg.det(affine[:3, :3]))) / 1000
    axes = affine[:3, :3][:, np.array(truth.shape) > 1]  # A lone slice has an outline, not a surface.
    truth, prediction = truth.squeeze(), prediction.squeeze()
    diagonal = float(np.linalg.norm(axes * truth.shape))
    scores = []
    for index, boxes in enumerate(zip(*(ndimage.find_objects(x, len(names) - 1) for x in (truth, prediction))), 1):
        if not any(boxes):
            scores.append(Score(case, names[index], *[math.nan] * 4))
            continue
        box = enclosing([each for each in boxes if each])
        true, predicted = truth[box] == index, prediction[box] == index
        both, wanted, found = (np.count_nonzero(x) for x in (true & predicted, true, predicted))
        surfaces = [diagonal, 0.0, diagonal]
        if all(boxes):
            surfaces = surface_measures(true, predicted, axes, tolerance) if tolerance else [math.nan] * 3
        overlaps = [both / total if total else math.nan for total in ((wanted + found) / 2, found, wanted)]
        scores.append(Score(case, names[index], *map(float, [*overlaps, *surfaces, (found - wanted) * voxel])))
    return scores


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    known = [value for value in values if not math.isnan(value)]
    return (float(np.mean(known)) if known else None), (float(np.std(known, ddof=1)) if len(known) > 1 else None)


def summarise(scores: Sequence[Score]) -> dict:
    """Average each measure by class, over the cases. ``mean_dice`` is the mean of the classes' means."""
    summary: dict = {"mean_dice": None, "cases": len({score.case for score in scores})}
    for measure in MEASURES:
        by_label: dict[str, list[float]] = {}
        for score in scores:
            by_label.setdefault(score.label, []).append(getattr(score, measure))
        for k, key in enumerate((measure, f"{measure}_std")):
            summary[key] = {label: mean_and_deviation(values)[k] for label, values in by_label.items()}
    summary["mean_dice"] = mean_and_deviation([dice for dice in summary["dice"].values() if dice is not None])[0]
    return summary
