"""Training one fold, and cross-validating over all of them."""

import logging
import time
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from capsule_nets.workflows import team
from capsule_nets.workflows.bundle import write_bundle
from capsule_nets.workflows.config import Settings, build, entry_point, parser_for, spelled_out
from capsule_nets.workflows.engine import Training
from capsule_nets.workflows.hardware import Hardware
from capsule_nets.workflows.pretraining import load_stem, pretrain_fold, pretraining_scans, stem_file
from capsule_nets.workflows.recipe import checked_inferer, make_patches, recipe_parser, training_settings
from capsule_nets.workflows.run_folder import RunFolder, load_tensors, load_weights, read_record
from capsule_nets.workflows.scoring import Results, gather, publish, score_cases, show, validation_dice
from capsule_nets.workflows.segmenter import Model, Segmenter, stored_settings
from capsule_nets.workflows.study import Study, file_digest, layout_of, open_data_set
from capsule_transforms.errors import InputError
from capsule_transforms.files import read_json, write_json
from capsule_transforms.folds import few_of, set_aside
from capsule_transforms.survey import Facts

logger = logging.getLogger(__name__)


def pretrains(settings: Settings) -> bool:
    return bool(settings["pretrain_steps"] and not settings["pretrained"])


def given_stem(study: Study, held_out: list[Facts]) -> dict | None:
    if not (path := study.settings["pretrained"]):
        return None
    stem = load_stem(stem_file(path))
    if seen := study.off_limits(held_out) & set(stem["seen"]):
        raise InputError(
            f"{path} was pre-trained on {len(seen)} scans of the held-out people, so the score would not be fair. "
            "Leave out --pretrained, and each fold pre-trains without them."
        )
    return stem


def inputs_digest(study: Study) -> str:
    stem, start = study.settings["pretrained"], study.settings["start_from"]
    weights = [file_digest(Path(start, "models/model.pt"))] if start else []
    return study.digest(stem and file_digest(stem_file(stem)), *weights)


def load_given_weights(study: Study, network: nn.Module, held_out: list[Facts]) -> set[str]:
    """Returns the scans that those weights have seen."""
    seen: set[str] = set()
    if start := study.settings["start_from"]:
        load_weights(network, load_tensors(path := Path(start, "models/model.pt")), path)
        seen.update(read_record(Path(start)).get("seen", ()))
    if stem := given_stem(study, held_out):
        load_weights(getattr(network, "stem", network), stem["stem"], stem_file(study.settings["pretrained"]))
        seen.update(stem["seen"])
    return seen


def train_fold(study: Study, hardware: Hardware, folder: RunFolder) -> None:
    """Call under the folder's lock."""
    started, settings = time.monotonic(), study.settings
    fold = settings["fold"]
    pool, held_out = study.split(fold)
    available = few_of(pool, settings["labelled_cases"], settings["seed"], settings["subject_pattern"])
    training, validation = (
        set_aside(available, settings["subject_pattern"]) if settings["val_interval"] else (available, [])
    )
    plan = study.plan(available)
    parser = recipe_parser(study, training, plan)
    fitting = Training(parser, hardware, folder)
    network = fitting.network
    inferer = checked_inferer(network, plan, hardware, settings["stretch"])
    if settings["start_from"]:
        inferer = stored_settings(Path(settings["start_from"]))["inferer"]
    inference = {"network_def": spelled_out(parser, "network_def"), "inferer": inferer}
    build(parser, "augmentation"), build(parser, "pose")
    seen = {each.image_digest for each in available} | load_given_weights(study, network, held_out)
    if pretrains(settings):
        seen |= {each.image_digest for each in pretraining_scans(study, fold)}
    folder.claim(inputs_digest(study), seen=sorted(seen))
    if folder.is_finished:
        logger.info("%s is already finished.", folder.path)
        return
    if held_out:
        team.once(write_json)(folder.path / "folds.json", study.folds)
    if pretrains(settings):
        pretraining = RunFolder(folder.path / "pretraining", "pretrain", settings)
        with pretraining.locked():
            pretrain_fold(study, fold, hardware, pretraining)
        source = stem_file(pretraining.path)
        load_weights(network.get_submodule("stem"), load_stem(source)["stem"], source)

    about = {
        "network": type(network).__name__,
        "parameters": sum(each.numel() for each in network.parameters()),
        "training cases": len(training),
        "split": "fixed" if settings["held_out"] else settings["split"],
        "fold": fold,
        "patch": " × ".join(map(str, plan.patch_size)),
        "hardware": str(hardware) + (f", in each of {team.size()} processes" if team.size() > 1 else ""),
    }
    logger.info(", ".join(f"{name}: {value}" for name, value in about.items()))
    patches = make_patches(parser, training, plan, hardware, folder.spill)

    def batches(step: int) -> tuple[Tensor, Tensor]:
        batch = patches(step)
        return batch["image"], batch["label"]

    segmenter = Segmenter([Model(network, plan, build(parser_for(settings | inference), "inferer"), hardware)])
    validate = partial(validation_dice, [each.case for each in validation], segmenter) if validation else None
    progress = fitting.fit(batches, validate)
    write_bundle(folder.path, settings, inference, plan, network)
    team.once(write_json)(folder.path / "history.json", progress.history)
    score_cases([each.case for each in held_out], segmenter, folder.path)
    results = Results()
    add_fold(results, held_out, fold, folder.path)
    about |= {"steps": progress.step, "training seconds": round(progress.seconds, 1)}
    publish(folder, results, [each.case for each in held_out], plan, about)
    logger.info("%s took %.0f s.", folder.path, time.monotonic() - started)


