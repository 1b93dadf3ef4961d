"""The commands that train: one fold, every fold, or a stem from unlabelled scans."""

import logging
import time
from os import PathLike
from pathlib import Path
from typing import Any

from capsule_nets.analysis.report import print_scores
from capsule_nets.analysis.scoring import RESULT_FILES, Results, publish
from capsule_nets.hardware import Hardware
from capsule_nets.runs import migration
from capsule_nets.runs.components import Config, shared_pipeline
from capsule_nets.runs.folder import RunFolder
from capsule_nets.runs.stored import Run, find_model, read_record
from capsule_nets.settings import TrainSettings
from capsule_nets.training.data import TrainingData, create_if_missing
from capsule_nets.training.fold import Fold
from capsule_nets.training.planner import plan_rows
from capsule_nets.training.pretraining import pretrain_stem
from capsule_nets.training.processes import entered_on_rank_zero, from_each, on_rank_zero, rank
from capsule_nets.training.recipe import Recipe
from capsule_nets.workflows.commands import Overlays, call
from capsule_nets.workflows.config import ADDED_KEYS, Given, read_config, validate
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import read_json

logger = logging.getLogger(__name__)
BUNDLE_PARTS = ("configs/*", "docs/*", "models/*.pt", "LICENSE")


def train(bundle: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Train on all but one fold, score that fold, and leave a bundle in ``output_dir``.

    Args:
        bundle: a bundle's folder or name. Without one, this must be the ``run`` of a config.
        recipe: overlays, by path or by a name such as ``best``.
        options: the fields of :class:`capsule_nets.settings.TrainSettings`.
    """
    return call(lambda given: run_training(training_settings(given)), bundle, "train.yaml", recipe, options)


def cross_validate(bundle: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Train each unfinished fold in ``output_dir/fold_N``, and pool their scores. A ``fold`` trains only that one."""
    options = options if bundle is None else {"fold": "all"} | options
    return call(lambda given: run_folds(training_settings(given, "_cv")), bundle, "train.yaml", recipe, options)


def pretrain(bundle: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Learn a stem from a folder of scans. In a labelled data set, the people of ``fold`` are left out."""
    return call(
        lambda given: run_pretraining(training_settings(given, "_pretrained")), bundle, "train.yaml", recipe, options
    )


def recipe_entries(given: Given) -> Config:
    """Lay the given entries over the train.yaml beside them, in today's format."""
    beside = read_config(given.folder / "train.yaml") if (given.folder / "train.yaml").is_file() else {}
    entries = beside | given.entries
    if (plan := given.folder / "plan.json").is_file() and "checksum" not in read_json(plan):
        entries = migration.recipe(entries)
    if entries.pop("plan", None) != beside.get("plan"):
        raise InputError("plan describes the weights beside the config, and a training makes its own. Set the option.")
    entries = {key: None if value == f"@plan::{key}" else value for key, value in entries.items()}
    if start := entries.get("start_from"):
        entries |= {"start_from": (start := find_model(str(start))), "pretrain_steps": 0}
        if entries.get("network_def") == beside.get("network_def"):  # One that the user changed stays, and must fit.
            network = Run(start).inference["network_def"]
            counts = {key: f"@{key}" for key in ("in_channels", "out_channels") if key in network}
            entries |= {"network_def": network | counts, "spatial_dims": Run(start).plan.spatial_dims}
    return entries


def training_settings(given: Given, suffix: str = "") -> TrainSettings:
    def validated(entries: Config) -> TrainSettings:
        return validate(
            TrainSettings, Given(shared_pipeline() | migration.named_schedule(entries) | entries, given.folder)
        )

    settings = validated(entries := recipe_entries(given))
    output = settings.output_dir or Path("runs", settings.bundle_root.resolve().name + suffix)
    loop = settings.train
    if type(epochs := loop.trainer.get("max_epochs")) is not int or epochs < 1:
        raise InputError(f"max_epochs is {epochs!r}. Set it to a whole number above 0; it multiplies the steps.")
    if settings.minutes and settings.max_steps:
        raise InputError("--minutes and max_steps both set the steps. Leave one out, or set it to null.")
    loop.trainer["max_epochs"] = 1
    if "tracking_uri" in settings.runner:  # MONAI adds a handler that would put all folds into one run.
        loop.handlers = [
            each for each in loop.handlers if not isinstance(each, dict) or each.get("_target_") != "MLFlowHandler"
        ]
    steps = {"max_steps": settings.max_steps * epochs} if settings.max_steps else {"effort": settings.effort * epochs}
    settings = settings.model_copy(update=steps | {"output_dir": output})
    if stored := on_rank_zero(migration.resumed_recipe, output, settings.entries()):
        logger.info("%s is from an earlier release, and keeps its stored settings.", output)
        settings = validated(stored | {key: entries[key] for key in entries.keys() & {*ADDED_KEYS, "imports"}})
    return settings


def checked_data(settings: TrainSettings, *, needs_labels: bool = True) -> TrainingData:
    on_rank_zero(create_if_missing, settings)
    start = Run(settings.start_from).plan if settings.start_from else None
    data = TrainingData.check(settings, start, needs_labels=needs_labels)
    if len(set(from_each(data.digest))) > 1:
        raise InputError(f"{settings.dataset_dir} differs between the machines. Give each the same data.")
    if data.labelled:
        logger.info("Found %s.", data.head_count(data.labelled))
    return data


def run_training(settings: TrainSettings) -> Run:
    started, hardware = time.monotonic(), Hardware.choose(settings.device, settings.precision)
    assert settings.output_dir
    on_rank_zero(RunFolder(settings.output_dir, "train", settings.as_json()).record)  # Before the slow checks.
    Fold(checked_data(settings), settings.fold, settings.output_dir, hardware).train(started)
    return on_rank_zero(print_scores, Run(settings.output_dir))


def run_folds(settings: TrainSettings) -> Run:
    hardware = Hardware.choose(settings.device, settings.precision)
    assert settings.output_dir
    top = RunFolder(settings.output_dir, "cross_validate", settings.as_json() | {"fold": "all"})
    on_rank_zero(top.record)
    data = checked_data(settings)
    numbers = range(len(data.folds)) if settings.fold == "all" else [int(settings.fold)]
    folds = [Fold(data, number, top.path / f"fold_{number}", hardware) for number in numbers]
    if settings.fold != "all":
        folds[0].train(time.monotonic())
        return on_rank_zero(print_scores, Run(folds[0].path))

    def check_all() -> None:
        """Whatever would stop a later fold stops the run now."""
        for fold in folds:
            fold.folder.record()
            fold.given_stem()
        if not top.record():
            top.check([*RESULT_FILES, "folds.json", "LICENSE", "docs/README.md"])

    with entered_on_rank_zero(top.held()):
        on_rank_zero(check_all)
        for fold in folds:
            fold.train(time.monotonic())
        on_rank_zero(pool_folds, top, folds)
    return on_rank_zero(print_scores, Run(top.path))


def pool_folds(top: RunFolder, folds: list[Fold]) -> None:
    """Make the top folder a bundle of fold 0's model, with the scores of all. ``ensemble`` uses every fold's model."""
    first, data = folds[0], folds[0].data
    seen = {key: value for key, value in read_record(first.path).items() if key.startswith("seen")}
    top.claim(first.inputs_digest(), **seen)
    if top.is_finished and Run(top.path).weights.is_file():
        return
    parts = [path for pattern in (*BUNDLE_PARTS, "folds.json") for path in first.path.glob(pattern)]
    top.write({path.relative_to(first.path).as_posix(): path.read_bytes() for path in parts})
    results = Results(data.subjects, data.settings.tolerance)
    for fold in folds:
        fold.add_results(results)
    runs = [Run(fold.path).metrics["run"] for fold in folds]
    by_name = {name: [run.get(name) for run in runs] for name in runs[0]}
    about = {name: values[0] if len(set(values)) == 1 else values for name, values in by_name.items()}
    plan = Run(first.path).plan
    top.finish(publish(top, results, plan, about, plan_rows(plan)))


def run_pretraining(settings: TrainSettings) -> Run:
    hardware = Hardware.choose(settings.device, settings.precision)
    assert settings.output_dir
    folder = RunFolder(settings.output_dir, "pretrain", settings.as_json())
    on_rank_zero(folder.record)
    data = checked_data(settings, needs_labels=False)
    split = data.split(settings.fold)
    pretrain_stem(
        Recipe.planned(data, split.available or split.images, hardware, None), split.images, folder, data.digest()
    )
    if rank() == 0:
        print(f"\nDone. To start from these weights, train with --pretrained {folder.path}", flush=True)
    return Run(folder.path)
