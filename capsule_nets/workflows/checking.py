"""Everything about a training but the training: the data's problems, its people and folds, the plan and its cost."""

import time
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch

from capsule_nets.analysis.outlines import View, draw, outlined_views
from capsule_nets.analysis.pages import aligned, legend_of, page
from capsule_nets.hardware import Hardware
from capsule_nets.runs.stored import Run
from capsule_nets.settings import TrainSettings
from capsule_nets.training.data import Split, TrainingData
from capsule_nets.training.orienting import frame_steps, seconds_a_frame_step
from capsule_nets.training.planner import class_counts, plan_rows
from capsule_nets.training.recipe import Recipe
from capsule_nets.training.teacher import LABELLING_SHARE
from capsule_nets.training.trainer import class_indices
from capsule_nets.workflows.commands import Overlays, call
from capsule_nets.workflows.training import checked_data, training_settings
from capsule_transforms.augmentation.prepared import Prepared
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.io.files import json_text
from capsule_transforms.io.images import read_image
from capsule_transforms.io.labels import read_classes
from capsule_transforms.io.outputs import OutputFolder

SHOWN_CASES, SHOWN_PATCHES = 3, 12
REPORT_SECONDS = 3
FORWARD_OF_A_STEP, WINDOW_OVERLAP = 0.3, 1.8  # For a rough time of scoring.
REPORT_BYTES, SCORING_BYTES_A_VOXEL = 1e8, 16


