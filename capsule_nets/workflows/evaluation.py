"""Scoring on labelled cases: a run's own masks, or those of any tool."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from os import PathLike
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from capsule_nets.analysis.metrics import score_case
from capsule_nets.analysis.report import print_scores
from capsule_nets.analysis.scoring import RESULT_FILES, Results, publish, score_against_truth, store_scores, unscored
from capsule_nets.runs.folder import RunFolder
from capsule_nets.runs.plan import Plan
from capsule_nets.runs.stored import Run
from capsule_nets.settings import EvaluateSettings, ScoreSettings, Settings
from capsule_nets.training.data import check_same_meaning, create_if_missing, digest_of, open_data_set
from capsule_nets.training.processes import on_rank_zero
from capsule_nets.workflows.commands import Overlays, call
from capsule_nets.workflows.config import validate
from capsule_nets.workflows.models import load_models, model_settings
from capsule_transforms.datasets.cases import LABEL_ENDING, Case, named
from capsule_transforms.datasets.fingerprint import Fingerprint, check_labels, fingerprint_all
from capsule_transforms.datasets.people import head_count, subjects_of
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io.files import find_scans, is_picture
from capsule_transforms.io.images import read_image
from capsule_transforms.io.labels import read_classes
from capsule_transforms.io.outputs import OutputFolder
from capsule_transforms.io.segments import named_labels

logger = logging.getLogger(__name__)


def evaluate(model: str | PathLike | None = None, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Score a run on the labelled data set in ``dataset_dir``, leaving out the people that it was trained on."""
    return call(
        lambda given: on_rank_zero(run_evaluation, model_settings(EvaluateSettings, given)),
        model,
        None,
        recipe,
        options,
    )


def score(masks: str | PathLike, /, *, recipe: Overlays = (), **options: Any) -> Run:
    """Score a folder of masks from any tool against the labels in ``dataset_dir``. Cases with no mask are left out."""
    options = {"masks": masks} | options
    return call(lambda given: run_scoring(validate(ScoreSettings, given)), "ucaps_3d", None, recipe, options)


def checked_cases(settings: Settings, plan: Plan) -> list[Fingerprint]:
    """Fingerprint the labelled cases, if all of them have the model's channels and labels."""
    create_if_missing(settings)
    data = open_data_set(settings, plan)
    check_same_meaning(data, plan, settings.dataset_dir)
    cases = fingerprint_all(data.labelled, len(plan.channels), plan.labels, data.problems, measures=False)
    check_labels(cases, plan.labels, plan.label_aliases, data.problems)
    data.problems.raise_if_any("Nothing was scored.")
    return cases


def run_evaluation(settings: EvaluateSettings) -> Run:
    # A score shows how a model does on unlike scans too.
    runs, segmenter = load_models(settings, allow_unlike=True)
    folder = RunFolder(settings.output_dir or Path("evaluation"), "evaluate", settings.as_json())
    with folder.held():
        every = checked_cases(settings, segmenter.plan)
        known = set().union(*(run.knows(every, settings.subject_pattern, not settings.new_people) for run in runs))
        cases = [each for each in every if settings.include_seen or each.case.name not in known]
        if not cases:
            raise InputError(
                "The model was trained on all of these people. Give others, or set --include_seen true; or, if "
                "these are other people under the same names, --new_people true."
            )
        if left_out := len(every) - len(cases):
            logger.info("Leaving out %d cases of people that the model was trained on.", left_out)
        folder.check([] if folder.record() else RESULT_FILES)
        folder.claim(digest_of(every, [run.digest for run in runs]))
        if not folder.is_finished:
            for each in tqdm(unscored(folder, cases), "Scoring", unit="case", leave=False, delay=2):
                store_scores(folder, each, *score_against_truth(each, segmenter, settings.tolerance))
            results = Results(subjects_of(every, settings.subject_pattern), settings.tolerance)
            results.seen = sorted(known) if settings.include_seen else []
            results.gather(folder.path, cases)
            about = {"model": ", ".join(str(run.path) for run in runs), "cases left out, as seen in training": left_out}
            folder.finish(publish(folder, results, segmenter.plan, about))
    return print_scores(Run(folder.path))


