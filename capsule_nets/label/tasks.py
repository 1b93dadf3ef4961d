"""What MONAI Label's clients can ask for: a mask, a fine-tuning, and the next case."""

import logging
import math
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from capsule_nets.inference.segmenter import Segmenter
from capsule_nets.label.slicer import write_mask
from capsule_nets.label.versions import Versions
from capsule_nets.runs.stored import Run
from capsule_transforms.datasets.cases import Case, find_inputs, group_channels
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io.files import base_name, read_json

logger = logging.getLogger(__name__)
UNLABELLED_SHARE = 0.6
RANKING_SECONDS = 20  # For each request. Scans that did not get their turn get it at the next.


@lru_cache(maxsize=2)
def segmenter_of(run: Path, device: str) -> Segmenter:
    return Segmenter.load(run, device=device)


def case_of(versions: Versions, path: str) -> Case:
    """Find the scan that a channel's file belongs to."""
    if not path:
        raise InputError("The studies hold no image of that name. Ask for the next case, or upload it.")
    problems = Problems()
    cases = find_inputs(Path(path), versions.layout, problems)
    problems.raise_if_any("Nothing was segmented.")
    return cases[0]


def cases_by_image(versions: Versions, datastore: Datastore) -> dict[str, Case]:
    """Map each image of the studies to its scan. One that lacks its other channels is left out."""
    images = {Path(datastore.get_image_uri(image)): image for image in datastore.list_images()}
    by_name = {str(path.with_name(base_name(path))): [path] for path in images}
    return {images[path]: case for case in group_channels(by_name, versions.layout, Problems()) for path in case.images}


class Segment(InferTask):
    def __init__(self, versions: Versions, dimension: int) -> None:
        # Slicer keeps only the order of the names, and takes the k-th segment to have the value k.
        labels = {name: index for index, name in enumerate(versions.labels.values()) if index}
        super().__init__(InferType.SEGMENTATION, labels, dimension, "Segments a whole scan.")
        self.versions = versions

    def info(self) -> dict:
        return super().info() | {"description": f"{self.description} {self.versions.news()}".strip()}

    def config(self) -> dict:
        # Clients keep this list, so its first entry must stay true after a fine-tuning.
        return {"version": ["served", *self.versions.names()], "allow_unlike": False}

    def is_valid(self) -> bool:
        return bool(self.versions.names())

    def __call__(self, request: dict) -> tuple[str, dict]:
        version = np.ravel(request.get("version", "served")).tolist()[0]
        models = segmenter_of(self.versions.path(version), self.versions.device).models
        segmenter = Segmenter(models, allow_unlike=str(request.get("allow_unlike")).lower() == "true")
        scan = segmenter.read(*case_of(self.versions, request["image"]).images)
        found, names = segmenter.segment(scan), self.labels
        if request.get("label_values"):
            names = {name: value for value, name in self.versions.labels.items() if value}
        mask = found.mask if request.get("label_values") else found.classes
        version = self.versions.names()[0] if version == "served" else version
        about = {"label_names": names, "version": version, "doubt": found.doubt, "warning": found.warning}
        return str(write_mask(mask, scan, names, request.get("result_extension"))), about


class FineTune(TrainTask):
    def __init__(self, versions: Versions) -> None:
        super().__init__("Trains a new version on the submitted labels, and serves it if it is better.")
        self.versions, self.rate = versions, read_json(versions.original / "configs/train.json")["learning_rate"]

    def info(self) -> dict:
        return super().info() | {"description": f"{self.description} {self.versions.news()}".strip()}

    def config(self) -> dict:
        if self.versions.has_weights:
            return {"max_steps": 200, "learning_rate": self.rate / 8, "unlabelled_share": UNLABELLED_SHARE}
        return {"max_steps": 600, "learning_rate": self.rate, "unlabelled_share": UNLABELLED_SHARE}

    def stats(self) -> dict:
        """Slicer's progress bar reads ``epoch`` and ``total_epochs``, which count steps here."""
        ledger = self.versions.ledger()
        scores = [
            each["dice_after" if each["served"] else "dice_before"] for each in ledger["rounds"] if each["judged_on"]
        ]
        about = {"served": ledger["served"], "rounds": ledger["rounds"], "message": self.versions.news()}
        return about | self.versions.progress() | ({"best_metric": scores[-1]} if scores else {})

    def __call__(self, request: dict, datastore: Datastore) -> dict:
        infos = {image: datastore.get_label_info(image, "final") for image in datastore.get_labeled_images()}
        cases, latest = cases_by_image(self.versions, datastore), {}
        for image in sorted(infos, key=lambda image: infos[image].get("ts", 0)):
            case = cases.get(image) or case_of(self.versions, datastore.get_image_uri(image))  # Says what it lacks.
            label = Path(datastore.get_label_uri(image, "final"))
            latest[case] = replace(case, label=label), infos[image].get("label_info") or ()
        recipe = {key: request.get(key, value) for key, value in self.config().items()}
        if "max_epochs" in request and "max_steps" not in request:  # As most MONAI Label apps take it.
            batches = math.ceil(len(latest) / Run(self.versions.original).plan.batch_size)
            recipe["max_steps"] = int(request["max_epochs"]) * batches
        unlabelled = [case for case in dict.fromkeys(cases.values()) if case not in latest]
        outcome = self.versions.fine_tune(dict(latest.values()), unlabelled, **recipe)
        logger.info(self.versions.news())
        return outcome


class MostUncertain(Strategy):
    def __init__(self, versions: Versions) -> None:
        super().__init__("The unlabelled scan whose mask the served model doubts most.")
        self.versions = versions
        self.known: dict[tuple, float] = {}

    def doubt(self, run: Path | None, case: Case) -> float:
        """Return the served model's doubt: 1 while there is none, and -1 for a bad file."""
        if run is None:
            return 1.0
        try:
            return (
                Segmenter(segmenter_of(run, self.versions.device).models, allow_unlike=True).segment(*case.images).doubt
            )
        except InputError as error:
            logger.warning("Skipped: %s", error)
            return -1.0

    def __call__(self, request: dict, datastore: Datastore) -> dict | None:
        run, deadline = (
            self.versions.path("served") if self.versions.names() else None,
            time.monotonic() + RANKING_SECONDS,
        )
        cases, unlabelled = cases_by_image(self.versions, datastore), set(datastore.get_unlabeled_images())
        skipped = {case for image, case in cases.items() if image not in unlabelled}
        doubts: dict[str, float] = {}
        for image, case in cases.items():
            if case in skipped:
                continue
            skipped.add(case)  # Its first channel stands for the others.
            key = run, case, case.images[0].stat().st_mtime_ns
            if key not in self.known and (not doubts or time.monotonic() < deadline):
                self.known[key] = self.doubt(run, case)
            if self.known.get(key, -1) >= 0:
                doubts[image] = self.known[key]

        def place(image: str) -> tuple[float, float]:
            """Send a case that was offered and not labelled to the back of the queue."""
            offers = datastore.get_image_info(image).get("strategy", {})
            return offers.get(request["strategy"], {}).get("ts", 0), -doubts[image]

        return {"id": (image := min(doubts, key=place)), "uncertainty": doubts[image]} if doubts else None
