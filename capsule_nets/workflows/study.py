"""A data set, checked in full, as the settings describe it."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from capsule_nets.workflows import team
from capsule_nets.workflows.config import Settings, build, listed_data, parser_for
from capsule_transforms.datasets import DataSet, find_data_set, listed_cases, parse_labels
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.folds import make_folds, subject_of
from capsule_transforms.inputs import Layout
from capsule_transforms.plan import Plan, make_plan
from capsule_transforms.preprocess import model_shape
from capsule_transforms.survey import Facts, check_labels, survey

logger = logging.getLogger(__name__)


def layout_of(settings: Settings) -> Layout:
    return Layout(list(map(str, settings["channel_suffixes"])), settings["label_suffix"])


def input_layout(settings: Settings, plan: Plan) -> Layout:
    """As in training, unless the settings say otherwise. Any model of several channels takes nnU-Net's numbering."""
    given, stored = layout_of(settings), plan.layout
    return Layout(
        given.channel_suffixes or stored.channel_suffixes,
        given.label_suffix or stored.label_suffix,
        stored.numbered_channels or len(plan.channels) > 1,
    )


def check_same_meaning(data: DataSet, plan: Plan, source: str) -> None:
    """Names need not match the model's, but a name that does must stand in the same place."""
    pairs = (data.labels or {}, plan.labels), (dict(enumerate(data.channels or ())), dict(enumerate(plan.channels)))
    for theirs, ours in pairs:
        names = {name.casefold() for name in ours.values()}
        if any(
            name.casefold() in names and ours.get(k, "").casefold() != name.casefold() for k, name in theirs.items()
        ):
            raise InputError(f"{source} has {theirs}, but the model has {ours}. Renumber the data to match.")


@team.once
def create_if_missing(settings: Settings, root: Path) -> None:
    if not root.exists() and settings["create_dataset"]:
        logger.info("%s is missing, so it is created.", root)
        build(parser_for(settings), "create_dataset")(root)


def open_data_set(settings: Settings, layout: Layout, *, needs_labels: bool = True) -> DataSet:
    root = Path(settings["dataset_dir"] or ".")
    if entries := listed_data(settings):
        data = DataSet(layout)
        data.labelled = listed_cases(data, root, entries, labelled=True)
    else:
        create_if_missing(settings, root)
        data = find_data_set(root, layout, needs_labels=needs_labels)
    if settings["channels"]:
        data.channels = list(map(str, settings["channels"]))
    if settings["labels"]:
        data.labels = parse_labels(settings["labels"], "--labels")
    return data


def check_grids(facts: Iterable[Facts], plan: Plan, problems: Problems) -> None:
    """Every case must be able to reach the model's grid."""
    for each in facts:
        with problems.collected():
            model_shape(each.case.images[0], each.shape, each.spacing, plan)


def digest_of(facts: Iterable[Facts], *more: object) -> str:
    parts = [(each.case.name, each.case.subject, each.image_digest, each.label_digest) for each in facts]
    return hashlib.sha256(repr([parts, more]).encode()).hexdigest()


@team.once
def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def starting_plan(settings: Settings) -> Plan | None:
    return Plan.load(Path(settings["start_from"], "configs/plan.json")) if settings["start_from"] else None


@dataclass
class Study:
    settings: Settings
    data: DataSet
    labelled: list[Facts]
    unlabelled: list[Facts]
    channels: list[str]
    labels: dict[int, str]
    aliases: dict[int, int]

    @classmethod
    def check(cls, settings: Settings, data: DataSet, *, with_unlabelled: bool = False) -> "Study":
        aliases = {int(alias): int(value) for alias, value in settings["label_aliases"].items()}
        if start := starting_plan(settings):
            check_same_meaning(data, start, settings["dataset_dir"])
            data.channels, data.labels, aliases = start.channels, start.labels, start.label_aliases
        cases = data.labelled + (data.unlabelled if with_unlabelled else [])
        facts = survey(cases, len(data.channels) if data.channels else None, data.problems)
        labels = check_labels(facts, data.labels, aliases, data.problems)
        data.problems.raise_if_any("Nothing was trained.")
        channels = data.channels or [f"channel {k}" for k in range(len(facts[0].intensities))]
        labelled = len(data.labelled)
        study = cls(settings, data, facts[:labelled], facts[labelled:], channels, labels, aliases)
        if len(set(team.from_each(study.digest))) > 1:
            raise InputError(f"{settings['dataset_dir']} differs between the machines. Give each the same data.")
        return study

    @cached_property
    def folds(self) -> list[list[str]]:
        count, split, pattern, held_out = (
            self.settings[key] for key in ("folds", "split", "subject_pattern", "held_out")
        )
        return make_folds(self.labelled, count, split, pattern, list(map(str, held_out)))

    def split(self, fold: int | str) -> tuple[list[Facts], list[Facts]]:
        """The cases to learn from, and those held out."""
        if fold == "all" or not self.labelled:
            return self.labelled, []
        if int(fold) >= len(self.folds):
            raise InputError(
                f"There is no fold {fold}. Set --fold to {', '.join(map(str, range(len(self.folds))))} or all."
            )
        names = set(self.folds[int(fold)])
        return [f for f in self.labelled if f.case.name not in names], [
            f for f in self.labelled if f.case.name in names
        ]

    def off_limits(self, held_out: Sequence[Facts]) -> set[str]:
        """The images that pre-training may not see: the held-out ones, and unlabelled ones of the same people."""
        pattern = self.settings["subject_pattern"]
        persons = {subject_of(each.case, pattern) for each in held_out}
        related = (each for each in self.unlabelled if subject_of(each.case, pattern) in persons)
        return {each.image_digest for each in (*held_out, *related)}

    def digest(self, *more: object) -> str:
        return digest_of(self.labelled + self.unlabelled, self.channels, self.labels, *more)

    def plan(self, facts: Sequence[Facts]) -> Plan:
        """From the training cases alone; but every case must be able to follow it."""
        settings = self.settings
        plan = starting_plan(settings) or make_plan(
            facts,
            channels=self.channels,
            labels=self.labels,
            label_aliases=self.aliases,
            layout=self.data.layout,
            analyze_suffix=(settings["label_suffix"] or "_seg") if settings["analyze_masks"] else None,
            patch_size=settings["patch_size"] or settings["patch_sizes"].get(settings["protocol"]),
            **{key: settings[key] for key in ("spatial_dims", "slices", "slice_axis", "spacing")},
            **{key: settings[key] for key in ("ignore_zeros", "remove_stripes", "mirror_axes", "largest_component")},
        )
        check_grids(self.labelled + self.unlabelled, plan, self.data.problems)
        self.data.problems.raise_if_any("Nothing was trained.")
        return plan
