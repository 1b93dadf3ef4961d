"""What a run shows: the table in the terminal, and a self-contained report.html."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from capsule_nets.workflows import team
from capsule_nets.workflows.drawing import PLANES, Plane, embedded, legend_of, new_figure
from capsule_nets.workflows.metrics import MEASURES
from capsule_nets.workflows.pages import aligned, write_page
from capsule_transforms.scans import Scan

HEADINGS = ["Class", "Dice %", "Precision %", "Recall %", "HD95 mm"]


def table_rows(summary: Mapping) -> list[list[str]]:
    def cell(measure: str, label: str) -> str:
        scale = 1 if measure == "hd95" else 100
        numbers = (summary[key][label] for key in (measure, f"{measure}_std"))
        return " ± ".join(f"{scale * number:.2f}" for number in numbers if number is not None) or "-"

    rows = [[label, *(cell(measure, label) for measure in MEASURES)] for label in summary["dice"]]
    return [HEADINGS, *rows] if rows else []


def headline(summary: Mapping) -> str:
    if summary["mean_dice"] is None:
        return (
            "No case has a labelled or predicted voxel." if summary.get("cases") else "Trained, with no case held out."
        )
    seen = (
        f" {len(summary['seen'])} of them were seen in training, so this score is too high." if summary["seen"] else ""
    )
    return f"Mean Dice {100 * summary['mean_dice']:.2f} over {summary['cases']} cases.{seen}"


def text_table(summary: Mapping) -> str:
    return f"{aligned(table_rows(summary))}\n{headline(summary)}".strip()


def draw_curves(histories: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    names = list(dict.fromkeys(name for history in histories.values() for row in history for name in row))[1:]
    rows = math.ceil(len(names) / 3)
    figure = new_figure(10, 2.6 * rows)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 3, place, xlabel="step")
        axes.set_title(
            name.replace("_", " ") + ("" if name in ("loss", "learning_rate", "validation_dice") else " loss")
        )
        for run, history in histories.items():
            points = [(row["step"], row[name]) for row in history if name in row]
            axes.plot(*zip(*points), ".-" if len(points) < 20 else "-", linewidth=1, label=run)
        axes.spines[["top", "right"]].set_visible(False)
    if len(histories) > 1:
        figure.axes[0].legend(frameon=False)
    return embedded(figure)


def draw_slices(scan: Scan, truth: np.ndarray, prediction: np.ndarray) -> str:
    """Truth and prediction in each plane, where the most is labelled. All three are on RAS axes."""
    is_flat, labelled = 1 in scan.shape, (truth > 0) | (prediction > 0)
    figure = new_figure(7, 3.6) if is_flat else new_figure(10, 2.4)
    for axis, pair in enumerate(figure.subplots(1, 2 if is_flat else 6).reshape(-1, 2)):
        plane = Plane.through(scan, labelled, axis)
        for axes, classes, title in zip(pair, (truth, prediction), ("truth", "prediction")):
            plane.draw(axes, classes)
            axes.set_title(title if is_flat else f"{PLANES[axis]} {title}", fontsize=10)
    return embedded(figure)


@team.once
def write_report(path: Path, summary: Mapping, histories: Mapping, examples: Sequence[Mapping], about: Mapping) -> None:
    write_page(
        path,
        "report.html",
        headline=headline(summary),
        rows=table_rows(summary),
        legend=legend_of(summary["dice"]),
        examples=examples,
        curves=draw_curves(histories) if histories else None,
        about=about,
    )
