"""Self-supervised pre-training of a network's stem, on scans that the scored fold has nothing to do with."""

import logging
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from capsule_nets.workflows import team
from capsule_nets.workflows.config import Settings, build, entry_point
from capsule_nets.workflows.engine import Training
from capsule_nets.workflows.hardware import Hardware
from capsule_nets.workflows.recipe import make_patches, recipe_parser, training_settings
from capsule_nets.workflows.report import write_report
from capsule_nets.workflows.run_folder import RunFolder, load_tensors, save_tensors
from capsule_nets.workflows.study import Study, layout_of, open_data_set
from capsule_transforms.errors import InputError
from capsule_transforms.survey import Facts
from capsule_transforms.views import view_pairs

logger = logging.getLogger(__name__)
STEM_FILE = "models/stem.pt"


def pretraining_scans(study: Study, fold: int | str) -> list[Facts]:
    training, held_out = study.split(fold)
    off_limits = study.off_limits(held_out)
    return training + [each for each in study.unlabelled if each.image_digest not in off_limits]


def pretrain_fold(study: Study, fold: int | str, hardware: Hardware, folder: RunFolder) -> None:
    """Call under the folder's lock."""
    settings = study.settings
    training, facts = study.split(fold)[0], pretraining_scans(study, fold)
    plan = study.plan(training or facts)
    network = build(recipe_parser(study, training, plan), "network_def")
    if not hasattr(network, "pretext") or not settings["pretext_loss"] or not settings["pretrain_steps"]:
        raise InputError(
            "Pre-training needs SS3DCapsNet, a pretext_loss and pretrain_steps. Use ss_3dcapsnet's configs."
        )
    task = {"network_def": network.pretext(), "loss": "@pretext_loss", "max_steps": settings["pretrain_steps"]}
    parser = recipe_parser(study, training, plan, **task, lr_scheduler="@one_cycle", val_interval=0, early_stop=0)
    parser["augmentation"] = None  # The views take its place.
    fitting = Training(parser, hardware, folder)
    folder.claim(study.digest())
    if folder.is_finished:
        return
    logger.info("Pre-training on %d scans.", len(facts))
    unlabelled = [replace(each, case=replace(each.case, label=None)) for each in facts]
    patches = make_patches(parser, unlabelled, plan, hardware, folder.spill)

    def batches(step: int) -> tuple[Tensor, Tensor]:
        clean = patches(step)["image"]
        return view_pairs(clean), clean

    progress = fitting.fit(batches)
    weights = {name: tensor.cpu() for name, tensor in network.stem.state_dict().items()}
    save_tensors(folder.path / STEM_FILE, {"stem": weights, "seen": [each.image_digest for each in facts]})
    about = {"scans": len(facts), "steps": progress.step, "training seconds": round(progress.seconds, 1)}
    summary: dict = {"mean_dice": None, "dice": {}, "run": about}
    write_report(folder.path / "report.html", summary, {"pre-training": progress.history}, [], about)
    folder.finish(summary)


@team.once
def stem_file(path: str | Path) -> Path:
    return Path(path, STEM_FILE) if Path(path).is_dir() else Path(path)


@team.once
def load_stem(path: Path) -> dict:
    stored = load_tensors(path)
    if not {"stem", "seen"} <= stored.keys():
        raise InputError(f"{path} is not from pretrain.yaml. Set --pretrained to the folder of such a run.")
    return stored


@entry_point
def pretrain(given: Settings, config_folder: Path) -> None:
    """Learn a stem from a folder of scans. In a labelled data set, the cases of ``fold`` are left out."""
    settings, hardware = training_settings(given, config_folder, "_pretrained")
    folder = RunFolder(Path(settings["output_dir"]), "pretrain", settings)
    data = open_data_set(settings, layout_of(settings), needs_labels=False)
    with folder.locked():
        pretrain_fold(Study.check(settings, data, with_unlabelled=True), settings["fold"], hardware, folder)
    team.once(print)(f"\nDone. To start from these weights, train with --pretrained {folder.path}", flush=True)
