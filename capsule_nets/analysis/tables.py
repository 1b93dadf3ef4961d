"""The table of a paper: several runs' scores on the same cases, with their paired differences."""

import csv
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from capsule_nets.analysis.comparison import means_by_key, paired_difference
from capsule_nets.analysis.metrics import MEASURES, mean_and_deviation
from capsule_nets.analysis.pages import csv_text, page
from capsule_nets.analysis.report import headings
from capsule_transforms.datasets.cases import Case
from capsule_transforms.datasets.people import head_count, people_of
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import read_json

ALL_CLASSES = "Mean of the classes"
NOTE = (
    "Mean ± standard deviation over cases. A difference is the mean over people, with its 95% interval (Student's t). "
    "The intervals are not corrected for their number, and say nothing of another training seed."
)
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "\n": " "}
LATEX |= {sign: "\\" + sign for sign in "&%$#_{}"}
Rows = list[list[str]]


@dataclass
class Scored:
    """What a run, an evaluation or a scored folder of masks stored."""

    summary: dict
    values: dict[str, dict[str, dict[str, float]]]  # By measure, class and case.
    subjects: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> Scored:
        summary = read_json(folder / "metrics.json") if (folder / "metrics.json").is_file() else {}
        if not summary.get("dice") or not (folder / "metrics.csv").is_file():
            raise InputError(f"{folder.absolute()} holds no scores. Name a finished run, or the output of `score`.")
        with (folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file:
            rows = [
                {key: re.sub(r"^'(?= *[=+\-@\t\r])", "", text or "") for key, text in row.items() if key}
                for row in csv.DictReader(file)
            ]
        values: dict = {measure: {label: {} for label in summary["dice"]} for measure in MEASURES if measure in summary}
        try:
            for row in rows:
                for measure, by_class in values.items():
                    if row[measure]:
                        by_class[row["class"]][row["case"]] = float(row[measure])
            guessed = people_of([Case(row["case"], ()) for row in rows], None)  # Earlier formats stored no people.
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{folder / 'metrics.csv'} has been changed ({error!r}). Score the masks again."
            ) from error
        return cls(
            summary, values, {row["case"]: row.get("subject") or guessed[row["case"]] or row["case"] for row in rows}
        )

    def by_case(self, measure: str, label: str, cases: set[str]) -> dict[str, float]:
        classes = self.values[measure].values() if label == ALL_CLASSES else [self.values[measure][label]]
        return means_by_key(pair for each in classes for pair in each.items() if pair[0] in cases)

    def spread(self, measure: str, label: str, cases: set[str]) -> tuple[float | None, float | None]:
        """Return the mean and deviation. Over all classes, the mean is that of their means, as in a run's report."""
        mean, deviation = mean_and_deviation(list(self.by_case(measure, label, cases).values()))
        if label == ALL_CLASSES:
            means = (self.spread(measure, each, cases)[0] for each in self.values[measure])
            mean = mean_and_deviation([math.nan if each is None else each for each in means])[0]
        return mean, deviation


@dataclass
class Comparison:
    runs: Mapping[str, Scored]
    cases: set[str]

    def __post_init__(self) -> None:
        first, *others = self.runs.values()
        self.labels = [*first.summary["dice"], *[ALL_CLASSES] * (len(first.summary["dice"]) > 1)]
        # Surface Dice at another tolerance, or a measure that an earlier release lacked, is left out.
        self.measures = {
            m: h for m, h in headings(first.summary).items() if all(headings(o.summary).get(m) == h for o in others)
        }
        # Whichever run knows of fewer people knows more about who is who.
        self.subjects = min((run.subjects for run in self.runs.values()), key=lambda s: len({s[c] for c in self.cases}))
        self.headline = (
            f"{len(self.runs)} runs on {head_count(len(self.cases), len({self.subjects[c] for c in self.cases}))}"
        )

    def difference(self, measure: str, label: str, first: str, second: str) -> dict:
        before, after = (self.runs[name].by_case(measure, label, self.cases) for name in (first, second))
        return paired_difference(before, after, self.subjects)

    def tables(self) -> Iterator[tuple[str, Rows]]:
        first, *others = self.runs
        for measure, (heading, scale) in self.measures.items():
            rows = [["Class", *self.runs, *(f"{name} minus {first}" for name in others)]]
            for label in self.labels:
                spreads = (run.spread(measure, label, self.cases) for run in self.runs.values())
                rows.append(
                    [label, *(" ± ".join(f"{scale * n:.2f}" for n in each if n is not None) or "-" for each in spreads)]
                )
                for found in (self.difference(measure, label, first, name) for name in others):
                    numbers = [
                        f"{scale * found[key]:+.2f}" for key in ("difference", "low", "high") if found[key] is not None
                    ]
                    rows[-1].append("{} ({} to {})".format(*numbers) if len(numbers) == 3 else "".join(numbers) or "-")
            yield heading, rows

    def files(self) -> dict[str, str]:
        cells = [(measure, label) for measure in self.measures for label in self.labels]
        means = ((name, *cell, *run.spread(*cell, self.cases)) for cell in cells for name, run in self.runs.items())
        columns = ("difference", "low", "high", "subjects")
        differences = (
            (second, first, *cell, *map(self.difference(*cell, first, second).get, columns))
            for cell in cells
            for first, second in combinations(self.runs, 2)
        )
        tables = list(self.tables())
        return {
            "comparison.csv": csv_text(("run", "measure", "class", "mean", "deviation"), means),
            "differences.csv": csv_text(("run", "minus", "measure", "class", *columns), differences),
            "comparison.md": "\n".join([f"# {self.headline}\n", *(markdown(*each) for each in tables), NOTE, ""]),
            "comparison.tex": "\n".join(latex(f"{title}: {self.headline}. {NOTE}", rows) for title, rows in tables),
            "report.html": page("comparison.html", headline=self.headline, tables=tables, note=NOTE),
        }


def markdown(title: str, rows: Sequence[Sequence[str]]) -> str:
    escaped = [[re.sub(r"([\\|*_`<>\[\]&$~])", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows]
    lines = [escaped[0], ["---"] * len(rows[0]), *escaped[1:]]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latex(caption: str, rows: Sequence[Sequence[str]]) -> str:
    table = str.maketrans(LATEX)
    head, *body = (" & ".join(cell.translate(table) for cell in row) + r" \\" for row in rows)
    start = [r"\begin{table}", r"\centering", rf"\caption{{{caption.translate(table)}}}"]
    tabular = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([*start, *tabular, r"\end{tabular}", r"\end{table}", ""])
