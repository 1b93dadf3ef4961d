"""What a run shows: the table in the terminal, and a self-contained report.html."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from capsule_nets.analysis.drawing import embedded, new_figure
from capsule_nets.analysis.metrics import MEASURES, Score
from capsule_nets.analysis.pages import aligned, legend_of, page
from capsule_nets.runs.stored import Run
from capsule_transforms.datasets.people import head_count

LOW_DICE = 0.7
STILL_FALLING = 0.9  # The loss of the last fifth of the steps, over that of the fifth around the middle.
Histories = Mapping[str, Sequence[Mapping[str, float]]]


def headings(summary: Mapping) -> dict[str, tuple[str, int]]:
    """Return the heading and the scale of each measure that the summary has."""
    unit, tolerance = summary.get("unit", "mm"), summary.get("tolerance", 0)
    names = {
        "dice": ("Dice %", 100),
        "precision": ("Precision %", 100),
        "recall": ("Recall %", 100),
        "hd95": (f"HD95 {unit}", 1),
        "surface_dice": (f"Surface Dice % at {tolerance:g} {unit}", 100),
        "surface_distance": (f"Surface distance {unit}", 1),
        "volume_error": ("Volume error ml" if unit == "mm" else "Area error pixels", 1),
    }
    return {measure: each for measure, each in names.items() if measure in summary}


def table_rows(summary: Mapping, measures: Sequence[str] = MEASURES) -> list[list[str]]:
    shown = {measure: each for measure, each in headings(summary).items() if measure in measures}

    def cell(measure: str, label: str) -> str:
        numbers = (summary[key][label] for key in (measure, f"{measure}_std"))
        return " ± ".join(f"{shown[measure][1] * number:.2f}" for number in numbers if number is not None) or "-"

    rows = [[label, *(cell(measure, label) for measure in shown)] for label in summary["dice"]]
    return [["Class", *(heading for heading, _ in shown.values())], *rows] if rows else []


def case_rows(summary: Mapping, scores: Sequence[Score]) -> list[list[str]]:
    shown = headings(summary)
    numbers = [[scale * getattr(each, measure) for measure, (_, scale) in shown.items()] for each in scores]
    rows = [[s.case, s.label, *("-" if math.isnan(n) else f"{n:.2f}" for n in row)] for s, row in zip(scores, numbers)]
    return [["Case", "Class", *(heading for heading, _ in shown.values())], *rows] if rows else []


def headline(summary: Mapping) -> str:
    if summary["mean_dice"] is None:
        return (
            "No case has a labelled or predicted voxel." if summary.get("cases") else "Trained, with no case to score."
        )
    count = head_count(summary["cases"], summary["people"]) if "people" in summary else f"{summary['cases']} cases"
    seen = f" {len(summary['seen'])} of them were seen in training, so this score is too high." * bool(summary["seen"])
    return f"Mean Dice {100 * summary['mean_dice']:.2f} over {count}.{seen}"


def advice(summary: Mapping, histories: Histories) -> str:
    """Say what to try after a training with a low score."""
    if not histories or summary["mean_dice"] is None or summary["mean_dice"] >= LOW_DICE:
        return ""
    by_run = [[row["loss"] for row in history if "loss" in row] for history in histories.values()]
    ratios = [
        fmean(each[-len(each) // 5 :]) / fmean(each[2 * len(each) // 5 : -2 * len(each) // 5])
        for each in by_run
        if len(each) > 4
    ]
    if not ratios or fmean(ratios) < STILL_FALLING:
        return "That is low, and the loss was still falling. Train for longer, with best.yaml or --minutes."
    return (
        "That is low, though the loss had levelled off. Check the labels and the patches with `capsule-nets check`. "
        "If they are right, train for longer with best.yaml, or label more people."
    )


def text_table(summary: Mapping) -> str:
    return f"{aligned(table_rows(summary, MEASURES[:4]))}\n{headline(summary)} {summary.get('advice', '')}".strip()


def draw_curves(histories: Histories) -> list[tuple[str, str]]:
    """Draw a figure for each logged quantity, with the validation Dice first."""
    names = list(dict.fromkeys(name for history in histories.values() for row in history for name in row))[1:]
    figures: list[tuple[str, str]] = []
    for name in sorted(names, key=lambda name: name != "validation_dice"):
        title = name.replace("_", " ") + " loss" * (name not in ("loss", "learning_rate", "validation_dice"))
        figure = new_figure(3.6, 2.5)
        axes = figure.add_subplot(xlabel="step", title=title)
        for run, history in histories.items():
            points = [(row["step"], row[name]) for row in history if name in row]
            axes.plot(*zip(*points), ".-" if len(points) < 20 else "-", linewidth=1, label=run)
        axes.spines[["top", "right"]].set_visible(False)
        if len(histories) > 1 and not figures:
            axes.legend(frameon=False)
        figures.append((title, embedded(figure)))
    return figures


def report_page(
    summary: Mapping,
    scores: Sequence[Score] = (),
    histories: Histories | None = None,
    examples: Sequence[Mapping] = (),
    plan_rows: Sequence[Sequence[str]] = (),
) -> str:
    return page(
        "report.html",
        headline=headline(summary),
        advice=summary.get("advice"),
        rows=table_rows(summary),
        cases=case_rows(summary, scores),
        legend=legend_of(summary["dice"]),
        examples=examples,
        curves=draw_curves(histories or {}),
        plan=plan_rows,
        about=summary["run"],
    )


def print_scores(run: Run) -> Run:
    print(f"\nReport: {run.path / 'report.html'}\n{text_table(run.metrics)}", flush=True)
    return run
