import csv
import math

import numpy as np
import pytest
import torch
from monai import metrics
from monai.metrics import compute_confusion_matrix_metric, compute_hausdorff_distance, get_confusion_matrix
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist

from capsule_nets.analysis.metrics import Score, percentile_95, score_case, summarise
from capsule_nets.analysis.pages import csv_text

NAMES = ["background", "a", "b"]


@pytest.mark.parametrize("seed", range(6))
def test_scores_equal_monais(seed):
    rng = np.random.default_rng(seed)
    shape, spacing = (20, 17, 1 if seed == 0 else 12), rng.uniform(0.5, 3, 3)
    field = gaussian_filter(rng.normal(size=(3, *shape)), (0, 2, 2, 2))
    truth, prediction = (x.argmax(0).astype(np.uint8) for x in (field, field + 0.02 * rng.normal(size=field.shape)))
    ours = np.array([score[2:] for score in score_case("x", truth, prediction, np.diag([*spacing, 1]), NAMES)])

    true, predicted = (torch.tensor(np.eye(3)[x.squeeze()]).movedim(-1, 0)[None] for x in (truth, prediction))
    matrix = get_confusion_matrix(predicted, true, include_background=False)
    theirs = [compute_confusion_matrix_metric(name, matrix)[0] for name in ("f1 score", "precision", "recall")]
    theirs.append(compute_hausdorff_distance(predicted, true, percentile=95, spacing=list(spacing[: true.ndim - 2]))[0])
    sizes = {"spacing": list(spacing[: true.ndim - 2])}
    theirs.append(metrics.compute_surface_dice(predicted, true, [2.0, 2.0], **sizes)[0])
    theirs.append(metrics.compute_average_surface_distance(predicted, true, symmetric=True, **sizes)[0])
    theirs.append((predicted - true)[0, 1:].flatten(1).sum(1) * spacing.prod() / 1000)
    assert ours == pytest.approx(torch.stack(theirs, 1).numpy(), rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_the_shortcut_to_the_percentile_is_exact(seed):
    rng = np.random.default_rng(seed)
    points, others = rng.normal(size=(rng.integers(1, 2000), 3)) * [30, 1, 1], rng.normal(3 * seed, 1, (50, 3))
    assert percentile_95(points, others) == pytest.approx(np.percentile(cdist(points, others).min(1), 95), rel=1e-12)


def test_distances_to_a_far_surface_are_sampled_closely():
    truth, prediction = np.zeros((2, 120, 60, 60), np.uint8)
    truth[2:12, 5:15, 5:15], prediction[50:110, 2:58, 2:58] = 1, 1
    found = score_case("x", truth, prediction, np.eye(4), NAMES[:2])[0]
    pair = [torch.tensor(np.eye(2)[x]).movedim(-1, 0)[None] for x in (prediction, truth)]
    assert found.surface_distance == pytest.approx(
        float(metrics.compute_average_surface_distance(*pair, symmetric=True)), rel=0.01
    )
    assert found.hd95 == pytest.approx(float(compute_hausdorff_distance(*pair, percentile=95)), rel=1e-5)


def test_absent_classes():
    empty, some = np.zeros((2, 3, 6), np.uint8), np.zeros((2, 3, 6), np.uint8)
    some[0, 0, 0] = 1
    invented, absent = score_case("x", empty, some, np.eye(4), NAMES)
    missed, _ = score_case("y", some, empty, np.eye(4), NAMES)
    assert invented[2:] == pytest.approx((0, 0, math.nan, 7, 0, 7, 0.001), nan_ok=True)
    assert missed[2:] == pytest.approx((0, math.nan, 0, 7, 0, 7, -0.001), nan_ok=True)
    assert np.isnan(absent[2:]).all()


def test_the_summary_is_a_mean_over_cases_then_classes():
    dice = {("x", "a"): 0.5, ("y", "a"): 1.0, ("z", "a"): 0.0, ("x", "b"): 0.9, ("y", "b"): math.nan}
    summary = summarise([Score(*key, value, 1, 1, 1) for key, value in (dice | {("x", "c"): math.nan}).items()])
    assert summary["dice"] == {"a": 0.5, "b": 0.9, "c": None}
    assert summary["dice_std"]["a"] == 0.5
    assert (summary["mean_dice"], summary["cases"]) == (pytest.approx(0.7), 3)


def test_names_stay_text_in_csv(tmp_path):
    scores = [Score("=1+1", '@a,"b"\né', 0.5, math.nan, 1, 2), Score("007", "b", 1, 1, 1, 0)]
    (tmp_path / "m.csv").write_bytes(csv_text(Score._fields, scores).encode())
    with (tmp_path / "m.csv").open(newline="", encoding="utf-8") as file:
        _, first, second = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert first[:6] == ["'=1+1", '\'@a,"b"\né', 0.5, "", 1, 2]
    assert second[0] == "007"
