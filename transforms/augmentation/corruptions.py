"""What the robustness study does to a scan, before any normalising. Scans and labels are on RAS axes."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.transforms import GibbsNoise
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from capsule_transforms.augmentation.poses import cut_obliquely
from capsule_transforms.io.scans import Scan
from capsule_transforms.preprocessing.resampling import resize

ROTATIONS = {"x": (1, 0, 0), "y": (0, 1, 0), "z": (0, 0, 1), "all": (1, 1, 1)}
Random = np.random.Generator


def torchio() -> Any:
    import torchio  # Slow to load, and needed nowhere else.

    return torchio


def through(transform: Callable, scan: Scan) -> np.ndarray:
    return transform(torchio().ScalarImage(tensor=torch.from_numpy(scan.voxels), affine=scan.affine)).numpy()


# At severity 1, each draws from the default ranges of TorchIO's random transform. Severity scales what was drawn.
def gibbs(scan: Scan, severity: float, _: Random) -> np.ndarray:
    return GibbsNoise(severity / 2)(scan.voxels).numpy()  # type: ignore[union-attr]


def motion(scan: Scan, severity: float, rng: Random) -> np.ndarray:
    degrees, millimetres = severity * rng.uniform(-10, 10, (2, 2, 3))
    times = (np.array([1, 2]) + rng.uniform(-0.3, 0.3, 2)) / 3
    if 1 not in scan.shape:
        return through(torchio().Motion(degrees, millimetres, times, "linear"), scan)
    # TorchIO wants a lone slice across the first axis, and the motion within it.
    axis = scan.shape.index(1)
    sagittal = Scan(scan.path, np.moveaxis(scan.voxels, 1 + axis, 1), np.diag([1, *np.delete(scan.spacing, axis), 1]))
    moved = through(torchio().Motion(degrees * [1, 0, 0], millimetres * [0, 1, 1], times, "linear"), sagittal)
    return np.moveaxis(moved, 1, 1 + axis)


def ghosting(scan: Scan, severity: float, rng: Random) -> np.ndarray:
    ghosts, axis = int(rng.integers(4, 11)), int(rng.choice(np.flatnonzero(np.array(scan.shape) > 1)))
    return through(torchio().Ghosting(ghosts, axis, severity * rng.uniform(0.5, 1), None), scan)


def spike(scan: Scan, severity: float, rng: Random) -> np.ndarray:
    return through(torchio().Spike(rng.random((1, 3)), severity * rng.uniform(1, 3)), scan)


def shading(scan: Scan, severity: float, rng: Random) -> np.ndarray:
    return through(torchio().BiasField((severity * rng.uniform(-0.5, 0.5, 20)).tolist(), 3), scan)


# Training has no likeness of the next two.
def anisotropy(scan: Scan, severity: float, rng: Random) -> np.ndarray:
    """Slices that are thicker along one axis, interpolated back to the scan's grid."""
    size, axis = list(scan.shape), rng.choice(np.flatnonzero(np.array(scan.shape) > 1))
    size[axis] = max(round(size[axis] / (1 + severity * rng.uniform(1, 3))), 1)
    return resize(resize(torch.from_numpy(scan.voxels), size), scan.shape).numpy()


def void(scan: Scan, severity: float, rng: Random) -> np.ndarray:
    """The signal is lost around one point, as it is near metal or air."""
    places = np.ix_(*(np.arange(size) - rng.uniform(0.2, 0.8) * (size - 1) for size in scan.shape))
    radius = severity * rng.uniform(0.05, 0.1) * max(scan.spacing * scan.shape)
    squares = sum(np.square(line * step / radius, dtype=np.float32) for line, step in zip(places, scan.spacing))
    return scan.voxels * (1 - np.exp(-squares / 2))


ARTIFACTS = {each.__name__: each for each in (gibbs, motion, ghosting, spike, shading, anisotropy, void)}
RANDOM_ROTATION = "rotation_random"


