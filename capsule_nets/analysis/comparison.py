"""From the robustness study's scores to means, and to paired differences with 95% intervals over subjects."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean

from scipy.stats import ttest_1samp

from capsule_transforms.augmentation.corruptions import Condition

# By case: {"dice": by condition, run and class; "sensitivity": by run, kind and measure}.
Measured = dict[str, dict]


def means_by_key(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return {key: fmean(values) for key, values in groups.items()}


def paired_difference(first: Mapping[str, float], second: Mapping[str, float], subjects: Mapping[str, str]) -> dict:
    """Estimate ``second`` minus ``first``, which are by case. A person's cases are one observation."""
    by_subject = means_by_key((subjects[case], second[case] - first[case]) for case in first if case in second)
    values = list(by_subject.values())
    found = {"subjects": len(values), "difference": fmean(values) if values else None, "low": None, "high": None}
    if len(values) > 1:
        is_constant = max(values) - min(values) < 1e-12  # SciPy's interval is then NaN.
        low, high = values[:1] * 2 if is_constant else ttest_1samp(values, 0).confidence_interval()
        found |= {"low": float(low), "high": float(high)}
    return found


def case_means(measured: Measured, condition: str, run: str) -> dict[str, float]:
    by_case = {case: found["dice"][condition][run] for case, found in measured.items()}
    return {case: fmean(dice.values()) for case, dice in by_case.items() if dice}


def compare(measured: Measured, subjects: Mapping[str, str], conditions: Sequence[Condition]) -> dict:
    some_case = next(iter(measured.values()))
    runs = list(some_case["dice"]["clean"])
    scores, differences = [], []
    for condition in conditions:
        name, about = condition.name, {"condition": condition.name, "kind": condition.kind, "level": condition.level}
        for run in runs:
            dice = means_by_key(pair for found in measured.values() for pair in found["dice"][name][run].items())
            scores.append(about | {"run": run, "mean_dice": fmean(dice.values()) if dice else None, "dice": dice})
        for first, second in combinations(runs, 2):
            paired = paired_difference(case_means(measured, name, first), case_means(measured, name, second), subjects)
            differences.append(about | {"run": second, "minus": first} | paired)
    sensitivity = [
        {"run": run, "kind": kind}
        | means_by_key(pair for found in measured.values() for pair in found["sensitivity"][run][kind].items())
        for run, kinds in some_case["sensitivity"].items()
        for kind in kinds
    ]
    clean = case_means(measured, "clean", runs[0])
    ranked = sorted(clean, key=clean.__getitem__) or list(measured)
    return {
        "runs": runs,
        "cases": len(measured),
        "subjects": len(set(subjects.values())),
        "median_case": ranked[len(ranked) // 2],
        "scores": scores,
        "differences": differences,
        "sensitivity": sensitivity,
    }