def paired_masks(folder: Path, cases: Sequence[Case], problems: Problems) -> dict[str, Path]:
    """Find each case's mask by its name, whatever folders lie above it and whatever label word follows it."""
    if not folder.is_dir():
        raise InputError(f"{folder.absolute()} is not a folder. Name the folder of the masks.")
    exact, by_name = {case.name.casefold(): case.name for case in cases}, defaultdict(set)
    for case in cases:
        image = case.images[0]
        for form in (
            PurePosixPath(case.name).name,
            *named(image.parent.parent, [image]),
            *named(image.parent, [image]),
        ):
            by_name[form.casefold()].add(case.name)
    by_name |= {form: {name} for form, name in exact.items()}
    found: dict[str, dict[str, list[Path]]] = defaultdict(dict)
    for name, paths in named(folder, find_scans(folder)).items():
        forms = (PurePosixPath(form.casefold()).parts for form in (name, LABEL_ENDING.sub("", name)))
        matches = (by_name.get("/".join(parts[k:]), ()) for parts in forms for k in range(len(parts)))
        if owners := next((each for each in matches if len(each) == 1), None):
            found[next(iter(owners))][name] = paths
        elif not name.endswith("_prob"):
            problems.add(f"{paths[0]} has the name of no labelled case. Rename it, or move it out of {folder}.")
    for name, (first, *others) in ((name, list(each.values())) for name, each in found.items()):
        if others:
            problems.add(f"{first[0]} and {others[0][0]} are both masks of {name}. Score one folder at a time.")
    if not found:
        problems.add(f"{folder.absolute()} holds no masks.")
    return {name: next(iter(each.values()))[0] for name, each in found.items()}


def run_scoring(settings: ScoreSettings) -> Run:
    folder, data = OutputFolder(settings.output_dir or Path("scores")), open_data_set(settings)
    if (folder.path / "run.json").exists():
        raise InputError(f"{folder.path} holds a run, whose scores stay. Choose another output folder.")
    folder.check([*RESULT_FILES, "metrics.json"])
    masks = paired_masks(settings.masks, data.labelled, data.problems)
    data.problems.raise_if_any("Nothing was scored.")
    declared = named_labels([case.label for case in data.labelled if case.label], data.labels)
    wanted = [case for case in data.labelled if case.name in masks or not declared]  # All of them show the classes.
    every = fingerprint_all(
        wanted, len(data.channels) if data.channels else None, declared, data.problems, measures=False
    )
    labels = check_labels(every, declared, settings.label_aliases, data.problems)
    data.problems.raise_if_any("Nothing was scored.")
    results = Results(subjects_of(every, settings.subject_pattern), settings.tolerance, masks=masks)
    for each in tqdm([each for each in every if each.case.name in masks], "Scoring", unit="case", leave=False, delay=2):
        name, scan = each.case.name, read_image(each.case.images, quiet=True)
        assert each.case.label
        with data.problems.collected():
            truth, mask = (
                read_classes(path, scan, labels, settings.label_aliases) for path in (each.case.label, masks[name])
            )
            names = list(labels.values())
            results.scores += score_case(
                name, truth, mask, scan.affine, names, settings.tolerance, is_picture(scan.path)
            )
            results.cases[name] = each
    data.problems.raise_if_any("Nothing was scored.")
    if left_out := len(data.labelled) - len(masks):
        people = len({results.subjects[name] for name in masks})
        logger.warning(
            "%d labelled cases have no mask, so the scores are of %s.", left_out, head_count(len(masks), people)
        )
    meaning = SimpleNamespace(
        channels=every[0].intensities,
        labels=labels,
        label_aliases=settings.label_aliases,
        pictures=is_picture(every[0].case.images[0]),
    )
    about = {"masks": str(settings.masks), "labelled cases with no mask": left_out}
    folder.write_json("metrics.json", publish(folder, results, meaning, about))
    return print_scores(Run(folder.path))
