"""Who is who, and which cases each fold holds out."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import PurePosixPath

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from capsule_transforms.errors import InputError
from capsule_transforms.inputs import Case
from capsule_transforms.survey import Facts

logger = logging.getLogger(__name__)
PERSON = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(?:subject|subj|sub|patient|pat)[-_ ]?\d+)", re.IGNORECASE)
PART_OF_A_PERSON = re.compile(r"(.+?)[-_ /](?:(?:slice|frame|visit|ses|session)[-_ ]?\d|(?:left|right)(?![a-z]))", re.I)


def subject_of(case: Case, pattern: str | None = None) -> str:
    """dataset.json's ``subject``; else the first group of ``pattern``; else what the name says of the person."""
    if case.subject is not None:
        return case.subject
    if pattern:
        try:
            match = re.search(pattern, case.name)
        except re.error as error:
            raise InputError(f"--subject_pattern {pattern} is no regular expression: {error}.") from error
        if not match:
            raise InputError(f"--subject_pattern {pattern} does not match the case {case.name}. Correct it.")
        return match[min(1, match.re.groups)]
    if match := re.search(r"(?:^|/)hippocampus_(\d+)$", case.name):  # 2k - 1 and 2k are one person's two sides.
        return f"hippocampus pair {(int(match[1]) + 1) // 2}"
    match = PERSON.search(case.name) or PART_OF_A_PERSON.match(case.name)
    return match[1].lower() if match else case.name


def people(facts: Sequence[Facts], pattern: str | None, at_least: int = 1) -> list[list[Facts]]:
    """The cases of each person. Copies of one image are one person, unless that leaves too few for the split."""
    groups = DisjointSet(range(len(facts)))
    for keys in ([subject_of(f.case, pattern) for f in facts], [f.image_digest for f in facts]):
        before = groups.subsets()
        first: dict[str, int] = {}
        for index, key in enumerate(keys):
            groups.merge(first.setdefault(key, index), index)
    subsets = groups.subsets() if groups.n_subsets >= at_least else before
    members = [sorted((facts[k] for k in subset), key=lambda f: f.case.name) for subset in subsets]
    return sorted(members, key=lambda person: person[0].case.name)


def make_folds(
    facts: Sequence[Facts], count: int, split: str, pattern: str | None = None, held_out: Sequence[str] = ()
) -> list[list[str]]:
    """The names that each fold holds out. They do not depend on the seed, so all models meet the same folds."""
    copies = defaultdict(list)
    for each in facts:
        copies[each.image_digest].append(each.case.name)
    for names in (names for names in copies.values() if len(names) > 1):
        logger.warning("%s are duplicates of one image. Remove all but one.", ", ".join(names))
    if held_out:
        names = [f.case.name for f in facts if {f.case.name, PurePosixPath(f.case.name).name} & set(held_out)]
        if len(names) < len(held_out) or len(names) == len(facts):
            raise InputError(f"held_out must name some, not all, labelled cases: {held_out} does not. Correct it.")
        return [names]
    units = [[each] for each in facts] if split == "paper" else people(facts, pattern, count)
    if len(units) < count:
        raise InputError(
            f"{count} folds need {count} people, and there are {len(units)}. Set --folds or --fold all; "
            "or, if the names hide more people, --subject_pattern."
        )
    folds: list[list[str]] = [[] for _ in range(count)]
    for index in np.random.RandomState(0).permutation(len(units)):
        min(folds, key=len).extend(each.case.name for each in units[index])
    return folds


def set_aside(facts: Sequence[Facts], pattern: str | None, share: float = 0.1) -> tuple[list[Facts], list[Facts]]:
    """Training and validation cases, so that whatever is chosen by Dice is not chosen on the held-out fold."""
    persons = people(facts, pattern, 2)
    if len(persons) < 2:
        raise InputError("Validation needs two people among the training cases. Add cases, or set --val_interval 0.")
    order = np.random.RandomState(0).permutation(len(persons))
    count = max(1, round(share * len(persons)))
    return [f for k in sorted(order[count:]) for f in persons[k]], [f for k in order[:count] for f in persons[k]]


def few_of(facts: Sequence[Facts], count: int, seed: int, pattern: str | None) -> list[Facts]:
    """``count`` cases, of as many people as can be; or all for 0. A smaller draw is part of a larger one."""
    if not count:
        return list(facts)
    if count > len(facts):
        raise InputError(f"--labelled_cases is {count}, but there are {len(facts)} training cases. Lower it.")
    rng, persons = np.random.default_rng([seed, 3]), people(facts, pattern)
    shuffled = [[persons[k][j] for j in rng.permutation(len(persons[k]))] for k in rng.permutation(len(persons))]
    names = set([each.case.name for turn in zip_longest(*shuffled) for each in turn if each][:count])
    return [each for each in facts if each.case.name in names]
