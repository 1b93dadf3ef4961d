"""Training the capsule that gives a scan's frame. The training scans, as they lie, define upright."""

import math
from collections.abc import Sequence
from pathlib import Path

from capsule_nets.runs.components import shared_pipeline
from capsule_nets.runs.folder import RunFolder
from capsule_nets.runs.stored import FRAME_FILE
from capsule_nets.runs.tensors import tensor_bytes, weights_of
from capsule_nets.training.fitting import Fitting, unfinished
from capsule_nets.training.processes import on_rank_zero
from capsule_nets.training.recipe import REHEARSAL_STEPS, Recipe
from capsule_nets.training.trainer import Trainer
from capsule_transforms import RandomArtifact
from capsule_transforms.augmentation.frames import TurnedViews, shrunk
from capsule_transforms.augmentation.prepared import Prepared, opened

STEPS_A_STEP, MOST_STEPS = 4, 1000  # For each of the segmenting network's steps, and in all.
OPTIMIZER = {"_target_": "capsule_nets.Soap", "lr": 0.008, "weight_decay": 0.1, "refresh": 30}


def frame_steps(main_steps: float) -> int:
    return math.ceil(min(STEPS_A_STEP * main_steps, MOST_STEPS))


def frame_trainer(recipe: Recipe, steps: int) -> Trainer:
    task = {
        "network_def": recipe.parser()["inferer::orienter::network"],
        "loss": {"_target_": "capsule_nets.FrameLoss"},
        "optimizer": OPTIMIZER | {"params": "$@network_def.parameters()"},
        "lr_scheduler": shared_pipeline()["lr_scheduler"],
    }
    return Trainer(recipe.parser(**task, max_steps=steps, val_interval=0, early_stop=0), recipe.hardware)


def turned_views(recipe: Recipe, cases: Sequence[Prepared]) -> TurnedViews:
    plan = recipe.plan
    assert plan.frame_side
    scans = [shrunk(opened(each.image).to(recipe.hardware.device), plan.spacing, plan.frame_side) for each in cases]
    changes = RandomArtifact(shares={"shading": 0.15, "noise": 0.1}, contrast=0.25)
    return TurnedViews(scans=scans, seed=recipe.settings.seed, augmentation=changes)


def seconds_a_frame_step(recipe: Recipe, cases: Sequence[Prepared]) -> float:
    if not recipe.plan.frame_side or recipe.keeps_frame:
        return 0.0
    return frame_trainer(recipe, REHEARSAL_STEPS).seconds_a_step(turned_views(recipe, cases[:4]))


def learn_frame(recipe: Recipe, cases: Sequence[Prepared], folder: RunFolder, inputs: str) -> bytes:
    """Return the file of weights, which are trained unless the folder or the fine-tuned run has them."""
    if recipe.keeps_frame:
        return Path(str(recipe.settings.start_from), FRAME_FILE).read_bytes()
    with unfinished(folder, inputs, [FRAME_FILE]) as is_to_do:
        if is_to_do:
            trainer = frame_trainer(recipe, frame_steps(recipe.plan.max_steps))
            progress = Fitting(trainer, recipe.settings, folder).fit(turned_views(recipe, cases))
            on_rank_zero(folder.write, {FRAME_FILE: tensor_bytes(weights_of(trainer.network))})
            on_rank_zero(folder.finish, {"run": progress.summary()})
    return on_rank_zero((folder.path / FRAME_FILE).read_bytes)