@team.once
def add_fold(results: Results, held_out: list[Facts], fold: int | str, folder: Path) -> None:
    gather(results, [each.case for each in held_out], folder)
    seen = set(read_record(folder)["seen"])
    results.seen += [each.case.name for each in held_out if each.image_digest in seen]
    results.folds |= {each.case.name: int(fold) for each in held_out}
    results.histories[f"fold {fold}"] = read_json(folder / "history.json")


@entry_point
def train(given: Settings, config_folder: Path) -> None:
    """Train on all but one fold, score that fold, and leave a bundle in ``output_dir``."""
    settings, hardware = training_settings(given, config_folder)
    folder = RunFolder(Path(settings["output_dir"]), "train", settings)
    data = open_data_set(settings, layout_of(settings))
    with folder.locked():
        train_fold(Study.check(settings, data, with_unlabelled=bool(settings["pretrain_steps"])), hardware, folder)
    show(folder.path)


@entry_point
def cross_validate(given: Settings, config_folder: Path) -> None:
    """Train each unfinished fold in ``output_dir/fold_N``, and pool their scores. ``--fold N`` trains only that one."""
    settings, hardware = training_settings(given, config_folder, "_cv")
    top = RunFolder(Path(settings["output_dir"]), "cross_validate", settings | {"fold": "all"})
    data = open_data_set(settings, layout_of(settings))
    check = partial(Study.check, settings, data, with_unlabelled=bool(settings["pretrain_steps"]))

    def fold_folder(fold: int) -> RunFolder:
        return RunFolder(top.path / f"fold_{fold}", "train", settings | {"fold": fold})

    def run_fold(study: Study, fold: int) -> None:
        study.settings = settings | {"fold": fold}
        with (folder := fold_folder(fold)).locked():
            train_fold(study, hardware, folder)

    if settings["fold"] != "all":
        run_fold(check(), settings["fold"])
        show(fold_folder(settings["fold"]).path)
        return
    with top.locked():
        study, results = check(), Results()
        folds = range(len(study.folds))
        for fold in folds:  # Whatever would stop a later fold stops the run now.
            fold_folder(fold)
            given_stem(study, study.split(fold)[1])
        for fold in folds:
            run_fold(study, fold)
            if fold == 0:
                top.claim(inputs_digest(study), seen=team.once(read_record)(top.path / "fold_0")["seen"])
            add_fold(results, study.split(fold)[1], fold, top.path / f"fold_{fold}")
        if not top.is_finished:
            publish_folds(top, study, results, hardware)
    show(top.path)


@team.once
def publish_folds(top: RunFolder, study: Study, results: Results, hardware: Hardware) -> None:
    """The top folder is a bundle too. It holds fold 0's model, and ``--ensemble true`` uses every fold's."""
    first = top.path / "fold_0"
    model, stored = Model.load(first, hardware), stored_settings(first)
    inference = {key: stored[key] for key in ("network_def", "inferer")}
    write_bundle(top.path, study.settings | {"fold": 0}, inference, model.plan, model.network)
    write_json(top.path / "folds.json", study.folds)
    runs = [read_json(top.path / f"fold_{fold}/metrics.json")["run"] for fold in range(len(study.folds))]
    by_name = {name: [run[name] for run in runs] for name in runs[0]}
    about = {name: values[0] if len(set(values)) == 1 else values for name, values in by_name.items()}
    publish(top, results, [each.case for each in study.labelled], model.plan, about)
