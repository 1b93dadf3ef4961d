"""The robustness study: any number of runs on the same corrupted scans, which none of them was trained on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from capsule_nets.analysis.comparison import Measured, compare
from capsule_nets.analysis.metrics import score_case
from capsule_nets.analysis.robustness_report import Example, report_files, text_tables
from capsule_nets.analysis.sensitivity import sensitivity
from capsule_nets.hardware import Hardware
from capsule_nets.inference.model import Model
from capsule_nets.inference.segmenter import Segmenter
from capsule_nets.runs.folder import RunFolder
from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import Run, named_folders
from capsule_nets.settings import RobustnessSettings
from capsule_nets.training.data import digest_of
from capsule_nets.training.processes import on_rank_zero
from capsule_nets.workflows.commands import Overlays, call
from capsule_nets.workflows.config import validate
from capsule_nets.workflows.evaluation import checked_cases
from capsule_transforms.augmentation.corruptions import ARTIFACTS, RANDOM_ROTATION, ROTATIONS, Condition, filled
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.datasets.people import subjects_of
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import read_json
from capsule_transforms.io.images import read_image
from capsule_transforms.io.labels import read_classes
from capsule_transforms.io.outputs import OutputFolder
from capsule_transforms.io.scans import Scan
from capsule_transforms.io.writing import case_files, entry_of

logger = logging.getLogger(__name__)
REPORT_FILES = ("report.html", "metrics.csv", "differences.csv", "sensitivity.csv", "curves.png")  # For an early check.


def robustness(model: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Score a run, or several ``runs``, under rotations and artifacts, and compare them in one report."""
    return call(
        lambda given: on_rank_zero(run_study, validate(RobustnessSettings, given)), model, None, recipe, options
    )


@dataclass
class Entrant:
    """One model; or a cross-validation, in which each case meets the fold that held it out."""

    runs: list[Run]
    segmenters: list[Segmenter]

    @classmethod
    def load(cls, root: Path, settings: RobustnessSettings) -> Entrant:
        runs, hardware = Run(root).folds or [Run(root)], Hardware.choose(settings.device, settings.precision)
        overlap = dict.fromkeys(settings.model_fields_set & {"overlap"}, settings.overlap)
        return cls(runs, [Segmenter([Model.load(run.path, hardware, overlap)], allow_unlike=True) for run in runs])

    def strangers(self, cases: Sequence[Fingerprint], settings: RobustnessSettings) -> dict[str, Segmenter]:
        """Map each case's name to the first model that was not trained on its person, if there is one."""
        found: dict[str, Segmenter] = {}
        for run, segmenter in zip(self.runs, self.segmenters):
            known = run.knows(cases, settings.subject_pattern, not settings.new_people)
            found = {each.case.name: segmenter for each in cases if each.case.name not in known} | found
        return found


def conditions_of(settings: RobustnessSettings) -> list[Condition]:
    for key, known in (("axes", ROTATIONS), ("artifacts", ARTIFACTS)):
        if unknown := [name for name in getattr(settings, key) if name not in known]:
            raise InputError(f"--{key} has {unknown[0]!r}. Choose among {', '.join(known)}.")
    kinds = [(f"rotation_{axis}", settings.angles) for axis in settings.axes]
    kinds += [(RANDOM_ROTATION, list(range(1, settings.random_rotations + 1)))]
    kinds += [(artifact, settings.severities) for artifact in settings.artifacts]
    every = (Condition(kind, level) for kind, levels in kinds for level in sorted(levels) if level)
    return [Condition(), *dict.fromkeys(every)]


def choose_cases(
    cases: Sequence[Fingerprint], new: Sequence[Mapping], settings: RobustnessSettings
) -> list[Fingerprint]:
    unseen = [each for each in cases if all(each.case.name in names for names in new)]
    if not unseen:
        raise InputError("Each of these people was in the training of some run. Give others, or runs of one fold.")
    logger.info("%d of %d cases are new to every run.", len(unseen), len(cases))
    chosen = np.random.default_rng(settings.seed).permutation(len(unseen))[: settings.max_cases or None]
    return [unseen[index] for index in sorted(chosen)]


