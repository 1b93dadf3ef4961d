"""Segmenting labelled cases into a run folder, and publishing their scores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from nibabel.orientations import apply_orientation
from tqdm import tqdm

from capsule_nets.workflows import team
from capsule_nets.workflows.metrics import MEASURES, Score, mean_and_deviation, score_case, summarise
from capsule_nets.workflows.pages import write_csv
from capsule_nets.workflows.report import draw_slices, text_table, write_report
from capsule_nets.workflows.run_folder import RunFolder
from capsule_nets.workflows.segmenter import Segmenter
from capsule_transforms.files import read_json, write_json
from capsule_transforms.inputs import Case
from capsule_transforms.labels import read_classes
from capsule_transforms.masks import MaskFolder
from capsule_transforms.plan import Plan
from capsule_transforms.scans import Scan
from capsule_transforms.survey import read_image


@dataclass
class Results:
    scores: list[Score] = field(default_factory=list)
    masks: dict[str, Path] = field(default_factory=dict)
    folds: dict[str, int] = field(default_factory=dict)
    seen: list[str] = field(default_factory=list)  # Scored cases whose image the model was trained on.
    histories: dict[str, list] = field(default_factory=dict)


def score_against_truth(case: Case, segmenter: Segmenter, distances: bool = True) -> tuple[Scan, list[Score]]:
    """The predicted classes in place of the scan's voxels, and their scores."""
    plan, scan = segmenter.plan, segmenter.read(case, quiet=True)
    assert case.label
    classes = segmenter.segment(scan)[0]
    truth = read_classes(case.label, scan, plan.labels, plan.label_aliases)
    scores = score_case(case.name, truth, classes, scan.affine, list(plan.labels.values()), distances)
    return replace(scan, voxels=classes[None]), scores


def validation_dice(cases: Sequence[Case], segmenter: Segmenter) -> float:
    by_case = team.shared_out(lambda case: score_against_truth(case, segmenter, distances=False)[1], cases)
    return summarise([score for scores in by_case for score in scores])["mean_dice"] or 0.0


def score_cases(cases: Sequence[Case], segmenter: Segmenter, folder: Path) -> None:
    """Each case's scores are stored beside its mask as soon as they are known, so that a crash loses one case."""
    masks = MaskFolder(folder / "predictions", segmenter.plan.analyze_suffix)
    paths = {case.name: masks.folder / f"{case.name}_scores.json" for case in cases}

    @team.once
    def store(case: Case, predicted: Scan, scores: list[Score]) -> None:
        masks.save(case.name, predicted, segmenter.plan.values[predicted.voxels[0]])
        write_json(paths[case.name], {label: [None if np.isnan(v) else v for v in rest] for _, label, *rest in scores})

    left = team.once(lambda: {name for name, path in paths.items() if not path.is_file()})()
    cases = [case for case in cases if case.name in left]
    outcomes = team.shared_out(lambda case: score_against_truth(case, segmenter), cases)
    for case, outcome in zip(tqdm(cases, "Scoring", unit="case", leave=False, delay=2), outcomes):
        store(case, *outcome)


def gather(results: Results, cases: Sequence[Case], folder: Path) -> None:
    masks = MaskFolder(folder / "predictions")
    for case in cases:
        stored = read_json(masks.folder / f"{case.name}_scores.json")
        results.scores += [
            Score(case.name, label, *np.array(values, float).tolist()) for label, values in stored.items()
        ]
        results.masks[case.name] = masks.mask_path(case.name)


def examples(results: Results, cases: Mapping[str, Case], plan: Plan) -> list[dict]:
    by_case = defaultdict(list)
    for score in results.scores:
        by_case[score.case].append(score.dice)
    means = ((mean_and_deviation(values)[0], name) for name, values in by_case.items())
    ranked = sorted((dice, name) for dice, name in means if dice is not None)
    places = {0: "Worst", len(ranked) // 2: "Median", len(ranked) - 1: "Best"} if ranked else {}
    drawn = []
    for place, rank in sorted(places.items(), reverse=True):
        dice, name = ranked[place]
        scan, label = read_image(cases[name], len(plan.channels), quiet=True), cases[name].label
        assert label
        volumes = (read_classes(path, scan, plan.labels, plan.label_aliases) for path in (label, results.masks[name]))
        picture = draw_slices(scan.upright(), *(apply_orientation(each, scan.orientation) for each in volumes))
        drawn.append({"rank": rank, "case": name, "dice": dice, "picture": picture})
    return drawn


@team.once
def publish(folder: RunFolder, results: Results, cases: Sequence[Case], plan: Plan, about: dict) -> None:
    """Write metrics.csv and report.html, then metrics.json, which marks the run as finished."""
    summary = summarise(results.scores) | {"seen": results.seen, "run": about}
    rows = ((*score, results.folds.get(score.case)) for score in sorted(results.scores, key=lambda score: score.case))
    write_csv(folder.path / "metrics.csv", ("case", "class", *MEASURES, "fold"), rows)
    shown = examples(results, {case.name: case for case in cases}, plan)
    write_report(folder.path / "report.html", summary, results.histories, shown, about)
    folder.finish(summary)


@team.once
def show(folder: Path) -> None:
    print(f"\nReport: {folder / 'report.html'}\n{text_table(read_json(folder / 'metrics.json'))}", flush=True)
