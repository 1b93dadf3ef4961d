"""Using a trained run: segmenting scans, and scoring it on labelled cases."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from capsule_nets.workflows import team
from capsule_nets.workflows.config import DEFAULTS, Settings, defaults, entry_point, settle
from capsule_nets.workflows.hardware import Hardware, reuse_freed_memory
from capsule_nets.workflows.run_folder import RunFolder, folds_of, read_record
from capsule_nets.workflows.scoring import Results, gather, publish, score_cases, show
from capsule_nets.workflows.segmenter import Model, Segmenter, stored_settings
from capsule_nets.workflows.study import (
    check_grids,
    check_same_meaning,
    digest_of,
    file_digest,
    input_layout,
    open_data_set,
)
from capsule_transforms.datasets import DataSet
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.files import read_json
from capsule_transforms.inputs import find_inputs
from capsule_transforms.masks import MaskFolder
from capsule_transforms.plan import Plan
from capsule_transforms.survey import Facts, check_labels, survey

logger = logging.getLogger(__name__)
MODEL_KEYS = ("network_def", "inferer", "overlap")


def load_runs(given: Settings, config_folder: Path, *sections: str) -> tuple[Settings, list[Path], Segmenter]:
    if "optimizer" in given:  # MONAI's habit is train.yaml, then evaluate.yaml. The run knows its own network.
        given = {key: value for key, value in given.items() if key not in DEFAULTS["training"]}
    known = defaults("common", "data", "inference", "standard", *sections)
    root = Path(settle(given, known, config_folder)["bundle_root"])
    if (config_folder / "plan.json").is_file():  # The model beside the config may be another than the one in root.
        beside = read_json(config_folder / "inference.json")
        given = {key: value for key, value in given.items() if key not in MODEL_KEYS or value != beside.get(key)}
    for key in ("preprocessing", "postprocessing", "dataset"):
        if given.get(key, known[key]) != known[key]:
            raise InputError(f"{key} is changed, but only the evaluator reads it. Run it with --run_id run_evaluator.")
    model = {key: value for key, value in stored_settings(root).items() if key != "output_dir"}
    settings = settle(model | given, known, config_folder)
    reuse_freed_memory()
    hardware = Hardware.choose(settings["device"], settings["precision"])
    if not settings["ensemble"]:
        return settings, [root], Segmenter([Model.load(root, hardware, settings)])
    if isinstance(settings["ensemble"], list):
        runs = [Path(str(run)) for run in settings["ensemble"]]
    elif not (runs := folds_of(root)):
        raise InputError(f"{root} has no folds. Give a cross-validation's folder, or --ensemble \"['RUN', 'RUN']\".")
    return settings, runs, Segmenter([Model.load(run, hardware, {"overlap": settings["overlap"]}) for run in runs])


@entry_point
@team.once
def predict(given: Settings, config_folder: Path) -> None:
    """Write a mask for each scan. A bad file does not stop the others, but is listed, and the exit status is 1."""
    settings, runs, segmenter = load_runs(given, config_folder)
    if any(read_record(run).get("command") == "ship_weights" for run in runs):
        logger.info("These are the bundle's pretrained weights; its docs/README.md says which scans they suit.")
    masks = MaskFolder(Path(settings["output_dir"] or "masks"), segmenter.plan.analyze_suffix)
    problems, done = Problems(), 0
    layout = input_layout(settings, segmenter.plan)
    cases = find_inputs(Path(settings["dataset_dir"]), layout, problems, skip=masks.folder)
    for case in tqdm(cases, "Segmenting", unit="scan", delay=2):
        with problems.collected():
            scan = segmenter.read(case)
            classes, probabilities = segmenter.segment(scan, settings["probabilities"])
            masks.save(case.name, scan, segmenter.plan.values[classes], probabilities)
            done += 1
    outcome = f"Wrote {done} mask{'' if done == 1 else 's'} to {masks.folder}."
    problems.raise_if_any(outcome)
    print(outcome, flush=True)


def checked_cases(data: DataSet, plans: Sequence[Plan], source: str) -> list[Facts]:
    """The labelled cases, if all of them suit models that share their channels and labels."""
    first = plans[0]
    check_same_meaning(data, first, source)
    facts = survey(data.labelled, len(first.channels), data.problems)
    check_labels(facts, first.labels, first.label_aliases, data.problems)
    for plan in plans:
        check_grids(facts, plan, data.problems)
    data.problems.raise_if_any("Nothing was scored.")
    return facts


@entry_point
@team.once
def evaluate(given: Settings, config_folder: Path) -> None:
    """Score a run on a labelled data set, leaving out the scans that it was trained on."""
    settings, runs, segmenter = load_runs(given, config_folder, "evaluation")
    plan = segmenter.plan
    folder = RunFolder(Path(settings["output_dir"] or "evaluation"), "evaluate", settings)
    data = open_data_set(settings, input_layout(settings, plan))
    with folder.locked():
        facts = checked_cases(data, [model.plan for model in segmenter.models], settings["dataset_dir"])
        trained_on = {digest for run in runs for digest in read_record(run).get("seen", ())}
        seen = [each.case.name for each in facts if each.image_digest in trained_on]
        cases = [each.case for each in facts if settings["include_seen"] or each.image_digest not in trained_on]
        if not cases:
            raise InputError("The model was trained on all of these scans. Give others, or set --include_seen true.")
        if left_out := len(facts) - len(cases):
            logger.info("Leaving out %d cases that the model was trained on.", left_out)
        folder.claim(digest_of(facts, [file_digest(run / "models/model.pt") for run in runs]))
        if not folder.is_finished:
            results = Results(seen=seen if settings["include_seen"] else [])
            score_cases(cases, segmenter, folder.path)
            gather(results, cases, folder.path)
            about = {"model": ", ".join(map(str, runs)), "cases left out, as seen in training": left_out}
            publish(folder, results, cases, plan, about)
    show(folder.path)