@dataclass
class Trial:
    """One case, and the model of each run that it meets."""

    name: str
    scan: Scan  # On the file's own axes.
    truth: np.ndarray  # On RAS axes.
    segmenters: dict[str, Segmenter]
    seed: int

    @classmethod
    def read(cls, each: Fingerprint, strangers: Mapping[str, Mapping], plan: Plan, seed: int) -> Trial:
        case, scan = each.case, read_image(each.case.images, len(plan.channels), quiet=True)
        assert case.label
        truth = scan.on_ras_axes(read_classes(case.label, scan, plan.labels, plan.label_aliases))
        return cls(case.name, scan, truth, {name: models[case.name] for name, models in strangers.items()}, seed)

    def under(self, condition: Condition) -> Example:
        scan, truth = condition.apply(self.scan.to_ras(), self.truth, self.seed, self.name)
        return Example(scan, truth, {name: each.segment(scan).classes for name, each in self.segmenters.items()})

    def measure(self, conditions: Sequence[Condition], plan: Plan, scans: OutputFolder | None) -> dict:
        """Return the Dice by condition, run and class."""
        dice: dict = {}
        for condition in conditions:
            scan, truth, masks = self.under(condition)
            dice[condition.name] = {}
            for run, mask in masks.items():
                scores = score_case(self.name, truth, mask, scan.affine, list(plan.labels.values()), None)
                dice[condition.name][run] = {each.label: each.dice for each in scores if not np.isnan(each.dice)}
            if scans:
                stored = filled(scan).turned(self.scan.own_axes)
                if not condition.kind.startswith("rotation"):
                    stored = replace(stored, header=self.scan.header)
                entry = entry_of(self.name, len(plan.channels), plan.pictures)
                contents = case_files(entry, stored, self.scan.on_own_axes(truth), plan.values)
                scans.write({f"scans/{condition.name}/{name}": content for name, content in contents.items()})
        return dice


def shown(conditions: Sequence[Condition]) -> list[Condition]:
    """Choose, of each kind, the level nearest to 45 degrees, or to severity 1."""
    by_distance = sorted(conditions, key=lambda each: abs(each.level - (1 if each.kind in ARTIFACTS else 45)))
    return [next(each for each in by_distance if each.kind == kind) for kind in {each.kind: 0 for each in conditions}]


def run_study(settings: RobustnessSettings) -> Run:
    conditions, seed = conditions_of(settings), settings.seed
    entrants = {
        name: Entrant.load(path, settings)
        for name, path in named_folders(settings.runs or settings.bundle_root).items()
    }
    plan = Segmenter([each.models[0] for entrant in entrants.values() for each in entrant.segmenters]).plan
    folder = RunFolder(
        settings.output_dir or Path("robustness"), "robustness", settings.as_json() | {"runs": list(entrants)}
    )
    with folder.held() as record:
        every = checked_cases(settings, plan)
        strangers = {name: entrant.strangers(every, settings) for name, entrant in entrants.items()}
        cases = choose_cases(every, list(strangers.values()), settings)
        conditions = [each for each in conditions if all(each.suits(case.shape) for case in cases)]
        everyone = subjects_of(every, settings.subject_pattern)
        subjects = {each.case.name: everyone[each.case.name] for each in cases}
        folder.check([] if record else REPORT_FILES)
        folder.claim(digest_of(every, [run.digest for each in entrants.values() for run in each.runs]))
        if not folder.is_finished:
            measured: Measured = {}
            for case in tqdm(cases, "Corrupting", unit="case"):
                # Stored at once, so that a crash loses one case.
                if not (folder.path / (name := f"predictions/{case.case.name}_scores.json")).is_file():
                    trial = Trial.read(case, strangers, plan, seed)
                    probed = trial.segmenters if settings.sensitivity else {}
                    changes = {run: sensitivity(each, trial.scan.to_ras()) for run, each in probed.items()}
                    dice = trial.measure(conditions, plan, folder if settings.save_scans else None)
                    folder.write_json(name, {"dice": dice, "sensitivity": changes})
                measured[case.case.name] = read_json(folder.path / name)
            entries = [
                entry_of(n, len(plan.channels), plan.pictures) | {"subject": each} for n, each in subjects.items()
            ]
            description = {"modality": dict(enumerate(plan.channels)), "labels": plan.labels, "training": entries}
            for condition in conditions if settings.save_scans else ():
                folder.write_json(f"scans/{condition.name}/dataset.json", description)
            hardware = Hardware.choose(settings.device, settings.precision)
            summary = compare(measured, subjects, conditions) | {"seed": seed, "hardware": str(hardware)}
            trial = Trial.read(next(c for c in cases if c.case.name == summary["median_case"]), strangers, plan, seed)
            examples = ((each, trial.under(each)) for each in shown(conditions))
            folder.write(report_files(summary, measured, subjects, examples, plan))
            folder.finish(summary)
    print(f"\n{text_tables(Run(folder.path).metrics)} Report: {folder.path / 'report.html'}", flush=True)
    return Run(folder.path)
