"""Who is who: which cases belong to one person."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from scipy.cluster.hierarchy import DisjointSet

from capsule_transforms.datasets.cases import Case
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.errors import InputError

CONVENTIONS = yaml.safe_load(Path(__file__).with_name("naming.yaml").read_bytes())
PERSON = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(?:subject|subj|sub|patient|pat)[-_ ]?\d+)", re.IGNORECASE)
SERIAL_PART = re.compile(r"(.+?)[-_ /](?:slice|frame|visit|ses|session|run|tp|timepoint)[-_ ]?\d", re.IGNORECASE)
SIDES_AND_TIMES = "left|right|l|r|lh|rh|od|os|ed|es|pre|post|preop|postop|baseline|followup|retest|rescan"
NAMED_PART = re.compile(rf"(?<![a-z])(?:{SIDES_AND_TIMES})(?![a-z])", re.IGNORECASE)
SEPARATORS = "-_ /."
Person = list[Fingerprint]


def named_person(case: Case, pattern: str | None = None) -> str | None:
    """Return the person that dataset.json, ``pattern`` or the case's name states, if any does."""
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
    for convention in CONVENTIONS:
        if match := re.search(convention["pattern"], case.name):
            return f"{convention['person']} {-(-int(match[1]) // convention['cases_a_person'])}"
    if match := PERSON.search(case.name) or SERIAL_PART.match(case.name):
        return match[1].lower()
    if match := NAMED_PART.search(case.name):
        before, after = case.name[: match.start()], case.name[match.end() :]
        is_enough = re.search(r"\d", before) or not re.match(r"\W*_?\d", after)  # In eye_left_07, the number is his.
        return (before if is_enough and before else before + after).strip(SEPARATORS).lower() or None
    return None


def numbered_prefixes(name: str) -> list[str]:
    return [name[: match.end()].lower() for match in re.finditer(r"\d+", name)]


def people_of(cases: Sequence[Case], pattern: str | None) -> dict[str, str | None]:
    """Map each case's name to its person, or to None where nothing says who that is.

    Names that state no person are grouped by their first number that many small groups share, as in ``ID-00012-001``.
    Taking strangers for one person only makes a score more cautious.
    """
    stated = {case.name: named_person(case, pattern) for case in cases}
    prefixes = {name: numbered_prefixes(name) for name, person in stated.items() if person is None}
    for place in range(max(map(len, prefixes.values()), default=0)):
        keys = {name: each[place] for name, each in prefixes.items() if place < len(each)}
        sizes = Counter(keys.values())
        largest = max(sizes.values())
        if 1 < largest <= len(keys) / 2 and len(sizes) >= min(largest, 4):
            return stated | keys
    return stated


def group_people(cases: Sequence[Fingerprint], pattern: str | None, *, by_name: bool = True) -> list[Person]:
    """Group the cases by person. Copies of one image are always one person."""
    names = people_of([each.case for each in cases], pattern) if by_name else {}
    groups = DisjointSet(range(len(cases)))
    first: dict[tuple[str, str], int] = {}
    for index, each in enumerate(cases):
        for key in (("name", names.get(each.case.name) or each.case.name), ("image", each.image_digest)):
            groups.merge(first.setdefault(key, index), index)
    members = [sorted((cases[k] for k in subset), key=lambda each: each.case.name) for subset in groups.subsets()]
    return sorted(members, key=lambda person: person[0].case.name)


def subjects_of(cases: Sequence[Fingerprint], pattern: str | None) -> dict[str, str]:
    """Map each case's name to a name for its person."""
    names = people_of([each.case for each in cases], pattern)
    people = group_people(cases, pattern)
    return {each.case.name: names[person[0].case.name] or person[0].case.name for person in people for each in person}


def person_digests(people: Iterable[str | None]) -> set[str]:
    """Digest the people's names, so that a run can recognise them without listing them."""
    return {hashlib.sha256(ascii(person).encode()).hexdigest()[:16] for person in people if person}


def known_to(cases: Sequence[Fingerprint], pattern: str | None, images: set[str], people: set[str]) -> set[str]:
    """Name the cases whose person has one of the digests in ``images`` or in ``people``."""

    def is_known(each: Fingerprint) -> bool:
        stated = named_person(each.case, pattern)
        names = [stated] if stated else numbered_prefixes(each.case.name)
        return each.image_digest in images or bool(people & person_digests(names))

    return {each.case.name for person in group_people(cases, pattern) if any(map(is_known, person)) for each in person}


def head_count(cases: int, people: int) -> str:
    return f"{cases} case{'s' * (cases != 1)} of {people} {'person' if people == 1 else 'people'}"
