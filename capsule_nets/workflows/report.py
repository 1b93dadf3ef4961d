"""What a run shows: the table in the terminal, metrics.csv and a self-contained report.html."""

import base64
import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Template
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from capsule_nets.workflows.metrics import MEASURES, Score
from capsule_transforms.files import write_atomically
from capsule_transforms.scans import Scan

HEADINGS = ("Class", "Dice %", "Precision %", "Recall %", "HD95 mm")
# Okabe and Ito's colours come first, since they can be told apart with any colour vision.
COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#cc79a7", "#d55e00", "#0072b2", "#9467bd", "#8c564b", "#17becf")
PLANES = ("sagittal", "coronal", "axial")


def table_rows(summary: Mapping) -> list[list[str]]:
    def cell(measure: str, label: str) -> str:
        scale = 1 if measure == "hd95" else 100
        numbers = (summary[key][label] for key in (measure, f"{measure}_std"))
        return " ± ".join(f"{scale * number:.2f}" for number in numbers if number is not None) or "-"

    return [[label, *(cell(measure, label) for measure in MEASURES)] for label in summary["dice"]]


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
    rows = [HEADINGS, *table_rows(summary)] if summary["dice"] else []
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, headline(summary)])


def write_csv(path: Path, scores: Sequence[Score], folds: Mapping[str, int]) -> None:
    def as_text(name: str) -> str:
        """Spreadsheets run a cell that starts like a formula, quoted or not."""
        return "'" + name if name.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else name

    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["case", "class", *MEASURES, "fold"])
    for case, label, *values in scores:
        numbers = ("" if math.isnan(value) else round(value, 6) for value in values)  # type: ignore[arg-type]
        writer.writerow([as_text(case), as_text(label), *numbers, folds.get(case, "")])
    write_atomically(path, buffer.getvalue())


def new_figure(width: float, height: float) -> Any:
    return Figure(figsize=(width, height), layout="constrained")


def embedded(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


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
    palette = to_rgba_array(["none", *(COLOURS[k % len(COLOURS)] for k in range(255))])
    palette[1:, 3] = 0.5
    labelled = (truth > 0) | (prediction > 0)
    planes = [axis for axis in range(3) if truth.shape[axis] == 1][-1:] or [0, 1, 2]
    figure = new_figure(10, 2.4) if len(planes) == 3 else new_figure(7, 3.6)
    panels = figure.subplots(1, 2 * len(planes)).reshape(-1, 2)
    for axis, pair in zip(planes, panels):
        across, up = (k for k in range(3) if k != axis)
        areas = labelled.sum((across, up))
        at = (slice(None),) * axis + (int(areas.argmax()) if areas.any() else len(areas) // 2,)
        picture = np.ma.masked_invalid(scan.voxels[0][at].T.astype(float))
        low, high = np.percentile(picture.compressed(), [0.5, 99.5]) if picture.count() else (0, 1)
        style = {"aspect": scan.spacing[up] / scan.spacing[across], "interpolation": "nearest"}
        style["origin"] = "lower" if len(planes) == 3 else "upper"
        for axes, classes, title in zip(pair, (truth, prediction), ("truth", "prediction")):
            axes.imshow(picture, cmap="gray", vmin=low, vmax=high, **style)
            axes.imshow(palette[classes[at].T], **style)
            axes.set_title(f"{PLANES[axis]} {title}" if len(planes) == 3 else title, fontsize=10)
            axes.axis("off")
    return embedded(figure)


def write_report(path: Path, summary: Mapping, histories: Mapping, examples: Sequence[Mapping], about: Mapping) -> None:
    template = Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        headline=headline(summary),
        headings=HEADINGS,
        rows=table_rows(summary),
        legend=[(label, COLOURS[k % len(COLOURS)]) for k, label in enumerate(summary["dice"])],
        examples=examples,
        curves=draw_curves(histories) if histories else None,
        about=about,
    )
    write_atomically(path, page)
