"""The model that is served, and its fine-tuned versions. Each is a run folder, and none is ever overwritten."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import monai.bundle
import numpy as np
from filelock import FileLock

from capsule_nets.workflows.run_folder import read_record
from capsule_nets.workflows.scoring import validation_dice
from capsule_nets.workflows.segmenter import Segmenter, stored_settings
from capsule_nets.workflows.study import file_digest
from capsule_transforms.datasets import find_data_set
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.files import read_json, write_atomically, write_json
from capsule_transforms.folds import people
from capsule_transforms.inputs import Case, Layout
from capsule_transforms.labels import read_classes, read_label
from capsule_transforms.masks import nifti_bytes
from capsule_transforms.plan import Plan
from capsule_transforms.scans import Scan
from capsule_transforms.survey import Facts, read_image, survey

ORIGINAL = "original"
JUDGING_SHARE = 0.2
# Whatever in a stored recipe is about its own data set, or about a long training.
FINE_TUNING: dict[str, Any] = {"subject_pattern": None, "labelled_cases": 0, "val_interval": 0, "early_stop": 0}
FINE_TUNING |= {"lr_scheduler": "@one_cycle", "channel_suffixes": [], "label_suffix": None}


def label_values(path: Path, scan: Scan, plan: Plan, segments: Sequence[Mapping]) -> np.ndarray:
    """In the model's own values. 3D Slicer numbers its segments by their order, and sends their names beside them."""
    if not segments:
        return plan.values[read_classes(path, scan, plan.labels, plan.label_aliases)]
    by_name = {name.strip().casefold(): value for value, name in plan.labels.items()}
    names = {0: plan.labels[0]} | {int(each["idx"]): str(each["name"]) for each in segments}
    numbers, table = read_label(path, scan), np.zeros(2**16, plan.values.dtype)
    for number in np.unique(numbers).tolist():
        if (name := names.get(number, f"number {number}").strip()).casefold() not in by_name:
            raise InputError(f"{path} has the segment {name}, which is none of {list(by_name)}. Rename or remove it.")
        table[number] = by_name[name.casefold()]
    return table[numbers]


def judges(facts: Sequence[Facts], seen: set[str]) -> list[Case]:
    """A fifth of the people, among those who are new to the served model. Someone is always left to train on."""
    persons = people(facts, None)
    strangers = [person for person in persons if not any(each.image_digest in seen for each in person)]
    chosen = sorted(strangers, key=lambda person: person[0].image_digest)
    return [
        each.case
        for person in chosen[: min(math.ceil(JUDGING_SHARE * len(persons)), len(persons) - 1)]
        for each in person
    ]


@dataclass
class Versions:
    original: Path
    folder: Path
    device: str = "auto"

    def __post_init__(self) -> None:
        stored_settings(self.original)
        self.plan = Plan.load(self.original / "configs/plan.json")
        self.weights = file_digest(self.original / "models/model.pt")
        if self.ledger()["original"] != self.weights:
            raise InputError(f"{self.folder} holds versions of other weights than {self.original}. Set --output.")

    def ledger(self) -> dict:
        path = self.folder / "versions.json"
        return read_json(path) if path.is_file() else {"original": self.weights, "served": ORIGINAL, "rounds": []}

    def names(self) -> list[str]:
        """The served one first."""
        ledger = self.ledger()
        return list(dict.fromkeys([ledger["served"], ORIGINAL, *(each["version"] for each in ledger["rounds"])]))

    def path(self, name: str) -> Path:
        if name not in self.names():
            raise InputError(f"There is no version {name!r}. Choose among {', '.join(self.names())}.")
        return self.original if name == ORIGINAL else self.folder / name

    def stage(self, submitted: Mapping[Case, Sequence[Mapping]], folder: Path) -> list[Facts]:
        """As a data set, with copies of the labels, so that one submitted meanwhile changes nothing."""
        training: list[dict] = []
        problems = Problems()
        for case, segments in submitted.items():
            with problems.collected():
                scan, label = read_image(case, len(self.plan.channels)), f"labels/{len(training)}.nii.gz"
                assert case.label
                write_atomically(folder / label, nifti_bytes(label_values(case.label, scan, self.plan, segments), scan))
                training.append({"image": [str(path.absolute()) for path in case.images], "label": label})
        problems.raise_if_any("Nothing was trained.")
        write_json(folder / "dataset.json", {"training": training})
        return survey(find_data_set(folder, Layout()).labelled, len(self.plan.channels), problems)

    def fine_tune(self, submitted: Mapping[Case, Sequence[Mapping]], **recipe: Any) -> dict:
        """Train a new version from the served one. It is served only if it is better on people new to both."""
        if not submitted:
            raise InputError("No label has been submitted yet. Submit one, and train again.")
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            ledger = self.ledger()
            name = next(f"version_{k}" for k in range(1, 10**6) if not (self.folder / f"version_{k}").exists())
            start, run = self.path(ledger["served"]), self.folder / name
            facts = self.stage(submitted, run)
            held_out = judges(facts, set(read_record(start).get("seen", ())))
            overrides: dict[str, Any] = FINE_TUNING | recipe | {"device": self.device, "fold": 0 if held_out else "all"}
            overrides |= {"start_from": str(start), "dataset_dir": str(run), "output_dir": str(run)}
            overrides["held_out"] = [case.name for case in held_out]
            try:
                monai.bundle.run(config_file=str(start / "configs/train.json"), **overrides)
            except SystemExit as error:
                raise InputError(str(error).removeprefix("Error: ")) from error
            outcome: dict = {"version": name, "from": ledger["served"], "judged_on": overrides["held_out"]}
            if held_out:
                before = validation_dice(held_out, Segmenter.load(start, device=self.device))
                outcome |= {"dice_before": before, "dice_after": read_json(run / "metrics.json")["mean_dice"] or 0.0}
            outcome["served"] = bool(held_out) and outcome["dice_after"] > outcome["dice_before"]
            ledger |= {
                "served": name if outcome["served"] else ledger["served"],
                "rounds": [*ledger["rounds"], outcome],
            }
            write_json(self.folder / "versions.json", ledger)
        return outcome
