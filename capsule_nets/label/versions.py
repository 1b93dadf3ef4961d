"""The model that is served, and its fine-tuned versions. Each is a run folder, and none is ever overwritten."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from filelock import FileLock
from ignite.engine import Engine, Events

from capsule_nets.analysis.scoring import mean_dice, score_against_truth
from capsule_nets.inference.segmenter import Segmenter
from capsule_nets.label.slicer import submitted_classes
from capsule_nets.runs.components import shared_pipeline
from capsule_nets.runs.stored import Run
from capsule_nets.settings import Settings
from capsule_nets.training.data import layout_of
from capsule_nets.workflows.training import train
from capsule_transforms.datasets.cases import Case, Layout
from capsule_transforms.datasets.description import parse_labels
from capsule_transforms.datasets.fingerprint import Fingerprint, fingerprint_all
from capsule_transforms.datasets.layouts import find_data_set
from capsule_transforms.datasets.people import group_people, known_to
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io.files import read_json, write_atomically, write_json
from capsule_transforms.io.images import read_image
from capsule_transforms.io.labels import read_classes
from capsule_transforms.io.masks import nifti_bytes

ORIGINAL = "original"
VALIDATION_FRACTION = 0.2
MOST_UNLABELLED = 100  # A short training gets to no more.
# Whatever in a stored recipe is about its own data set, or about a long training.
FINE_TUNING: dict[str, Any] = {"subject_pattern": None, "labelled_cases": 0, "labelled_people": 0}
FINE_TUNING |= {"val_interval": 0, "early_stop": 0}
FINE_TUNING |= {"channel_suffixes": [], "label_suffix": None, "labels": None, "minutes": None, "split": "subject"}
Submitted = Mapping[Case, Sequence[Mapping]]  # Each labelled case, with any segment names that its file still needs.


def validation_cases(cases: Sequence[Fingerprint], known: set[str]) -> list[Fingerprint]:
    """Choose a fifth of the people, among those who are not ``known``. Someone is left to train on."""
    people = group_people(cases, None)
    strangers = sorted(
        (each for each in people if each[0].case.name not in known), key=lambda each: each[0].image_digest
    )
    count = min(math.ceil(VALIDATION_FRACTION * len(people)), len(people) - 1)
    return [each for person in strangers[:count] for each in person]


@dataclass
class StepCounter:
    """Tells the server how far the training process is."""

    path: Path

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(
            Events.ITERATION_COMPLETED(every=max(engine.state.epoch_length or 0, 50) // 50), self.note
        )

    def note(self, engine: Engine) -> None:
        write_json(
            self.path, {"pid": os.getpid(), "epoch": engine.state.iteration, "total_epochs": engine.state.epoch_length}
        )


class Versions:
    """With class ``names``, ``original`` lends only its recipe, and nothing is served until the first training."""

    def __init__(self, original: Path, folder: Path, device: str = "auto", names: Sequence[str] | None = None) -> None:
        self.original, self.folder, self.device, self.has_weights = original, folder, device, not names
        if names:
            self.labels = parse_labels(
                dict(enumerate([name for name in names if name.lower() != "background"], 1)), "--labels"
            )
            self.label_aliases: dict[int, int] = {}
            self.layout, self.origin = Layout(numbered_channels=True), f"the classes {list(self.labels.values())[1:]}"
        else:
            plan = Run(original).plan
            self.labels, self.label_aliases = plan.labels, plan.label_aliases
            self.layout, self.origin = layout_of(Settings(), plan), Run(original).digest
        self.values = np.array(list(self.labels), np.uint8 if max(self.labels) < 256 else np.uint16)
        if self.ledger()["original"] != self.origin:
            raise InputError(f"{folder} holds versions of other weights or classes than these. Set --output.")

    def ledger(self) -> dict:
        empty: dict = {"original": self.origin, "served": ORIGINAL if self.has_weights else None, "rounds": []}
        return read_json(path) if (path := self.folder / "versions.json").is_file() else empty

    def names(self) -> list[str]:
        """List the versions, with the served one first."""
        ledger = self.ledger()
        every = [ledger["served"], *[ORIGINAL] * self.has_weights, *(each["version"] for each in ledger["rounds"])]
        return list(dict.fromkeys(filter(None, every)))

    def path(self, name: str) -> Path:
        if not (names := self.names()):
            raise InputError("There is no model yet. Label a few scans, submit them, and train.")
        if name not in ("served", *names):
            raise InputError(f"There is no version {name!r}. Choose among {', '.join(names)}.")
        name = names[0] if name == "served" else name
        return self.original if name == ORIGINAL else self.folder / name

    def progress(self) -> dict:
        with suppress(OSError):
            if psutil.pid_exists((found := read_json(self.folder / ".progress")).pop("pid")):
                return found
        return {"epoch": 0, "total_epochs": 1}

    def news(self) -> str:
        """Say how the last training ended."""
        ledger = self.ledger()
        if ledger.get("failure"):
            return f"The last training failed: {ledger['failure']}"
        if not ledger["rounds"]:
            return ""
        last = ledger["rounds"][-1]
        if last["served"]:
            return f"{last['version']} is now served."
        cause = (
            "it was no better" if last["judged_on"] else "judging it needs two labelled people, one new to the model"
        )
        return f"{last['version']} is kept, but not served: {cause}."

    def stage(self, submitted: Submitted, unlabelled: Sequence[Case], folder: Path) -> list[Fingerprint]:
        """Write a data set with copies of the labels, so that one submitted meanwhile changes nothing."""
        training: list[dict] = []
        problems = Problems()
        for case, segments in submitted.items():
            with problems.collected():
                scan, label = read_image(case.images), f"labels/{len(training)}.nii.gz"
                assert case.label
                if segments:
                    classes = submitted_classes(case.label, scan, self, segments)
                else:
                    classes = read_classes(case.label, scan, self.labels, self.label_aliases)
                write_atomically(folder / label, nifti_bytes(self.values[classes], scan))
                training.append({"image": [str(path.absolute()) for path in case.images], "label": label})
        problems.raise_if_any("Nothing was trained.")
        # A bad file that nobody has labelled must not stop the training.
        channels = len(read_image(next(iter(submitted)).images, quiet=True).voxels)
        chosen = np.random.default_rng(len(submitted)).permutation(len(unlabelled))[:MOST_UNLABELLED]
        readable = fingerprint_all([unlabelled[index] for index in sorted(chosen)], channels, None, Problems())
        test = [{"image": [str(path.absolute()) for path in each.case.images]} for each in readable]
        write_json(folder / "dataset.json", {"labels": self.labels, "training": training, "test": test})
        return fingerprint_all(find_data_set(folder, Layout()).labelled, None, self.labels, problems, measures=False)

    def fine_tune(self, submitted: Submitted, unlabelled: Sequence[Case] = (), **recipe: Any) -> dict:
        """Train a new version from the served one. It is served only if it is better on labels new to both."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            ledger: dict = self.ledger() | {"failure": None}
            run = next(path for k in range(1, 10**6) if not (path := self.folder / f"version_{k}").exists())
            try:
                outcome = {"version": run.name, "from": ledger["served"]}
                outcome |= self.train_version(submitted, unlabelled, run, recipe)
                ledger["rounds"].append(outcome)
                ledger["served"] = run.name if outcome["served"] else ledger["served"]
            except Exception as error:
                ledger["failure"] = str(error) or repr(error)
                shutil.rmtree(run, ignore_errors=True)
                raise
            finally:
                write_json(self.folder / "versions.json", ledger)
                (self.folder / ".progress").unlink(missing_ok=True)
        return outcome

    def train_version(self, submitted: Submitted, unlabelled: Sequence[Case], folder: Path, recipe: dict) -> dict:
        if not submitted:
            raise InputError("No label has been submitted yet. Submit one, and train again.")
        start, shared = self.path("served") if self.names() else None, shared_pipeline()
        cases = self.stage(submitted, unlabelled if recipe.get("unlabelled_share") else (), folder)
        # Whoever is labelled next was an unlabelled scan before, so only a label makes a person known here.
        held_out = validation_cases(cases, known_to(cases, None, *Run(start).seen(with_labels=True))) if start else []
        names = [each.case.name for each in held_out]
        options: dict = dict(FINE_TUNING | recipe, device=self.device, fold=0 if names else "all", held_out=names)
        options["lr_scheduler"] = shared["lr_scheduler"]
        options["train"] = shared["train"] | {"handlers": [StepCounter(self.folder / ".progress")]}
        run = train(start or self.original, start_from=start, dataset_dir=folder, output_dir=folder, **options)
        if not start or not held_out:
            return {"judged_on": [], "served": not start}
        segmenters = (Segmenter.load(each, device=self.device, allow_unlike=True) for each in (start, run))
        before, after = (
            mean_dice(score_against_truth(each, segmenter, None)[1] for each in held_out) for segmenter in segmenters
        )
        return {"judged_on": names, "dice_before": before, "dice_after": after, "served": after > before}
