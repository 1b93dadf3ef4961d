"""The size, thinness, place and pieces of the labelled structures in one case. Lengths are in millimetres."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

LEAST_PIECE = 0.02  # Of a structure. Smaller pieces are slips of the pen, and are not counted.
MOMENT_SAMPLES = 50_000


@dataclass(frozen=True)
class Structure:
    volume: float
    extent: np.ndarray  # Of its bounding box, along R, A and S.
    chords: np.ndarray  # The mean length of a run of its voxels along each axis.
    offset: np.ndarray  # Of its centroid from the scan's centre.
    tilts: np.ndarray  # [3, 3]: the correlations of its voxels' coordinates.
    pieces: int
    largest_fraction: float  # Of its voxels, those in its largest piece.
    filled_planes: np.ndarray  # Along each axis: the fraction of the planes in its box that hold some of it.


def measure(mask: np.ndarray, box: tuple[slice, ...], shape: tuple[int, ...], spacing: np.ndarray) -> Structure:
    """Measure ``mask``, which is the part ``box`` of a scan of size ``shape``."""
    count = np.count_nonzero(mask)
    runs = [np.count_nonzero(np.diff(mask, axis=axis, prepend=False, append=False)) / 2 for axis in range(3)]
    inside = np.flatnonzero(mask)
    sizes = np.bincount(ndimage.label(mask, np.ones((3, 3, 3)))[0].ravel()[inside])
    points = np.array(np.unravel_index(inside[:: count // MOMENT_SAMPLES + 1], mask.shape), float)
    centroid = points.mean(1)
    covariance = np.cov(points, bias=True) + np.eye(3) / 12  # A voxel's own width keeps the variances above zero.
    deviations = np.sqrt(covariance.diagonal())
    return Structure(
        volume=float(count * spacing.prod()),
        extent=spacing * mask.shape,
        chords=spacing * count / runs,
        offset=spacing * (centroid + [side.start for side in box] - (np.array(shape) - 1) / 2),
        tilts=covariance / np.outer(deviations, deviations),
        pieces=int((sizes >= LEAST_PIECE * count).sum()),
        largest_fraction=float(sizes.max() / count),
        filled_planes=np.array([mask.any(tuple({0, 1, 2} - {axis})).mean() for axis in range(3)]),
    )


def measure_structures(label: np.ndarray, spacing: np.ndarray) -> dict[int, Structure]:
    """Measure each label value that is present. The key 0 stands for all of the foreground together."""
    boxes = {value: box for value, box in enumerate(ndimage.find_objects(label), 1) if box}
    found = {value: measure(label[box] == value, box, label.shape, spacing) for value, box in boxes.items()}
    if len(found) > 1:
        whole = enclosing(list(boxes.values()))
        return found | {0: measure(label[whole] > 0, whole, label.shape, spacing)}
    return found | dict(zip([0], found.values()))


def enclosing(boxes: list[tuple[slice, ...]]) -> tuple[slice, ...]:
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes))