def check(bundle: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> dict:
    """Read the data as :func:`train` would, and print and return what it would do. The page goes to ``output_dir``."""

    def command(given: Any) -> dict:
        given.entries["output_dir"] = given.entries.get("output_dir") or Path("check")
        return run_check(training_settings(given))

    return call(command, bundle, "train.yaml", recipe, options)


def class_rows(data: TrainingData) -> list[list[str]]:
    counts = np.array([class_counts([each], data.meaning) for each in data.labelled])
    shares, cases = counts.sum(0) / counts.sum(), np.count_nonzero(counts, 0)
    rows = zip(data.meaning["labels"].items(), shares, cases)
    return [["Class", "Value", "Share", "Cases"], *([n, str(v), f"{share:.2%}", str(k)] for (v, n), share, k in rows)]


def case_views(each: Fingerprint, recipe: Recipe) -> tuple[str, list[View]]:
    plan, scan = recipe.plan, read_image(each.case.images, len(recipe.plan.channels), quiet=True)
    assert each.case.label
    return each.case.name, outlined_views(
        scan, read_classes(each.case.label, scan, plan.labels, plan.label_aliases), 420
    )


def patch_views(recipe: Recipe, prepared: list[Prepared]) -> list[View]:
    """Draw the middle slice of the first patches that a training would see."""
    plan, patches, views = recipe.plan, recipe.patches(prepared), list[View]()
    first, colours = plan.slices // 2 * len(plan.channels), 3 if plan.modality == "colour" else 1
    for batch in map(patches, range(-(-SHOWN_PATCHES // plan.batch_size))):
        for image, label in zip(batch["image"].cpu(), class_indices(batch["label"]).to("cpu", torch.uint8)):
            if plan.slice_axis is None:
                image, label = (each[..., each.shape[-1] // 2] for each in (image, label))
            rows = slice(None, None, 1 if plan.pictures else -1)
            pixels, classes = image[first : first + colours].numpy().T[rows], label[0].numpy().T[rows].copy()
            size = 240 * np.array(classes.shape[::-1]) // max(classes.shape)
            views.append(View("", draw(pixels, tuple(size.tolist()), classes)))
    return views[:SHOWN_PATCHES]


def estimate(recipe: Recipe, split: Split, prepared: list[Prepared], preparing: float, case_bytes: float) -> dict:
    """Estimate a fold's cost from some real steps, and from the seconds and bytes of preparing a case."""
    settings, plan, step = recipe.settings, recipe.plan, recipe.seconds_a_step(prepared)
    batch = plan.batch_size * np.prod(plan.patch_size)
    scoring = 3 * preparing + step * FORWARD_OF_A_STEP * WINDOW_OVERLAP * recipe.swept_voxels(split.training) / batch
    validations = plan.max_steps // settings.val_interval if settings.val_interval else 0
    seconds = preparing * len(split.training) + step * (plan.max_steps + settings.pretrain_steps / 2) + REPORT_SECONDS
    if settings.unlabelled_share and split.unlabelled:
        seconds += preparing * len(split.unlabelled) + LABELLING_SHARE * step * plan.max_steps
    seconds += seconds_a_frame_step(recipe, prepared) * frame_steps(plan.max_steps)
    seconds += scoring * (len(split.held_out) + validations * len(split.validation))
    kept = min(case_bytes * len(split.training), settings.memory_gb * 1e9) - case_bytes * len(prepared)
    largest = max(np.prod(each.shape) for each in split.training) * len(plan.channels)
    memory = psutil.Process().memory_info().rss + max(kept, 0) + SCORING_BYTES_A_VOXEL * largest + REPORT_BYTES
    return {"seconds_a_step": step, "seconds": float(seconds), "memory_gb": float(memory / 1e9)}


def run_check(settings: TrainSettings) -> dict:
    assert settings.output_dir
    folder, started = OutputFolder(settings.output_dir), time.monotonic()
    folder.check(["check.html", "check.json"])
    hardware, data = Hardware.choose(settings.device, settings.precision), checked_data(settings)
    reading, split = time.monotonic() - started, data.split(settings.fold)
    recipe = Recipe.planned(
        data, split.available, hardware, Run(settings.start_from).plan if settings.start_from else None
    )
    recipe.model_config()
    sample = split.training[:: max(len(split.training) // SHOWN_CASES, 1)][:SHOWN_CASES]
    with TemporaryDirectory() as spill:
        store, started = recipe.store(Path(spill, "prepared")), time.monotonic()
        prepared = recipe.prepare(sample, store)
        cost = estimate(
            recipe, split, prepared, (time.monotonic() - started) / len(sample), store.used_bytes / len(sample)
        )
        patches = patch_views(recipe, prepared)
    minutes = settings.minutes or (reading + cost.pop("seconds")) / 60
    folds = [] if settings.fold == "all" else data.folds
    by_name = {each.case.name: each for each in data.labelled}
    fold_rows = [[str(k), data.head_count([by_name[name] for name in names])] for k, names in enumerate(folds)]
    tables = [class_rows(data), *[[["Fold", "Holds out"], *fold_rows]] * bool(folds), plan_rows(recipe.plan)]
    headline = f"{data.head_count(data.labelled)}, with no problems."
    expected = f"Expect about {minutes:.1f} minutes a fold and {cost['memory_gb']:.1f} GB of memory, on {hardware}."
    found = {"cases": len(data.labelled), "people": len(set(data.subjects.values())), "subjects": data.subjects}
    found |= {"folds": folds, "plan": recipe.plan.as_json(), "minutes": minutes, "memory_gb": cost["memory_gb"]}
    values = {"headline": headline, "expected": expected, "tables": tables, "patches": patches}
    people = [
        ["Case", "Person", "Fold"],
        *([n, data.subjects[n], str(k)] for k, names in enumerate(folds) for n in names),
    ]
    legend, cases = legend_of(list(recipe.plan.labels.values())[1:]), [case_views(each, recipe) for each in sample]
    shown = page("check.html", legend=legend, cases=cases, people=people, **values)
    folder.write({"check.html": shown, "check.json": json_text(found)})
    print(
        "\n\n".join(["", *map(aligned, tables), f"{headline} {expected}\nSee {folder.path / 'check.html'}"])[1:],
        flush=True,
    )
    return found
