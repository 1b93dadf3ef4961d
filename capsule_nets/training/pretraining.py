"""Self-supervised pre-training of a network's stem, on scans that the scored fold has nothing to do with."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from capsule_nets.analysis.report import report_page
from capsule_nets.runs.components import shared_pipeline
from capsule_nets.runs.folder import RunFolder
from capsule_nets.runs.tensors import load_tensors, tensor_bytes, weights_of
from capsule_nets.training.fitting import Fitting, unfinished
from capsule_nets.training.processes import on_rank_zero, spill_folder
from capsule_nets.training.recipe import Recipe
from capsule_nets.training.tracking import log_scores
from capsule_nets.training.trainer import Trainer, seeded
from capsule_transforms.augmentation.views import view_pairs
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.errors import InputError

logger = logging.getLogger(__name__)
STEM_FILE = "models/stem.pt"


def pretrain_stem(recipe: Recipe, scans: Sequence[Fingerprint], folder: RunFolder, inputs: str) -> None:
    """Write ``models/stem.pt`` into the folder, unless it is there. ``inputs`` is a digest of the data."""
    settings = recipe.settings
    network = seeded(recipe.parser(), "network_def")
    if not hasattr(network, "pretext") or not settings.pretext_loss or not settings.pretrain_steps:
        raise InputError(
            "Pre-training needs SS3DCapsNet, a pretext_loss and pretrain_steps. Use ss_3dcapsnet's configs."
        )
    task = {"network_def": network.pretext(), "loss": "@pretext_loss", "max_steps": settings.pretrain_steps}
    schedule = {"lr_scheduler": shared_pipeline()["lr_scheduler"]} if settings.val_interval else {}
    trainer = Trainer(recipe.parser(**task, **schedule, val_interval=0, early_stop=0), recipe.hardware)

    def finish() -> None:
        summary: dict = {"mean_dice": None, "dice": {}, "run": {"scans": len(scans)} | progress.summary()}
        stem = tensor_bytes({"stem": weights_of(network.stem), "seen": [each.image_digest for each in scans]})
        folder.write({STEM_FILE: stem, "report.html": report_page(summary, histories={"stem": progress.history})})
        log_scores(settings, folder.path, summary)
        folder.finish(summary)

    def batches(step: int) -> tuple[Tensor, Tensor]:
        clean = patches(step)["image"]
        return view_pairs(clean), clean

    with unfinished(folder, inputs, [STEM_FILE, "report.html"]) as is_to_do, spill_folder(folder.spill) as spill:
        if is_to_do:
            logger.info("Pre-training on %d scans.", len(scans))
            prepared = recipe.prepare(scans, recipe.store(spill), with_labels=False)
            patches = recipe.patches(prepared, augmentation=None)  # The views take its place.
            progress = Fitting(trainer, settings, folder).fit(batches)
            on_rank_zero(finish)


def load_stem(given: Path) -> tuple[dict, Path]:
    """Read a pre-training's folder or file."""
    stored = load_tensors(path := given / STEM_FILE if given.is_dir() else given)
    if not {"stem", "seen"} <= stored.keys():
        raise InputError(f"{path} is not from pretrain.yaml. Set --pretrained to the folder of such a run.")
    return stored, path
