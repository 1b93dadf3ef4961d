"""What the training labels show to be safe: mirroring, and keeping only a class's largest piece."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.datasets.structures import Structure
from capsule_transforms.io.labels import class_indices

FEWEST_CASES = 8  # Fewer cannot show that something never happens.
FEWEST_ORGANS, ORGAN_SIZES = 3, 4  # Cases that suffice for pieces, if their volumes are within this factor.
ONE_SIDED = 0.8  # Of the cases. A feature with one sign in more of them tells the sides apart.
LEAST_OFFSET, LEAST_TILT = 0.1, 0.1  # Of the smaller structure's extent; and a correlation.
LEAST_HANDEDNESS = 0.1  # The mean squared change, in variances, when the usual surroundings are mirrored.
WHOLE_PIECE = 0.9
MOST_SLENDER = 12  # Extent over thickness. A mask of anything more slender breaks up, though its label does not.


@dataclass
class Anatomy:
    """The labelled structures of each case that has any, by label value. The key 0 is all of the foreground."""

    cases: list[dict[int, Structure]]
    surroundings: np.ndarray  # Those of each case's fingerprint.

    @classmethod
    def of(cls, cases: Sequence[Fingerprint], labels: Mapping[int, str], aliases: Mapping[int, int]) -> Anatomy:
        values, found = list(labels), []
        for each in cases:
            if each.case.label and each.structures:
                indices = class_indices(each.case.label, each.counts, labels, aliases)
                found.append({values[indices[stored]]: structure for stored, structure in each.structures.items()})
        return cls(found, np.array([each.surroundings for each in cases if each.surroundings is not None]))

    @property
    def classes(self) -> list[int]:
        return sorted({value for case in self.cases for value in case} - {0})

    def all(self, value: int, measure: str) -> np.ndarray:
        """Stack one measure of a class over the cases that have it."""
        return np.array([getattr(case[value], measure) for case in self.cases if value in case])

    def thickness(self, value: int, axes: Sequence[int] | np.ndarray) -> float:
        """Return the median over cases of a class's mean chord along ``axes``."""
        return float(np.median(1 / (1 / self.all(value, "chords")[:, axes]).mean(1)))


def is_one_sided(values: np.ndarray, least: float | np.ndarray) -> bool:
    return bool(
        max(np.mean(values > least), np.mean(values < -least)) > 0.5 and abs(np.sign(values).mean()) > 2 * ONE_SIDED - 1
    )


def asymmetries(anatomy: Anatomy, axis: int, names: Mapping[int, str]) -> Iterator[str]:
    """Describe each way in which the labels, mirrored along ``axis``, would be unlike nearly all that there are."""
    for first, second in combinations(anatomy.classes, 2):
        if both := [(case[first], case[second]) for case in anatomy.cases if first in case and second in case]:
            offsets = np.array([a.offset[axis] - b.offset[axis] for a, b in both])
            if is_one_sided(offsets, LEAST_OFFSET * np.array([min(a.extent[axis], b.extent[axis]) for a, b in both])):
                yield f"{names[first]} lies to one side of {names[second]}"
    for value in anatomy.classes:
        if is_one_sided(anatomy.all(value, "offset")[:, axis], LEAST_OFFSET * anatomy.all(value, "extent")[:, axis]):
            yield f"{names[value]} lies to one side"
        if any(is_one_sided(anatomy.all(value, "tilts")[:, axis, other], LEAST_TILT) for other in {0, 1, 2} - {axis}):
            yield f"{names[value]} leans to one side"
    # Where the anatomy around the labels has a handedness, a short training needs it to tell what is what.
    usual = anatomy.surroundings.mean(0)
    by_chance = (anatomy.surroundings - np.flip(anatomy.surroundings, 1 + axis)).var(0).mean() / len(anatomy.cases)
    if np.square(usual - np.flip(usual, axis)).mean() > 2 * by_chance + LEAST_HANDEDNESS:
        yield "the surroundings differ between the sides"


def mirror_axes(anatomy: Anatomy, is_flat: np.ndarray, names: Mapping[int, str]) -> tuple[list[int], str]:
    if len(anatomy.cases) < FEWEST_CASES:
        return [], f"it takes {FEWEST_CASES} labelled cases to show that it is safe"
    against = {axis: next(asymmetries(anatomy, axis, names), None) for axis in range(3) if not is_flat[axis]}
    reason = "; ".join(f"{'RAS'[axis]}: {cause}" for axis, cause in against.items() if cause)
    return [axis for axis, cause in against.items() if not cause], reason or "the labels favour no side"


def is_like_an_organ(anatomy: Anatomy) -> bool:
    """Tell whether the foreground has about the same size and place in every case, as lesions have not."""
    volumes, moves = anatomy.all(0, "volume"), np.ptp(anatomy.all(0, "offset"), axis=0)
    return bool(volumes.max() < ORGAN_SIZES * volumes.min() and (moves < anatomy.all(0, "extent").mean(0)).all())


def is_one_piece(anatomy: Anatomy, value: int) -> bool:
    fractions = anatomy.all(value, "largest_fraction")
    is_usual = len(fractions) >= FEWEST_CASES or (len(fractions) == len(anatomy.cases) >= FEWEST_ORGANS)
    return bool(is_usual and fractions.min() >= WHOLE_PIECE)


def single_pieces(anatomy: Anatomy, slice_axis: int | None, names: Mapping[int, str]) -> tuple[list[int], str]:
    """List the classes that are one compact piece in every training case."""
    axes, single, count = [axis for axis in range(3) if axis != slice_axis], [], len(anatomy.cases)
    if count < FEWEST_CASES and not (count >= FEWEST_ORGANS and is_like_an_organ(anatomy)):
        return [], f"it takes {FEWEST_CASES} labelled cases to show that it is safe, or {FEWEST_ORGANS} that are alike"
    for value in anatomy.classes:
        slenderness = np.median(anatomy.all(value, "extent").max(1)) / anatomy.thickness(value, axes)
        if is_one_piece(anatomy, value) and slenderness < MOST_SLENDER:
            single.append(value)
    others = [names[value] for value in anatomy.classes if value not in single]
    return single, f"rare, slender or in several pieces: {', '.join(others)}" if others else "one piece in every case"


def size_spread(anatomy: Anatomy) -> float:
    """Return by how much to zoom patches: a little more than the structures differ in size between cases."""
    spread = np.log(anatomy.all(0, "volume")).std() / 3 if len(anatomy.cases) > 1 else 0.05
    return float(np.clip(0.05 + 2 * spread, 0.1, 0.25))
