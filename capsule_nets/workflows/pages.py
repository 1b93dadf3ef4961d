"""Tables and pages in which users' text stays text."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from capsule_transforms.files import write_atomically


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def csv_cell(value: str | float | None) -> str | float:
    if isinstance(value, str):  # Spreadsheets run a cell that starts like a formula, quoted or not.
        return "'" + value if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return "" if value is None or math.isnan(value) else round(value, 6)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence]) -> None:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows([header, *(map(csv_cell, row) for row in rows)])
    write_atomically(path, buffer.getvalue())


def write_page(path: Path, template: str, **values: Any) -> None:
    templates = Environment(loader=PackageLoader("capsule_nets.workflows"), autoescape=True)
    write_atomically(path, templates.get_template(template).render(**values))
