"""Scoring masks against labelled cases, and publishing the scores."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from capsule_nets.analysis.metrics import MEASURES, Score, mean_and_deviation, score_case, summarise
from capsule_nets.analysis.outlines import outlined_views
from capsule_nets.analysis.pages import csv_text
from capsule_nets.analysis.report import advice, report_page
from capsule_nets.inference.segmenter import Segmenter
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.io.files import is_picture, json_text, read_json
from capsule_transforms.io.images import read_image
from capsule_transforms.io.labels import read_classes
from capsule_transforms.io.masks import MASK_SUFFIX, mask_files
from capsule_transforms.io.outputs import OutputFolder

RESULT_FILES = ("metrics.csv", "report.html")  # Those of :func:`publish`, for a check before the work starts.
EXAMPLE_PIXELS = 420


@dataclass
class Results:
    subjects: dict[str, str]  # The person of each case, by its name.
    tolerance: float
    scores: list[Score] = field(default_factory=list)
    cases: dict[str, Fingerprint] = field(default_factory=dict)
    masks: dict[str, Path] = field(default_factory=dict)
    folds: dict[str, int | None] = field(default_factory=dict)
    seen: list[str] = field(default_factory=list)  # Scored cases of people that the model was trained on.
    histories: dict[str, list] = field(default_factory=dict)

    def gather(self, folder: Path, cases: Sequence[Fingerprint], fold: int | None = None) -> None:
        """Add the scores that :func:`store_scores` left in a folder."""
        for each in cases:
            name = each.case.name
            stored = read_json(folder / f"predictions/{name}_scores.json")
            self.scores += [Score(name, label, *np.array(values, float).tolist()) for label, values in stored.items()]
            self.cases[name], self.masks[name], self.folds[name] = (
                each,
                folder / f"predictions/{name}{MASK_SUFFIX}",
                fold,
            )


def score_against_truth(
    each: Fingerprint, segmenter: Segmenter, tolerance: float | None
) -> tuple[dict[str, bytes], list[Score]]:
    """Segment a case, and return its mask's files and its scores. With no ``tolerance``, only overlap is measured."""
    plan, scan = segmenter.plan, segmenter.read(*each.case.images, quiet=True)
    assert each.case.label
    classes = segmenter.segment(scan).classes
    truth = read_classes(each.case.label, scan, plan.labels, plan.label_aliases)
    names = list(plan.labels.values())
    scores = score_case(each.case.name, truth, classes, scan.affine, names, tolerance, is_picture(scan.path))
    return mask_files(scan, classes, plan.values, plan.analyze_suffix) if tolerance else {}, scores


def mean_dice(by_case: Iterable[list[Score]]) -> float:
    return summarise([score for scores in by_case for score in scores])["mean_dice"] or 0.0


def unscored(folder: OutputFolder, cases: Sequence[Fingerprint]) -> list[Fingerprint]:
    return [each for each in cases if not (folder.path / f"predictions/{each.case.name}_scores.json").is_file()]


def store_scores(folder: OutputFolder, each: Fingerprint, contents: dict[str, bytes], scores: list[Score]) -> None:
    """Store a case's scores beside its mask as soon as they are known, so that a crash loses one case."""
    by_label = {label: [None if np.isnan(value) else value for value in rest] for _, label, *rest in scores}
    named: dict[str, bytes | str] = {**contents, "_scores.json": json_text(by_label)}
    folder.write({f"predictions/{each.case.name}{suffix}": content for suffix, content in named.items()})


def examples(results: Results, plan: Any) -> list[dict]:
    by_case = defaultdict(list)
    for score in results.scores:
        by_case[score.case].append(score.dice)
    means = ((mean_and_deviation(values)[0], name) for name, values in by_case.items())
    ranked = sorted((dice, name) for dice, name in means if dice is not None)
    places = {0: "Worst", len(ranked) // 2: "Median", len(ranked) - 1: "Best"} if ranked else {}
    drawn = []
    for place, rank in sorted(places.items(), reverse=True):
        dice, name = ranked[place]
        case = results.cases[name].case
        assert case.label
        scan = read_image(case.images, len(plan.channels), quiet=True)
        truth, mask = (
            read_classes(path, scan, plan.labels, plan.label_aliases) for path in (case.label, results.masks[name])
        )
        drawn.append(
            {"rank": rank, "case": name, "dice": dice, "views": outlined_views(scan, mask, EXAMPLE_PIXELS, truth)}
        )
    return drawn


def publish(folder: OutputFolder, results: Results, plan: Any, about: dict, plan_rows: Sequence = ()) -> dict:
    """Write metrics.csv and report.html, and return what metrics.json holds.

    Of ``plan``, only the ``channels``, ``labels``, ``label_aliases`` and ``pictures`` are read.
    """
    subjects, scores = results.subjects, sorted(results.scores, key=lambda score: score.case)
    summary = summarise(scores) | {
        "people": len({subjects[name] for name in results.cases}),
        "unit": "pixels" if plan.pictures else "mm",
        "tolerance": results.tolerance,
        "seen": results.seen,
        "run": about,
        "truths": {name: each.label_digest for name, each in sorted(results.cases.items())},
    }
    summary["advice"] = advice(summary, results.histories)
    # The columns that scripts count on stay first.
    rows = ((*score[:6], results.folds.get(score.case), *score[6:], subjects[score.case]) for score in scores)
    table = csv_text(("case", "class", *MEASURES[:4], "fold", *MEASURES[4:], "subject"), rows)
    page = report_page(summary, scores, results.histories, examples(results, plan), plan_rows)
    folder.write(dict(zip(RESULT_FILES, (table, page))))
    return summary
