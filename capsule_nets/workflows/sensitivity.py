"""How much a prediction changes when the scan moves or grows by one voxel (section 1.1)."""

from dataclasses import replace

import numpy as np
import torch

from capsule_nets.workflows.segmenter import Segmenter
from capsule_transforms.corruptions import enlarged, shifted
from capsule_transforms.scans import Scan

MEASURES = ("labels_changed", "probability_change", "labels_changed_foreground", "probability_change_foreground")


def belief(segmenter: Segmenter, scan: Scan, classes: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest class at each voxel, and the probability of that class or of the given one."""
    likeliest, probability = np.empty(scan.shape, np.uint8), np.empty(scan.shape, np.float32)
    for rows, block, best in segmenter.blocks(scan):
        likeliest[rows] = best
        index = torch.from_numpy((likeliest if classes is None else classes)[rows]).to(block.device, torch.long)
        probability[rows] = block.gather(0, index[None])[0].cpu().numpy()
    return likeliest, probability


def change(segmenter: Segmenter, scan: Scan, classes: np.ndarray, probability: np.ndarray) -> list[float]:
    """From the expected ``classes`` and their ``probability``; over the scan, then where either is foreground."""
    new_classes, new_probability = belief(segmenter, scan, classes)
    changes, foreground = (new_classes != classes, np.abs(new_probability - probability)), (classes | new_classes) > 0
    count = max(np.count_nonzero(foreground), 1)
    return [*(each.mean() for each in changes), *(each[foreground].sum() / count for each in changes)]


def sensitivity(segmenter: Segmenter, scan: Scan) -> dict[str, dict[str, float]]:
    """Of a scan on RAS axes. ``shift`` is the mean over the axes."""
    before = belief(segmenter, scan)
    shifts = [
        change(segmenter, replace(scan, voxels=shifted(scan.voxels, axis)), *(shifted(x, axis) for x in before))
        for axis in range(-3, 0)
        if scan.shape[axis] > 1
    ]
    found = {"shift": np.mean(shifts, 0), "rescale": change(segmenter, enlarged(scan), *before)}
    return {kind: dict(zip(MEASURES, map(float, values))) for kind, values in found.items()}
