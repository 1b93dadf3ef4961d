"""Which cases each fold holds out, and which of the others a training uses."""

import logging
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path, PurePosixPath

import numpy as np

from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.datasets.people import group_people
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import read_json

logger = logging.getLogger(__name__)
VALIDATION_FRACTION = 0.1


def make_folds(
    cases: Sequence[Fingerprint], count: int, split: str, pattern: str | None = None, held_out: Sequence[str] = ()
) -> list[list[str]]:
    """List the names that each fold holds out. They do not depend on the seed, so all models meet the same folds."""
    copies = group_people(cases, None, by_name=False)
    for names in ([each.case.name for each in group] for group in copies if len(group) > 1):
        logger.warning("%s are duplicates of one image, so they stay together.", ", ".join(names))
    if held_out:
        return [named_cases(cases, held_out, "held_out")]
    if split not in ("subject", "paper"):
        if not Path(split).is_file():
            raise InputError(
                f"--split is {split!r}. Set it to subject or paper, or to a folds.json or splits_final.json."
            )
        return stored_folds(cases, Path(split))
    order = {each.case.name: place for place, each in enumerate(cases)}
    units = sorted(copies, key=lambda unit: order[unit[0].case.name])
    if split == "subject":
        units = group_people(cases, pattern)
    if len(units) < count:
        raise InputError(
            f"{count} folds need {count} people, and there are {len(units)}. Set --folds or --fold all; "
            "or, if the names hide more people, --subject_pattern."
        )
    folds: list[list[str]] = [[] for _ in range(count)]
    for index in np.random.RandomState(0).permutation(len(units)):
        min(folds, key=len).extend(each.case.name for each in units[index])
    return folds


def named_cases(cases: Sequence[Fingerprint], wanted: Sequence[str], source: object) -> list[str]:
    """Find cases by their name, with or without its folders."""
    forms = {each.case.name: {each.case.name, PurePosixPath(each.case.name).name} for each in cases}
    if unknown := sorted(set(wanted).difference(*forms.values())):
        raise InputError(f"{source} names {unknown[0]}, which is not among the labelled cases. Correct it.")
    names = [name for name, each in forms.items() if not each.isdisjoint(wanted)]
    if not 0 < len(names) < len(cases):
        raise InputError(f"{source} must hold out some of the labelled cases, but not all. Correct it.")
    places = {name: place for place, name in enumerate(wanted)}
    return sorted(names, key=lambda name: places.get(name, 0))


def stored_folds(cases: Sequence[Fingerprint], path: Path) -> list[list[str]]:
    """Read a run's folds.json, or the ``val`` lists of nnU-Net's splits_final.json."""
    try:
        listed = [fold["val"] if isinstance(fold, dict) else fold for fold in read_json(path)]
        folds = [named_cases(cases, [str(name) for name in fold + []], path) for fold in listed]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is neither a run's folds.json nor nnU-Net's splits_final.json.") from error
    if not folds or len(set().union(*folds)) < sum(map(len, folds)):
        raise InputError(f"{path} must list folds, and hold out no case twice. Correct it.")
    return folds


def set_aside(cases: Sequence[Fingerprint], pattern: str | None) -> tuple[list[Fingerprint], list[Fingerprint]]:
    """Split off validation cases, so that whatever is chosen by Dice is not chosen on the held-out fold."""
    people = group_people(cases, pattern)
    if len(people) < 2:
        raise InputError("Validation needs two people among the training cases. Add cases, or set --val_interval 0.")
    order = np.random.RandomState(0).permutation(len(people))
    count = max(1, round(VALIDATION_FRACTION * len(people)))
    training = [each for k in sorted(order[count:]) for each in people[k]]
    return training, [each for k in order[:count] for each in people[k]]


def few_people(cases: Sequence[Fingerprint], count: int, seed: int, pattern: str | None) -> list[Fingerprint]:
    """Draw ``count`` people with all of their cases, or everyone for 0. A smaller draw is part of a larger one."""
    if not count:
        return list(cases)
    if count > len(people := group_people(cases, pattern)):
        raise InputError(f"--labelled_people is {count}, but there are {len(people)} training people. Lower it.")
    drawn = np.random.default_rng([seed, 3]).permutation(len(people))[:count]
    names = {each.case.name for index in drawn for each in people[index]}
    return [each for each in cases if each.case.name in names]


def few_of(cases: Sequence[Fingerprint], count: int, seed: int, pattern: str | None) -> list[Fingerprint]:
    """Draw ``count`` cases from as many people as can be, or all for 0. A smaller draw is part of a larger one."""
    if not count:
        return list(cases)
    if count > len(cases):
        raise InputError(f"--labelled_cases is {count}, but there are {len(cases)} training cases. Lower it.")
    rng, people = np.random.default_rng([seed, 3]), group_people(cases, pattern)
    shuffled = [[people[k][j] for j in rng.permutation(len(people[k]))] for k in rng.permutation(len(people))]
    names = set([each.case.name for turn in zip_longest(*shuffled) for each in turn if each][:count])
    return [each for each in cases if each.case.name in names]
