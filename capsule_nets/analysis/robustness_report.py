"""What the robustness study shows: tables in the terminal, three CSV files and report.html."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from capsule_nets.analysis.comparison import Measured
from capsule_nets.analysis.drawing import RUN_COLOURS, Plane, embedded, new_figure, png_of
from capsule_nets.analysis.pages import aligned, csv_text, legend_of, page
from capsule_nets.analysis.sensitivity import MEASURES
from capsule_nets.runs.plan import Plan
from capsule_transforms.augmentation.corruptions import ARTIFACTS, RANDOM_ROTATION, Condition
from capsule_transforms.datasets.people import head_count
from capsule_transforms.io.scans import Scan

DIFFERENCE_COLUMNS = ("kind", "level", "run", "minus", "difference", "low", "high", "subjects")


class Example(NamedTuple):
    scan: Scan
    truth: np.ndarray
    masks: dict[str, np.ndarray]


def title(kind: str, level: float | None = None) -> str:
    if kind == RANDOM_ROTATION:
        return "Random rotation" + f" {level or 0:g}" * bool(level)
    name = kind.replace("_all", " about all axes").replace("_", " about ").capitalize()
    return name if not level else f"{name}, {level:g}{'' if kind in ARTIFACTS else '°'}"


def percent(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(100 * value, form)


def pivot(entries: Iterable[Mapping], cell: Any) -> list[list[str]]:
    """A row for each condition, and a column for each run."""
    rows: dict[str, list[str]] = {}
    for entry in entries:
        rows.setdefault(entry["condition"], [title(entry["kind"], entry["level"])]).append(cell(entry))
    return list(rows.values())


def tables(summary: Mapping) -> dict[str, list[list[str]]]:
    def interval(entry: Mapping) -> str:
        middle, low, high = (percent(entry[key], "+.2f") for key in ("difference", "low", "high"))
        return middle if entry["low"] is None else f"{middle} ({low} to {high})"

    first, *others = summary["runs"]
    against_first = [entry for entry in summary["differences"] if entry["minus"] == first]
    headings = ["Labels changed %", "Probability change %", "Labels, foreground %", "Probability, foreground %"]
    return {
        "dice": [["Mean Dice %", first, *others], *pivot(summary["scores"], lambda each: percent(each["mean_dice"]))],
        "differences": [[f"Minus {first}", *others], *pivot(against_first, interval)],
        "sensitivity": [
            ["Run", "By one voxel", *headings],
            *(
                [each["run"], each["kind"], *(percent(each[key]) for key in MEASURES)]
                for each in summary["sensitivity"]
            ),
        ],
    }


def draw_curves(summary: Mapping) -> Any:
    """Each curve starts at the clean scans."""
    kinds = list(dict.fromkeys(entry["kind"] for entry in summary["scores"]))[1:]
    groups = [group for is_artifact in (0, 1) if (group := [k for k in kinds if (k in ARTIFACTS) == is_artifact])]
    figure = new_figure(11, 2.7 * len(groups) + 0.3 * math.ceil(len(summary["runs"]) / 5))
    for group, row in zip(groups, figure.subfigures(len(groups), squeeze=False)[:, 0]):
        for kind, axes in zip(group, row.subplots(1, len(group), sharey=True, squeeze=False)[0]):
            for index, run in enumerate(summary["runs"]):
                entries = [each for each in summary["scores"] if each["run"] == run and each["kind"] in ("clean", kind)]
                levels, dice = [e["level"] for e in entries], 100 * np.array([e["mean_dice"] for e in entries], float)
                style, colour = divmod(index, len(RUN_COLOURS))
                axes.plot(levels, dice, ("o-", "s--", "^:")[style % 3], color=RUN_COLOURS[colour], markersize=3)
            unit = "severity" if kind in ARTIFACTS else "draw" if kind == RANDOM_ROTATION else "degrees"
            axes.set(title=title(kind), xlabel=unit, xticks=levels)
            axes.set(ylim=(0, 100), ylabel="mean Dice %" if kind == group[0] else None)
            axes.spines[["top", "right"]].set_visible(False)
    names = [run.replace("$", r"\$") for run in summary["runs"]]  # Two dollar signs would start a formula.
    figure.legend(axes.lines, names, loc="outside lower center", ncols=5, frameon=False)
    return figure


def draw_example(condition: Condition, example: Example) -> list[str]:
    """The scan, the truth and each run's mask, in the plane where the condition shows best."""
    axis = "xyz".find(condition.kind[-1]) if condition.kind[:-1] == "rotation_" else 0
    plane = Plane.through(example.scan, example.truth > 0, axis)
    pictures = []
    for classes in (None, example.truth, *example.masks.values()):
        figure = new_figure(1.7, 1.7)
        plane.draw(figure.add_subplot(), classes)
        pictures.append(embedded(figure))
    return pictures


def report_files(
    summary: Mapping,
    measured: Measured,
    subjects: Mapping[str, str],
    examples: Iterable[tuple[Condition, Example]],
    plan: Plan,
) -> dict[str, bytes | str]:
    contents: dict[str, bytes | str] = {}
    scores = (
        (each["run"], each["kind"], each["level"], case, subjects[case], label, dice)
        for each in summary["scores"]
        for case, found in measured.items()
        for label, dice in found["dice"][each["condition"]][each["run"]].items()
    )
    contents["metrics.csv"] = csv_text(("run", "kind", "level", "case", "subject", "class", "dice"), scores)
    differences = ([each[key] for key in DIFFERENCE_COLUMNS] for each in summary["differences"])
    contents["differences.csv"] = csv_text(DIFFERENCE_COLUMNS, differences)
    changes = (
        (run, kind, case, *(values[key] for key in MEASURES))
        for case, found in measured.items()
        for run, kinds in found["sensitivity"].items()
        for kind, values in kinds.items()
    )
    contents["sensitivity.csv"] = csv_text(("run", "kind", "case", *MEASURES), changes)
    curves = draw_curves(summary) if len(summary["scores"]) > len(summary["runs"]) else None
    if curves:
        contents["curves.png"] = png_of(curves)
    contents["report.html"] = page(
        "robustness.html",
        summary=summary,
        tables=tables(summary),
        curves=curves and embedded(curves),
        legend=legend_of(list(plan.labels.values())[1:]),
        examples=[(title(each.kind, each.level), draw_example(each, example)) for each, example in examples],
    )
    return contents


def text_tables(summary: Mapping) -> str:
    shown = "\n\n".join(aligned(rows) for rows in tables(summary).values() if len(rows) > 1)
    return f"{shown}\n\n{head_count(summary['cases'], summary['subjects'])}."
