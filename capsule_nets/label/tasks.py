"""What MONAI Label's clients can ask for: a mask, a fine-tuning, and the next case."""

import logging
import math
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from capsule_nets.label.versions import Versions
from capsule_nets.workflows.segmenter import Segmenter
from capsule_nets.workflows.sensitivity import belief
from capsule_nets.workflows.standard import OfBundle
from capsule_transforms.errors import InputError
from capsule_transforms.files import ITK_READERS, is_picture, read_json
from capsule_transforms.inputs import Case
from capsule_transforms.itk_formats import write_volume
from capsule_transforms.masks import nifti_bytes, png_bytes

logger = logging.getLogger(__name__)
RANKING_SECONDS = 20  # For each request. Scans that did not get their turn get it at the next.


@lru_cache(maxsize=2)
def segmenter_of(run: Path, device: str) -> Segmenter:
    return Segmenter.load(run, device=device)


def case_of(versions: Versions, path: str) -> Case:
    """A channel's file stands for its whole scan."""
    if not path:
        raise InputError("The studies hold no image of that name. Ask for the next case, or upload it.")
    return OfBundle(str(versions.original)).cases(Path(path))[0]


def cases_by_image(versions: Versions, datastore: Datastore) -> dict[str, Case]:
    """The scan that each image of the studies belongs to. One that lacks its other channels is left out."""
    images = {Path(datastore.get_image_uri(image)): image for image in datastore.list_images()}
    return {images[path]: case for case in OfBundle(str(versions.original)).grouped(images) for path in case.images}


class Segment(InferTask):
    def __init__(self, versions: Versions) -> None:
        labels = {name: value for value, name in versions.plan.labels.items() if value}
        super().__init__(InferType.SEGMENTATION, labels, 2 if versions.plan.pictures else 3, "Segments a whole scan.")
        self.versions = versions

    def config(self) -> dict:
        # Clients keep this list, so its first entry must stay true after a fine-tuning.
        return {"version": ["served", *self.versions.names()]}

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict) -> tuple[str, dict]:
        version = np.ravel(request.get("version", "served")).tolist()[0]
        version = self.versions.names()[0] if version == "served" else version
        segmenter = segmenter_of(self.versions.path(version), self.versions.device)
        scan = segmenter.read(case_of(self.versions, request["image"]))
        mask = segmenter.plan.values[segmenter.segment(scan)[0]]
        ending = request.get("result_extension") or (".png" if is_picture(scan.path) else ".nii.gz")
        if ending not in (".nii.gz", ".nii", ".nrrd", ".mha", *[".png"] * is_picture(scan.path)):
            raise InputError(f"A mask cannot be sent as {ending}. Set result_extension to .nii.gz or .nrrd.")
        with NamedTemporaryFile(suffix=ending, delete=False) as file:  # MONAI Label removes it once it is sent.
            if ending not in ITK_READERS:
                file.write(png_bytes(mask) if ending == ".png" else nifti_bytes(mask, scan, ending == ".nii.gz"))
        if ending in ITK_READERS:
            write_volume(Path(file.name), mask, scan.affine)
        return file.name, {"label_names": self.labels, "version": version}


class FineTune(TrainTask):
    def __init__(self, versions: Versions) -> None:
        super().__init__("Trains a new version on the submitted labels, and serves it if it is better.")
        self.versions, self.recipe = versions, read_json(versions.original / "configs/train.json")

    def config(self) -> dict:
        return {"max_steps": 200, "learning_rate": self.recipe["learning_rate"] / 8}

    def stats(self) -> dict:
        ledger = self.versions.ledger()
        scores = [
            each["dice_after" if each["served"] else "dice_before"] for each in ledger["rounds"] if each["judged_on"]
        ]
        return {"served": ledger["served"], "rounds": ledger["rounds"]} | (
            {"best_metric": scores[-1]} if scores else {}
        )

    def __call__(self, request: dict, datastore: Datastore) -> dict:
        infos = {image: datastore.get_label_info(image, "final") for image in datastore.get_labeled_images()}
        cases, latest = cases_by_image(self.versions, datastore), {}
        for image in sorted(infos, key=lambda image: infos[image].get("ts", 0)):
            case = cases.get(image) or case_of(self.versions, datastore.get_image_uri(image))  # Says what it lacks.
            label = Path(datastore.get_label_uri(image, "final"))
            latest[case] = replace(case, label=label), infos[image].get("label_info") or ()
        recipe = {key: request.get(key, value) for key, value in self.config().items()}
        if "max_epochs" in request and "max_steps" not in request:  # As most MONAI Label apps take it.
            recipe["max_steps"] = int(request["max_epochs"]) * math.ceil(len(latest) / self.recipe["batch_size"])
        outcome = self.versions.fine_tune(dict(latest.values()), **recipe)
        verdict = "is now served" if outcome["served"] else "is kept, but is not served: it was no better"
        if not outcome["judged_on"]:
            verdict = "is kept, but is not served: judging it needs labels for two people, one of them new to the model"
        logger.info("%s %s.", outcome["version"], verdict)
        return outcome


class MostUncertain(Strategy):
    def __init__(self, versions: Versions) -> None:
        super().__init__("The unlabelled scan whose mask the served model doubts most.")
        self.versions = versions
        self.known: dict[tuple, float] = {}

    def doubt(self, run: Path, case: Case) -> float:
        """The voxels expected to be wrong, as a share of those and the predicted foreground. -1 for a bad file."""
        segmenter = segmenter_of(run, self.versions.device)
        try:
            classes, probability = belief(segmenter, segmenter.read(case).upright())
        except InputError as error:
            logger.warning("Skipped: %s", error)
            return -1.0
        wrong = float((1 - probability).sum(dtype=np.float64))
        return wrong / max(wrong + np.count_nonzero(classes), 1e-9)

    def __call__(self, request: dict, datastore: Datastore) -> dict | None:
        run, deadline = self.versions.path(self.versions.names()[0]), time.monotonic() + RANKING_SECONDS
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
            """A case that was offered and not labelled goes to the back of the queue."""
            offers = datastore.get_image_info(image).get("strategy", {})
            return offers.get(request["strategy"], {}).get("ts", 0), -doubts[image]

        return {"id": (image := min(doubts, key=place)), "uncertainty": doubts[image]} if doubts else None
