"""A data set as the settings describe it, checked in full."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from capsule_nets.runs.components import build
from capsule_nets.runs.plan import Plan
from capsule_nets.settings import Settings, TrainSettings
from capsule_transforms.datasets.cases import Layout
from capsule_transforms.datasets.description import DataSet, listed_cases, parse_labels
from capsule_transforms.datasets.fingerprint import Fingerprint, check_labels, fingerprint_all
from capsule_transforms.datasets.folds import few_of, few_people, make_folds, set_aside
from capsule_transforms.datasets.layouts import WithoutLabel, find_data_set
from capsule_transforms.datasets.people import head_count, subjects_of
from capsule_transforms.errors import InputError
from capsule_transforms.io.labels import class_indices
from capsule_transforms.io.segments import named_labels

logger = logging.getLogger(__name__)


def layout_of(settings: Settings, plan: Plan | None = None) -> Layout:
    """Return the layout of the settings, else that of a model's training. Several channels may always be numbered."""
    stored = plan.layout if plan else Layout()
    return Layout(
        settings.channel_suffixes or stored.channel_suffixes,
        settings.label_suffix or stored.label_suffix,
        stored.numbered_channels or bool(plan and len(plan.channels) > 1),
    )


def create_if_missing(settings: Settings) -> None:
    if settings.create_dataset and settings.dataset_dir and not settings.dataset_dir.exists():
        logger.info("%s is missing, so it is created.", settings.dataset_dir)
        build(settings.parser(), "create_dataset")(settings.dataset_dir)


def open_data_set(settings: Settings, plan: Plan | None = None, *, needs_labels: bool = True) -> DataSet:
    layout = layout_of(settings, plan)
    if isinstance(settings, TrainSettings) and (entries := build(settings.parser(), "train::dataset").data):
        data = DataSet(layout)
        data.labelled = listed_cases(data, settings.dataset_dir or Path(), entries, labelled=True)
    elif settings.dataset_dir:
        rule: WithoutLabel = "skip"  # A model that learned from a partly labelled data set can be scored on it.
        if isinstance(settings, TrainSettings):
            rule = "keep" if settings.unlabelled_share else "refuse"
        data = find_data_set(settings.dataset_dir, layout, needs_labels=needs_labels, without_label=rule)
    else:
        raise InputError("No data was given. Set --dataset_dir.")
    data.channels = settings.channels or data.channels
    if settings.labels:
        data.labels = parse_labels(settings.labels, "--labels")
    return data


def check_same_meaning(data: DataSet, plan: Plan, source: object) -> None:
    """Names need not match the model's, but a name that does must stand in the same place."""
    pairs = (data.labels or {}, plan.labels), (dict(enumerate(data.channels or ())), dict(enumerate(plan.channels)))
    for theirs, ours in pairs:
        names = {name.casefold() for name in ours.values()}
        if any(
            name.casefold() in names and ours.get(k, "").casefold() != name.casefold() for k, name in theirs.items()
        ):
            raise InputError(f"{source} has {theirs}, but the model has {ours}. Renumber the data to match.")


def digest_of(cases: Iterable[Fingerprint], *more: object) -> str:
    parts = [(each.case.name, each.case.subject, each.image_digest, each.label_digest) for each in cases]
    return hashlib.sha256(repr([parts, more]).encode()).hexdigest()


def fits_labels(cases: Sequence[Fingerprint], plan: Plan) -> bool:
    try:
        return all(class_indices(Path(), each.counts, plan.labels, plan.label_aliases) for each in cases)
    except InputError:
        return False


@dataclass
class Split:
    training: list[Fingerprint]
    validation: list[Fingerprint]
    held_out: list[Fingerprint]
    available: list[Fingerprint]  # The training and validation cases, in the data set's order.
    images: list[Fingerprint]  # Every scan, labelled or not, of people who are not held out.

    @property
    def unlabelled(self) -> list[Fingerprint]:
        """The scans that can be learned from, though not from their labels."""
        labelled = {each.image_digest for each in self.available}
        return [each for each in self.images if each.image_digest not in labelled]


