"""Comparing stored scores. Nothing is segmented again."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from capsule_nets.analysis.pages import aligned
from capsule_nets.analysis.tables import Comparison, Scored
from capsule_nets.runs.stored import Run, named_folders
from capsule_transforms.errors import InputError
from capsule_transforms.io.outputs import OutputFolder


def compare(*runs: str | PathLike, output_dir: str | PathLike = "comparison", common_cases: bool = False) -> Run:
    """Compare runs or scored folders with the first, as a page, CSV, Markdown and LaTeX.

    Args:
        common_cases: where they scored different cases, compare them on those that all have.
    """
    scored = {name: Scored.read(path) for name, path in named_folders(list(map(Path, runs))).items()}
    if len(scored) < 2:
        raise InputError("Name two different runs or scored folders, or more.")
    folder = OutputFolder(Path(output_dir))
    if (folder.path / "metrics.json").exists():
        raise InputError(f"{folder.path} holds scores, whose report stays. Choose another output folder.")
    comparison = Comparison(scored, shared_cases(scored, common_cases))
    folder.write(comparison.files())
    title, rows = next(comparison.tables())
    print(f"{title}\n{aligned(rows)}\n{comparison.headline}. Report: {folder.path / 'report.html'}", flush=True)
    return Run(folder.path)


def shared_cases(scored: Mapping[str, Scored], common_cases: bool) -> set[str]:
    first_name, first = next(iter(scored.items()))
    cases = set(first.subjects).intersection(*(run.subjects for run in scored.values()))
    if not cases:
        raise InputError("These have no scored case in common. Train with the same --split and --fold.")
    for name, run in scored.items():
        if (extra := sorted(run.subjects.keys() - cases)) and not common_cases:
            raise InputError(
                f"These scored different cases: {name} has {len(extra)} that another lacks, such as {extra[0]}. "
                f"To compare the {len(cases)} that all have, set --common_cases."
            )
        if list(run.summary["dice"]) != list(first.summary["dice"]):
            raise InputError(f"{name} has the classes {list(run.summary['dice'])}, but {first_name} has others.")
        ours, theirs = (each.summary.get("truths", {}) for each in (first, run))
        if other := sorted(case for case in cases & ours.keys() & theirs.keys() if ours[case] != theirs[case]):
            raise InputError(
                f"{name} and {first_name} scored {other[0]} against different labels. Score both on one set."
            )
        if cases.intersection(run.summary.get("seen", ())):
            raise InputError(f"{name} scored people that its model was trained on. Evaluate it without --include_seen.")
    return cases