def as_magnitude(artifact: Callable, scan: Scan, severity: float, rng: Random) -> np.ndarray:
    """Corrupt a scan as a scanner shows it. The libraries return signed values, which a magnitude image cannot have.

    A scan with negative values, such as a z-scored one, is taken to have its darkest voxel at zero.
    """
    black = np.minimum(scan.voxels.min((1, 2, 3), keepdims=True), 0)
    return np.abs(artifact(replace(scan, voxels=scan.voxels - black), severity, rng)) + black


def filled(scan: Scan) -> Scan:
    """A copy in float32, with each channel's mean in place of its missing voxels."""
    voxels = np.array(scan.voxels, np.float32, order="C")
    for channel in voxels:
        if (missing := ~np.isfinite(channel)).any():
            channel[missing] = channel[~missing].mean()
    return replace(scan, voxels=voxels)


def rotate(scan: Scan, classes: np.ndarray, degrees: np.ndarray) -> tuple[Scan, np.ndarray]:
    """Turn the anatomy about its centre, in millimetres. The canvas grows to hold it.

    Its corners are missing (NaN), so normalising leaves them out. Black corners would shift a crop's z-scores so far
    that the study would measure that, and not the rotation.
    """
    shape, spacing = np.array(scan.shape), scan.spacing
    turn = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing / spacing[:, None]
    size = np.maximum(np.round(np.abs(turn) @ shape), 1).astype(int)
    # The edge is repeated, so that the outermost voxels are not darkened.
    padded = np.pad(scan.voxels, [(0, 0), (1, 1), (1, 1), (1, 1)], "edge")

    def sample(volume: np.ndarray, mode: str) -> np.ndarray:
        centre = (np.array(volume.shape[1:]) - 1) / 2
        return cut_obliquely(torch.from_numpy(volume), centre, size.tolist(), np.linalg.inv(turn), mode).numpy()

    marks = sample(classes[None] + np.int16(1), "nearest")  # 0 is outside the scan.
    voxels = np.where(marks > 0, sample(padded, "bilinear"), np.nan)
    affine = scan.affine @ from_matvec(np.eye(3), (shape - size) / 2)
    return Scan(scan.path, voxels, affine), np.maximum(marks[0] - 1, 0).astype(np.uint8)


@dataclass(frozen=True)
class Condition:
    """``clean``; ``rotation_x`` and its kin, by degrees; ``rotation_random``, by draw; or an artifact, by severity."""

    kind: str = "clean"
    level: float = 0

    @property
    def name(self) -> str:
        return self.kind if self.kind == "clean" else f"{self.kind}_{self.level:g}"

    def apply(self, scan: Scan, classes: np.ndarray, seed: int, case: str) -> tuple[Scan, np.ndarray]:
        """What is drawn depends on the seed, the case's name and the kind, but not on the level."""
        if self.kind == "clean":
            return scan, classes
        scan = filled(scan)  # One missing voxel would spread over all of k-space.
        rng = np.random.default_rng([seed, *(zlib.crc32(ascii(text).encode()) for text in (case, self.kind))])
        if self.kind == RANDOM_ROTATION:
            return rotate(scan, classes, Rotation.random(int(self.level), rng)[-1].as_euler("xyz", degrees=True))
        if self.kind not in ARTIFACTS:
            return rotate(scan, classes, self.level * np.array(ROTATIONS[self.kind.removeprefix("rotation_")]))
        return replace(scan, voxels=as_magnitude(ARTIFACTS[self.kind], scan, self.level, rng)), classes

    def suits(self, shape: Sequence[int]) -> bool:
        """A lone slice turns only in its own plane."""
        if 1 not in shape or not self.kind.startswith("rotation_"):
            return True
        return self.kind == "rotation_" + "xyz"[list(shape).index(1)]


def shifted(voxels: np.ndarray, axis: int) -> np.ndarray:
    """By one voxel. The first plane is repeated."""
    return voxels.take(np.maximum(np.arange(voxels.shape[axis]) - 1, 0), axis)


def enlarged(scan: Scan) -> Scan:
    """One voxel larger along each axis. Only the spacing changes: the model's own resampling does the rest."""
    return replace(scan, affine=scan.affine @ np.diag([*(1 + (n > 1) / n for n in scan.shape), 1]))
