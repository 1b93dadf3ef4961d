"""Reading every case once before training: what is wrong with it, and what the plan needs to know."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel import Nifti1Header
from nibabel.spatialimages import HeaderDataError
from tqdm import tqdm

from capsule_transforms.errors import InputError, Problems
from capsule_transforms.files import is_picture
from capsule_transforms.inputs import Case
from capsule_transforms.labels import class_indices, count_values, discover_labels, read_label
from capsule_transforms.scans import Scan, read_channels

logger = logging.getLogger(__name__)
INTENSITY_SAMPLES = 2000


@dataclass
class Facts:
    """Of one case, on RAS axes."""

    case: Case
    shape: tuple[int, ...]
    spacing: np.ndarray
    image_digest: str
    label_digest: str
    counts: dict[int, int]  # Voxels for each stored label value.
    intensities: np.ndarray  # [channels, samples], from the foreground where there is one.


def read_image(case: Case, channels: int | None = None, *, quiet: bool = False) -> Scan:
    """A case's image, refused if no network could make sense of it."""
    scan = read_channels(case.images)
    path, voxels = scan.path, scan.voxels
    if channels == 3 and len(voxels) == 1 and is_picture(path):
        scan = Scan(path, voxels := voxels.repeat(3, 0), scan.affine)
    if channels is not None:
        check_channels(case, len(voxels), channels)
    missing, constant = 0, []
    for channel in voxels:
        known = channel
        if channel.dtype.kind == "f" and not (finite := np.isfinite(channel)).all():
            known = channel[finite]
        missing += channel.size - known.size
        constant.append(known.size == 0 or known.min() == known.max())
    if all(constant) or (any(constant) and not is_picture(path)):  # One empty colour is usual in microscopy.
        source = case.images[constant.index(True)] if len(case.images) == len(voxels) else path
        raise InputError(f"{source} has a channel that is constant or empty. Export it again, or leave it out.")
    if not quiet:
        if missing:
            logger.warning("%s: %d NaN or infinite voxels are treated as missing.", path, missing)
        warn_of_orientation(scan)
    return scan


def warn_of_orientation(scan: Scan) -> None:
    if not isinstance(scan.header, Nifti1Header):
        return
    try:
        qform, sform = scan.header.get_qform(coded=True)[0], scan.header.get_sform(coded=True)[0]
    except (ValueError, HeaderDataError):  # A broken qform. The scan was read, so the sform is the one in use.
        return
    if qform is None and sform is None:
        logger.warning("%s states no orientation, and is read as LAS. If that is wrong, set its sform.", scan.path)
    elif qform is not None and sform is not None and not np.allclose(qform, sform, atol=0.01):
        logger.warning("%s: qform and sform disagree. The sform is used, and the mask keeps both.", scan.path)


def check_channels(case: Case, found: int, wanted: int) -> None:
    if found != wanted:
        raise InputError(
            f"{case.images[0]} has {found} channel(s), but {wanted} are expected. Give a scan with {wanted}, "
            "on the last axis or in a file each; or correct the channels in dataset.json or the overlay."
        )


def digest(voxels: np.ndarray, dtype: type) -> str:
    """The same for the same values, whatever the file's format or data type."""
    state = hashlib.sha256(str(voxels.shape).encode())
    for plane in voxels.T:
        state.update(np.ascontiguousarray(plane, dtype).data)
    return state.hexdigest()[:24]


def examine(case: Case, channels: int | None) -> Facts:
    image = read_image(case, channels).upright()
    label = read_label(case.label, image) if case.label else np.zeros((1, 1, 1), np.uint8)
    foreground, rng = np.flatnonzero(label), np.random.default_rng(0)
    chosen = rng.choice(foreground if len(foreground) else image.voxels[0].size, INTENSITY_SAMPLES)
    return Facts(
        case,
        image.shape,
        image.spacing,
        digest(image.voxels, np.float32),
        digest(label, np.uint16),
        count_values(label) if case.label else {},
        np.array([channel[np.unravel_index(chosen, image.shape)] for channel in image.voxels], np.float32),
    )


def survey(cases: Sequence[Case], channels: int | None, problems: Problems) -> list[Facts]:
    """The facts of the cases that can be read. With no ``channels`` declared, the usual count is the right one."""
    facts = []
    for case in tqdm(cases, "Checking", unit="case", leave=False, delay=2):
        with problems.collected():
            facts.append(examine(case, channels))
    if channels is None and facts:
        usual = Counter(len(each.intensities) for each in facts).most_common(1)[0][0]
        if any(len(each.intensities) != usual for each in facts):
            return survey(cases, usual, problems)
    return facts


def check_labels(
    facts: Sequence[Facts], labels: dict[int, str] | None, aliases: Mapping[int, int], problems: Problems
) -> dict[int, str]:
    """The declared labels, or else those that the files hold."""
    labelled = [(each.case.label, each.counts) for each in facts if each.case.label]
    if labels is None and labelled:
        with problems.collected():
            labels = discover_labels([counts for _, counts in labelled], labelled[0][0])
    for path, counts in labelled if labels else ():
        with problems.collected():
            class_indices(path, counts, labels or {}, aliases)
    return labels or {0: "background", 1: "foreground"}
