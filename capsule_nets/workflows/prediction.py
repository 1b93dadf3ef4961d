"""Segmenting new scans into a folder of masks, with their volumes and a page to review them."""

import hashlib
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from capsule_nets import __version__
from capsule_nets.analysis.review import review_files, review_of
from capsule_nets.inference.segmenter import Segmentation, Segmenter
from capsule_nets.runs.stored import Run, read_record
from capsule_nets.settings import PredictSettings
from capsule_nets.training.data import layout_of
from capsule_nets.training.processes import on_rank_zero
from capsule_nets.workflows.commands import Overlays, call
from capsule_nets.workflows.models import load_models, model_settings
from capsule_transforms.datasets.cases import Case, find_inputs
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io.files import read_json, suffix_of, write_json
from capsule_transforms.io.images import digest
from capsule_transforms.io.masks import MASK_SUFFIX, PROBABILITY_SUFFIX, mask_files, nifti_bytes
from capsule_transforms.io.outputs import OutputFolder
from capsule_transforms.io.scans import Scan

logger = logging.getLogger(__name__)
RECORDS = ".capsule-nets-scans"


def predict(model: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Write a mask for each scan in ``dataset_dir``. A bad file does not stop the others, but is raised at the end.

    Args:
        model: a run, a bundle, or a pretrained model's name.
        options: the fields of :class:`capsule_nets.settings.PredictSettings`.
    """
    return call(
        lambda given: on_rank_zero(run_prediction, model_settings(PredictSettings, given)),
        model,
        "inference.json",
        recipe,
        options,
    )


def short_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class MaskFolder(OutputFolder):
    """Keeps a record of each scan, so that a later command segments only what is missing or changed."""

    def __init__(self, path: Path, job: str) -> None:
        super().__init__(path)
        self.job = job  # A digest of the model and the options.

    def record_path(self, case: Case) -> Path:
        return self.path / RECORDS / f"{short_digest(case.name)}.json"

    def stamp(self, case: Case) -> str:
        """Digest what a case's outputs depend on. A header or a DICOM file stands for the files beside it too."""
        files = set(case.images)
        for path in case.images:
            if path.is_dir() or suffix_of(path) in ("", ".hdr", ".hdr.gz", ".img", ".img.gz", ".mhd", ".nhdr"):
                files.update((path if path.is_dir() else path.parent).glob("[!.]*"))
        states = [(os.path.realpath(path), path.stat()) for path in sorted(files) if path.is_file()]
        return short_digest(
            self.job, [(path, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for path, state in states]
        )

    def is_current(self, case: Case) -> bool:
        self.catch_up()
        record = read_json(path) if (path := self.record_path(case)).is_file() else {}
        return record.get("stamp") == self.stamp(case) and all(self.sources_of(n) is not None for n in record["files"])

    def save(self, case: Case, stamp: str, scan: Scan, found: Segmentation) -> None:
        plan = found.plan
        contents = {} if found.probabilities is None else {PROBABILITY_SUFFIX: nifti_bytes(found.probabilities, scan)}
        contents |= mask_files(scan, found.classes, plan.values, plan.analyze_suffix)
        named = {case.name + suffix: content for suffix, content in contents.items()}
        # A scan is the same one if its place or its voxels are.
        sources = [short_digest([os.path.realpath(path) for path in case.images]), digest(scan.voxels)]
        self.write(named, sources)
        if found.probabilities is None:  # Those of an earlier command would not match this mask.
            self.remove(case.name + PROBABILITY_SUFFIX)
        write_json(self.record_path(case), {"stamp": stamp, "files": list(named)} | review_of(case.name, scan, found))

    def write_review(self) -> list[dict]:
        with self.locked():
            records = [read_json(path) for path in (self.path / RECORDS).glob("[!.]*.json")]
            records = [each for each in records if (self.path / (each["scan"] + MASK_SUFFIX)).is_file()]
            self.write(review_files(records) if records else {})
        return records


def segment_all(cases: list[Case], segmenter: Segmenter, masks: MaskFolder, keep: bool, problems: Problems) -> int:
    """Segment the cases, while a thread reads the next one and writes the last. Return how many were written."""

    def read(case: Case) -> tuple[str, Scan]:
        return masks.stamp(case), segmenter.read(*case.images)

    writes: list[tuple[Case, Future]] = []
    with ThreadPoolExecutor(1) as thread:
        reads = [thread.submit(read, case) for case in cases[:1]]
        for index, case in enumerate(tqdm(cases, "Segmenting", unit="scan", delay=2)):
            reading, reads = reads[0], [thread.submit(read, following) for following in cases[index + 1 : index + 2]]
            with problems.collected(case.images[0]):
                stamp, scan = reading.result()
                found = segmenter.segment(scan, probabilities=keep)
                writes.append((case, thread.submit(masks.save, case, stamp, scan, found)))
                if keep:  # Two scans' probabilities might not fit in memory.
                    writes[-1][1].exception()
    for case, write in writes:
        with problems.collected(case.images[0]):
            write.result()
    return sum(write.exception() is None for _, write in writes)


def run_prediction(settings: PredictSettings) -> Run:
    if not settings.dataset_dir:
        raise InputError("No data was given. Set --dataset_dir.")
    runs, segmenter = load_models(settings)
    if any(read_record(run.path).get("command") == "ship_weights" for run in runs):
        logger.info("These are the bundle's pretrained weights; its docs/README.md says which scans they suit.")
    models = [(run.digest, run.inference, run.stored_plan) for run in runs]
    job = short_digest(__version__, models, settings.as_json(), str(segmenter.models[0].hardware.bf16))
    masks, problems = MaskFolder(settings.output_dir or Path("masks"), job), Problems()
    cases = find_inputs(settings.dataset_dir, layout_of(settings, segmenter.plan), problems)
    left = []
    for case in cases:
        with problems.collected(case.images[0]):
            left += [] if masks.is_current(case) else [case]
    done = segment_all(left, segmenter, masks, settings.probabilities, problems)
    if (masks.path / RECORDS).is_dir():
        with problems.collected():
            names = {case.name for case in cases}
            for record in (each for each in masks.write_review() if each["warning"] and each["scan"] in names):
                logger.warning("Check %s: %s.", record["scan"], record["warning"])
    outcome = f"Wrote {done} mask{'s' * (done != 1)} to {masks.path}."
    outcome += f" {len(cases) - len(left)} were there already." * (len(left) < len(cases))
    problems.raise_if_any(outcome)
    print(f"{outcome} Review them in {masks.path / 'scans.html'}.", flush=True)
    return Run(masks.path)
