"""Tables and pages in which users' text stays text."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader

from capsule_transforms.io.masks import CLASS_COLOURS


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def csv_cell(value: str | float | None) -> str | float:
    if isinstance(value, str):  # Spreadsheets run a cell that starts like a formula, quoted or not.
        return "'" + value if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return "" if value is None or math.isnan(value) else round(value, 6)


def csv_text(header: Sequence[str], rows: Iterable[Sequence]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows([header, *(map(csv_cell, row) for row in rows)])
    return buffer.getvalue()


def page(template: str, **values: Any) -> str:
    return (
        Environment(loader=PackageLoader("capsule_nets.analysis"), autoescape=True)
        .get_template(template)
        .render(**values)
    )


def legend_of(foreground_names: Iterable[str]) -> list[tuple[str, str]]:
    return list(zip(foreground_names, cycle(CLASS_COLOURS)))
