"""The robustness study: any number of runs on the same corrupted scans, which none of them was trained on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nibabel.orientations import apply_orientation
from tqdm import tqdm

from capsule_nets.workflows import team
from capsule_nets.workflows.comparison import Measured, compare
from capsule_nets.workflows.config import Settings, defaults, entry_point, settle
from capsule_nets.workflows.hardware import Hardware, reuse_freed_memory
from capsule_nets.workflows.inference import checked_cases
from capsule_nets.workflows.metrics import score_case
from capsule_nets.workflows.robustness_report import Example, print_tables, write_files
from capsule_nets.workflows.run_folder import RunFolder, folds_of, read_record
from capsule_nets.workflows.segmenter import Model, Segmenter
from capsule_nets.workflows.sensitivity import sensitivity
from capsule_nets.workflows.study import digest_of, file_digest, input_layout, open_data_set
from capsule_transforms.corruptions import ARTIFACTS, ROTATIONS, Condition, filled
from capsule_transforms.errors import InputError
from capsule_transforms.files import read_json, write_json
from capsule_transforms.folds import people, subject_of
from capsule_transforms.labels import read_classes
from capsule_transforms.plan import Plan
from capsule_transforms.preprocess import own_axes, to_own_axes
from capsule_transforms.scans import Scan
from capsule_transforms.survey import Facts, read_image
from capsule_transforms.writing import write_case, write_description

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """One model; or a cross-validation, in which each case meets the fold that held it out."""

    folders: list[Path]
    segmenters: list[Segmenter]
    seen: list[set[str]]

    @classmethod
    def load(cls, root: Path, hardware: Hardware, overlap: Settings) -> "Run":
        folders = folds_of(root) or [root]
        segmenters = [Segmenter([Model.load(folder, hardware, overlap)]) for folder in folders]
        if any("seen" not in read_record(folder) for folder in folders):
            raise InputError(f"{root} does not say which scans it was trained on. Copy its run.json too.")
        return cls(folders, segmenters, [set(read_record(folder)["seen"]) for folder in folders])

    def stranger_to(self, case: Facts) -> Segmenter | None:
        return next((each for each, seen in zip(self.segmenters, self.seen) if case.image_digest not in seen), None)


def named_folders(settings: Settings) -> dict[str, Path]:
    given = settings["runs"] or [settings["bundle_root"]]
    if isinstance(given, Mapping):
        return {str(name): Path(str(path)).expanduser() for name, path in given.items()}
    paths = [Path(str(path)).expanduser() for path in (given if isinstance(given, list | tuple) else [given])]
    short = {path.resolve().name: path for path in paths}
    return short if len(short) == len(paths) else {str(path): path for path in paths}


def conditions_of(settings: Settings) -> list[Condition]:
    for key, known in (("axes", ROTATIONS), ("artifacts", ARTIFACTS)):
        if unknown := [name for name in settings[key] if name not in known]:
            raise InputError(f"--{key} has {unknown[0]!r}. Choose among {', '.join(known)}.")
    kinds = [(f"rotation_{axis}", "angles") for axis in settings["axes"]]
    kinds += [(artifact, "severities") for artifact in settings["artifacts"]]
    every = (Condition(kind, level) for kind, levels in kinds for level in sorted(settings[levels]) if level)
    return [Condition(), *dict.fromkeys(every)]


def choose_cases(facts: Sequence[Facts], runs: Mapping[str, Run], settings: Settings) -> list[Facts]:
    unseen = [each for each in facts if all(run.stranger_to(each) for run in runs.values())]
    if not unseen:
        raise InputError("Each of these scans was in the training of some run. Give others, or runs of one fold.")
    logger.info("%d of %d cases are new to every run.", len(unseen), len(facts))
    chosen = np.random.default_rng(settings["seed"]).permutation(len(unseen))[: settings["max_cases"] or None]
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
    def read(cls, facts: Facts, runs: Mapping[str, Run], plan: Plan, seed: int) -> "Trial":
        scan, label = read_image(facts.case, len(plan.channels), quiet=True), facts.case.label
        assert label
        truth = apply_orientation(read_classes(label, scan, plan.labels, plan.label_aliases), scan.orientation)
        segmenters = {name: each for name, run in runs.items() if (each := run.stranger_to(facts))}
        return cls(facts.case.name, scan, truth, segmenters, seed)

    def under(self, condition: Condition) -> Example:
        scan, truth = condition.apply(self.scan.upright(), self.truth, self.seed, self.name)
        return Example(scan, truth, {name: each.segment(scan)[0] for name, each in self.segmenters.items()})

    def measure(self, conditions: Sequence[Condition], plan: Plan, scans: Path | None) -> dict:
        """Dice by condition, run and class."""
        dice: dict = {}
        for condition in conditions:
            scan, truth, masks = self.under(condition)
            dice[condition.name] = {}
            for run, mask in masks.items():
                scores = score_case(self.name, truth, mask, scan.affine, list(plan.labels.values()), distances=False)
                dice[condition.name][run] = {each.label: each.dice for each in scores if not np.isnan(each.dice)}
            if scans:
                stored = filled(scan).turned(own_axes(self.scan))
                if not condition.kind.startswith("rotation"):
                    stored = replace(stored, header=self.scan.header)
                write_case(scans / condition.name, self.name, stored, plan.values[to_own_axes(truth, self.scan)], plan)
        return dice


def shown(conditions: Sequence[Condition]) -> list[Condition]:
    """Of each kind, the level nearest to 45 degrees, or to severity 1."""
    by_distance = sorted(conditions, key=lambda each: abs(each.level - (1 if each.kind in ARTIFACTS else 45)))
    return [next(each for each in by_distance if each.kind == kind) for kind in {each.kind: 0 for each in conditions}]


@entry_point
@team.once
def robustness(given: Settings, config_folder: Path) -> None:
    """Score ``runs`` under rotations and artifacts, measure their sensitivity, and compare them in one report."""
    settings = settle(given, defaults("common", "data", "robustness"), config_folder)
    conditions, seed = conditions_of(settings), settings["seed"]
    reuse_freed_memory()
    hardware = Hardware.choose(settings["device"], settings["precision"])
    overlap = {key: settings[key] for key in given.keys() & {"overlap"}}
    runs = {name: Run.load(path, hardware, overlap) for name, path in named_folders(settings).items()}
    models = [each.models[0] for run in runs.values() for each in run.segmenters]
    plan = Segmenter(models).plan
    folder = RunFolder(Path(settings["output_dir"] or "robustness"), "robustness", settings | {"runs": list(runs)})
    data = open_data_set(settings, input_layout(settings, plan))
    with folder.locked():
        facts = checked_cases(data, [model.plan for model in models], settings["dataset_dir"])
        cases = choose_cases(facts, runs, settings)
        conditions = [each for each in conditions if all(each.suits(case.shape) for case in cases)]
        persons = people(cases, pattern := settings["subject_pattern"])
        subjects = {each.case.name: subject_of(person[0].case, pattern) for person in persons for each in person}
        weights = [file_digest(each / "models/model.pt") for run in runs.values() for each in run.folders]
        folder.claim(digest_of(facts, weights))
        if not folder.is_finished:
            scans = folder.path / "scans" if settings["save_scans"] else None
            measured: Measured = {}
            for case in tqdm(cases, "Corrupting", unit="case"):
                # Stored at once, so that a crash loses one case.
                if not (path := folder.path / f"predictions/{case.case.name}_scores.json").is_file():
                    trial = Trial.read(case, runs, plan, seed)
                    probed = trial.segmenters if settings["sensitivity"] else {}
                    changes = {name: sensitivity(each, trial.scan.upright()) for name, each in probed.items()}
                    write_json(path, {"dice": trial.measure(conditions, plan, scans), "sensitivity": changes})
                measured[case.case.name] = read_json(path)
            for condition in conditions if scans else ():
                write_description(folder.path / "scans" / condition.name, subjects, plan)
            summary = compare(measured, subjects, conditions) | {"seed": seed, "hardware": str(hardware)}
            trial = Trial.read(next(c for c in cases if c.case.name == summary["median_case"]), runs, plan, seed)
            examples = ((each, trial.under(each)) for each in shown(conditions))
            write_files(folder.path, summary, measured, subjects, examples, plan)
            folder.finish(summary)
    print_tables(folder.path)
