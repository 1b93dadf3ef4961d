"""How much a prediction changes when the scan moves or grows by one voxel (section 1.1)."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from capsule_nets.inference.segmenter import Segmenter
from capsule_transforms.augmentation.corruptions import enlarged, shifted
from capsule_transforms.io.scans import Scan

MEASURES = ("labels_changed", "probability_change", "labels_changed_foreground", "probability_change_foreground")


def likeliest(segmenter: Segmenter, scan: Scan, classes: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the likeliest class at each voxel, and the probability of that class or of the given one."""
    winners, probability = np.empty(scan.shape, np.uint8), np.empty(scan.shape, np.float32)

    def keep(rows: slice, block: Tensor, _: Tensor, best: Tensor) -> None:
        winners[rows] = best.cpu()
        index = best if classes is None else torch.from_numpy(classes[rows]).to(best)
        probability[rows] = block.gather(0, index[None])[0].cpu()

    segmenter.segment(scan, on_block=keep)
    return winners, probability


def change(segmenter: Segmenter, scan: Scan, classes: np.ndarray, probability: np.ndarray) -> list[float]:
    """Measure the change from ``classes`` and their ``probability``: over the scan, then where either is foreground."""
    new_classes, new_probability = likeliest(segmenter, scan, classes)
    changes, foreground = (new_classes != classes, np.abs(new_probability - probability)), (classes | new_classes) > 0
    count = max(np.count_nonzero(foreground), 1)
    return [*(each.mean() for each in changes), *(each[foreground].sum() / count for each in changes)]


def sensitivity(segmenter: Segmenter, scan: Scan) -> dict[str, dict[str, float]]:
    """Measure the changes for a scan on RAS axes. ``shift`` is the mean over the axes."""
    before = likeliest(segmenter, scan)
    shifts = [
        change(segmenter, replace(scan, voxels=shifted(scan.voxels, axis)), *(shifted(x, axis) for x in before))
        for axis in range(-3, 0)
        if scan.shape[axis] > 1
    ]
    found = {"shift": np.mean(shifts, 0).tolist(), "rescale": change(segmenter, enlarged(scan), *before)}
    return {kind: dict(zip(MEASURES, map(float, values))) for kind, values in found.items()}
