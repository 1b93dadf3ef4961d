"""A page of capsules for each scan."""

from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from capsule_nets.analysis.capsule_pages import page_values
from capsule_nets.analysis.pages import page
from capsule_nets.runs.stored import Run
from capsule_nets.settings import CapsuleSettings
from capsule_nets.training.data import layout_of
from capsule_nets.training.processes import on_rank_zero
from capsule_nets.workflows.commands import Overlays, call
from capsule_nets.workflows.models import load_models, model_settings
from capsule_transforms.datasets.cases import find_inputs
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io.images import digest
from capsule_transforms.io.outputs import OutputFolder


def capsules(model: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Write ``NAME_capsules.html`` for the scan in ``dataset_dir``, or for each one in that folder."""
    return call(
        lambda given: on_rank_zero(draw_pages, model_settings(CapsuleSettings, given)), model, None, recipe, options
    )


def draw_pages(settings: CapsuleSettings) -> Run:
    if not settings.dataset_dir:
        raise InputError("No data was given. Set --dataset_dir.")
    runs, segmenter = load_models(settings)
    if not hasattr(segmenter.models[0].network, "class_layer"):
        raise InputError(f"The network of {runs[0].path} has no capsules. Set --bundle_root to a capsule model.")
    folder, problems = OutputFolder(settings.output_dir or Path("capsules")), Problems()
    cases = find_inputs(settings.dataset_dir, layout_of(settings, segmenter.plan), problems)
    for case in tqdm(cases, "Drawing", unit="scan", delay=2):
        with problems.collected(case.images[0]):
            scan, name = segmenter.read(*case.images), f"{case.name}_capsules.html"
            values = page_values(segmenter, scan, settings.atoms, settings.nudges)
            folder.write({name: page("capsules.html", name=case.name, **values)}, [digest(scan.voxels)])
            tqdm.write(f"Wrote {folder.path / name}")
    problems.raise_if_any("Some pages are missing.")
    return Run(folder.path)
