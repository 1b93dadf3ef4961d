"""Run folders of formats 1 and 2, and their configs, in the terms of format 3. Nothing on disk is changed."""

import math
from dataclasses import replace
from pathlib import Path

from monai.bundle import ConfigParser
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from capsule_nets.runs.components import Config, shared_pipeline, spelled_out
from capsule_nets.runs.plan import Plan
from capsule_nets.settings import FREE_KEYS
from capsule_transforms.datasets.cases import Case
from capsule_transforms.datasets.people import people_of, person_digests
from capsule_transforms.io.files import read_json

CHOICES = ("fold", "folds", "split", "seed", "held_out", "labelled_cases", "max_steps", "minutes", "patch_size")
SCHEDULES = {
    "one_cycle": {"_target_": "capsule_nets.workflows.one_cycle", "optimizer": "@optimizer", "steps": "@max_steps"},
    "on_plateau": {
        "_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "optimizer": "@optimizer",
        "mode": "max",
        "factor": 0.05,
        "patience": "$50000 // max(@val_interval, 1)",
    },
}


def one_cycle(optimizer: Optimizer, steps: int, warm_up: float = 0.1) -> LambdaLR:
    """The schedule that those formats name: up in a line, then down along a cosine."""

    def factor(step: int) -> float:
        rising = (step + 1) / max(warm_up * steps, 1)
        return min(rising, 0.5 + 0.5 * math.cos(math.pi * max(step / steps - warm_up, 0) / (1 - warm_up)))

    return LambdaLR(optimizer, factor)


def plan(stored: dict, config: Config) -> Plan:
    old = Plan.from_json(stored)
    stretch = config["inferer"].get("stretch", 1.5)
    return replace(old, keep_axis=old.slice_axis, stretch=stretch, spacing_range=[old.spacing, old.spacing])


def inference(stored: Config, plan: Plan) -> Config:
    """Give the stored network and inferer the lists of transforms that their plan stood for."""
    parser = ConfigParser(shared_pipeline() | {"plan": plan.for_config()})
    return stored | {key: spelled_out(parser, key) for key in ("preprocessing", "postprocessing")}


def recipe(entries: Config) -> Config:
    """Read a training config of those releases, which planned nothing and augmented only what it listed."""
    plain = {"planner": False, "augment": 0, "pose": None, "augmentation": None, "lr_scheduler": "@one_cycle"}
    # The channel counts were those of the weights beside the config.
    migrated = plain | entries | dict.fromkeys(("in_channels", "out_channels"))
    migrated = {k: value for k, value in migrated.items() if k not in SCHEDULES or migrated["lr_scheduler"] == f"@{k}"}
    if migrated.get("spatial_dims", 3) == 3:
        return migrated | {"spatial_dims": 3, "slices": None, "slice_axis": None}
    return {"slices": 1} | migrated


def named_schedule(entries: Config) -> Config:
    """Define the schedule that a config or overlay of those releases refers to."""
    return {name: entry for name, entry in SCHEDULES.items() if entries.get("lr_scheduler") == f"@{name}"}


def resumed_recipe(folder: Path, entries: Config) -> Config | None:
    """Return the stored settings, if ``folder`` holds a training of those formats. Today's defaults would differ."""
    for run in (folder, *sorted(folder.glob("fold_*"))):
        record = read_json(run / "run.json") if (run / "run.json").is_file() else None
        has_work = any((run / name).exists() for name in ("checkpoint.pt", "models", "pretraining"))
        if has_work and isinstance(record, dict) and record.get("format_version") in (1, 2):
            stored = recipe(record["settings"])
            # These say what the user wants, so the folder refuses them if they differ.
            stored |= {key: entries[key] for key in (*CHOICES, *FREE_KEYS) if entries.get(key) is not None}
            if entries["network_def"].get("_target_") != stored["network_def"]["_target_"] and not entries.get(
                "start_from"
            ):
                stored["network_def"] = entries["network_def"]
            folds = next((path for path in (run / "folds.json", *folder.glob("*/folds.json")) if path.is_file()), None)
            if folds and stored["split"] == "subject":  # People are told apart otherwise now.
                stored["split"] = str(folds)
            return stored | dict.fromkeys(("in_channels", "out_channels"))
    return None


def seen_people(folder: Path, record: dict) -> set[str]:
    """Those formats stored no people, but the folds name the training cases."""
    settings = record.get("settings", {})
    if not (folder / "folds.json").is_file() or record["format_version"] > 2:
        return set()
    scored = settings.get("fold") if isinstance(settings.get("fold"), int) else 0
    names = [name for k, fold in enumerate(read_json(folder / "folds.json")) if k != scored for name in fold]
    return person_digests(people_of([Case(name, ()) for name in names], settings.get("subject_pattern")).values())