@dataclass
class TrainingData:
    settings: TrainSettings
    labelled: list[Fingerprint]
    unlabelled: list[Fingerprint]
    meaning: dict[str, Any]  # The plan's fields that say what the channels and labels are.

    @classmethod
    def check(cls, settings: TrainSettings, start: Plan | None = None, *, needs_labels: bool = True) -> TrainingData:
        """Read every case. A fine-tuning keeps the names of the ``start`` only where the data has none."""
        data = open_data_set(settings, start, needs_labels=needs_labels)
        declared = named_labels([case.label for case in data.labelled if case.label], data.labels)
        aliases = settings.label_aliases
        if start:
            check_same_meaning(data, start, settings.dataset_dir)
            data.channels = data.channels or start.channels
            if len(data.channels) != len(start.channels):
                raise InputError(f"{settings.start_from} takes {start.channels}, but the data has {data.channels}.")
        takes_unlabelled = settings.pretrain_steps or settings.unlabelled_share or not needs_labels
        cases = data.labelled + (data.unlabelled if takes_unlabelled else [])
        found = fingerprint_all(cases, len(data.channels) if data.channels else None, declared, data.problems)
        if start and (declared == start.labels or (not declared and fits_labels(found, start))):
            declared, aliases = start.labels, aliases or start.label_aliases
        labels = check_labels(found, declared, aliases, data.problems)
        data.problems.raise_if_any("Nothing was trained.")
        analyze_suffix = (settings.label_suffix or "_seg") if settings.analyze_masks else start and start.analyze_suffix
        meaning = {
            "channels": data.channels or [f"channel {k}" for k in range(len(found[0].intensities))],
            "labels": labels,
            "label_aliases": aliases,
            "layout": data.layout,
            "analyze_suffix": analyze_suffix,
        }
        return cls(settings, found[: len(data.labelled)], found[len(data.labelled) :], meaning)

    @cached_property
    def subjects(self) -> dict[str, str]:
        """The person of each labelled case, by its name."""
        return subjects_of(self.labelled, self.settings.subject_pattern)

    @cached_property
    def folds(self) -> list[list[str]]:
        settings = self.settings
        return make_folds(self.labelled, settings.folds, settings.split, settings.subject_pattern, settings.held_out)

    def head_count(self, cases: Sequence[Fingerprint]) -> str:
        return head_count(len(cases), len({self.subjects[each.case.name] for each in cases}))

    def split(self, fold: int | str) -> Split:
        """Hold out a fold. Except under the chapter's protocol, no scan of a held-out person is learned from."""
        settings, names = self.settings, set()
        if isinstance(fold, int) and self.labelled:
            if fold >= len(self.folds):
                choices = ", ".join(map(str, range(len(self.folds))))
                raise InputError(f"There is no fold {fold}. Set --fold to {choices} or all.")
            names = set(self.folds[fold])
        held_out = [each for each in self.labelled if each.case.name in names]
        others = [each for each in self.labelled if each.case.name not in names]
        scored, copies = {self.subjects[name] for name in names}, {each.image_digest for each in held_out}
        is_by_case = settings.split == "paper" and not settings.held_out
        pool = [
            e
            for e in others
            if e.image_digest not in copies and (is_by_case or self.subjects[e.case.name] not in scored)
        ]
        if len(pool) < len(others):
            logger.info("Leaving %d scan(s) of the held-out people out of training.", len(others) - len(pool))
        if self.labelled and not pool:
            raise InputError("Every other case is of a held-out person. Hold out fewer, or set --subject_pattern.")
        available = few_people(pool, settings.labelled_people, settings.seed, settings.subject_pattern)
        available = few_of(available, settings.labelled_cases, settings.seed, settings.subject_pattern)
        training, validation = (
            set_aside(available, settings.subject_pattern) if settings.val_interval else (available, [])
        )
        everyone = subjects_of(self.labelled + self.unlabelled, settings.subject_pattern) if self.unlabelled else {}
        scored = {everyone[name] for name in names & everyone.keys()}
        strangers = [e for e in self.unlabelled if everyone[e.case.name] not in scored and e.image_digest not in copies]
        return Split(training, validation, held_out, available, pool + strangers)

    def digest(self, *more: object) -> str:
        return digest_of(self.labelled + self.unlabelled, self.meaning["channels"], self.meaning["labels"], *more)
