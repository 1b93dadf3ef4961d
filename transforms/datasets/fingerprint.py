"""Reading every case once before training: what is wrong with it, and what the planner needs to know."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from capsule_transforms.datasets.cases import Case
from capsule_transforms.datasets.structures import Structure, measure_structures
from capsule_transforms.errors import Problems
from capsule_transforms.io.images import digest, read_image
from capsule_transforms.io.labels import Labels, class_indices, count_values, discover_labels, read_label
from capsule_transforms.io.scans import Scan
from capsule_transforms.preprocessing.intensity import sample_of

logger = logging.getLogger(__name__)
INTENSITY_SAMPLES = 2000


@dataclass
class Fingerprint:
    """What one case is like, on RAS axes."""

    case: Case
    shape: tuple[int, ...]
    spacing: np.ndarray
    image_digest: str
    label_digest: str
    counts: dict[int, int]  # Voxels for each stored label value.
    intensities: np.ndarray  # [channels, samples], from the foreground where there is one.
    percentiles: np.ndarray = field(default_factory=lambda: np.zeros((1, 2)))  # The 1st and 95th of each channel.
    zero_fraction: float = 0.0
    structures: dict[int, Structure] = field(default_factory=dict)  # By stored label value; 0 is all foreground.
    surroundings: np.ndarray | None = None  # The first channel around the foreground, in a few standardised cells.

    @property
    def extent(self) -> np.ndarray:
        return self.spacing * self.shape


def surroundings(image: Scan, foreground: Structure) -> np.ndarray:
    """Average the image over 4 × 4 × 4 cells, which span one and a half times the foreground."""
    centre = foreground.offset / image.spacing + (np.array(image.shape) - 1) / 2
    lines = centre[:, None] + np.linspace(-0.75, 0.75, 32) * (foreground.extent / image.spacing)[:, None]
    indices = lines.round().astype(int).clip(0, np.array(image.shape)[:, None] - 1)
    samples = np.nan_to_num(image.voxels[0][np.ix_(*indices)].astype(float), posinf=0, neginf=0)
    return ((samples - samples.mean()) / (samples.std() or 1)).reshape(4, 8, 4, 8, 4, 8).mean((1, 3, 5))


def fingerprint(case: Case, channels: int | None, labels: Labels | None, measures: bool) -> Fingerprint:
    scan = read_image(case.images, channels)
    image = scan.to_ras()
    label = scan.on_ras_axes(read_label(case.label, scan, labels)) if case.label else np.zeros((1, 1, 1), np.uint8)
    label = np.ascontiguousarray(label)
    foreground, rng = np.flatnonzero(label), np.random.default_rng(0)
    chosen = rng.choice(foreground if len(foreground) else image.voxels[0].size, INTENSITY_SAMPLES)
    samples = [sample_of(channel) for channel in image.voxels]
    structures = measure_structures(label, image.spacing) if measures else {}
    return Fingerprint(
        case,
        image.shape,
        image.spacing,
        digest(image.voxels),
        digest(label, np.uint16),
        count_values(label) if case.label else {},
        np.array([channel[np.unravel_index(chosen, image.shape)] for channel in image.voxels], np.float32),
        np.array([np.percentile(each, [1, 95]) for each in samples]),
        max(float((each == 0).mean()) for each in samples),
        structures,
        surroundings(image, structures[0]) if structures else None,
    )


def fingerprint_all(
    cases: Sequence[Case], channels: int | None, labels: Labels | None, problems: Problems, *, measures: bool = True
) -> list[Fingerprint]:
    """Fingerprint the cases that can be read. With no ``channels`` declared, the usual count is the right one."""
    found = []
    for case in tqdm(cases, "Checking", unit="case", leave=False, delay=2):
        with problems.collected(case.images[0]):
            found.append(fingerprint(case, channels, labels, measures))
    if channels is None and found:
        usual = Counter(len(each.intensities) for each in found).most_common(1)[0][0]
        if any(len(each.intensities) != usual for each in found):
            return fingerprint_all(cases, usual, labels, problems, measures=measures)
    return found


def check_labels(
    cases: Sequence[Fingerprint], labels: Labels | None, aliases: Mapping[int, int], problems: Problems
) -> Labels:
    """Return the declared labels, or else those that the files hold."""
    labelled = [(each.case.label, each.counts) for each in cases if each.case.label]
    if labels is None and labelled:
        with problems.collected():
            labels = discover_labels([counts for _, counts in labelled], labelled[0][0])
    for path, counts in labelled if labels else ():
        with problems.collected():
            class_indices(path, counts, labels or {}, aliases)
    for each in cases:
        if (axis := skipping_axis(each)) is not None:
            problems.add(
                f"{each.case.label} is drawn on only some of its slices along {'RAS'[axis]}, and the others would "
                "count as background. Fill them in, such as with 3D Slicer's Fill between slices."
            )
    return labels or {0: "background", 1: "foreground"}


def skipping_axis(case: Fingerprint) -> int | None:
    """Find the axis along which a label is a stack of lone slices, each much wider than it is thick."""
    if not (whole := case.structures.get(0)):
        return None
    runs = whole.chords / case.spacing
    for axis, planes in enumerate(whole.filled_planes * whole.extent / case.spacing):
        if runs[axis] == 1 and planes > 2.5 and np.delete(runs, axis).min() > 3 and whole.filled_planes[axis] < 0.7:
            return axis
    return None
