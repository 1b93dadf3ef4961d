"""Scoring runs and other tools' masks, and comparing them."""

import json
import shutil

import numpy as np
import pytest
from helpers import QUICK, blocks, decathlon, metrics_of, read, refusal, rows_of, run, save, two_folders
from scipy import stats

from capsule_nets.workflows import compare, evaluate, score, train
from capsule_transforms import InputError


def test_evaluate_leaves_out_what_the_model_was_trained_on(trained, data, tmp_path):
    run(trained, trained / "configs/evaluate.yaml", dataset_dir=data, output_dir=tmp_path / "a")
    assert metrics_of(tmp_path / "a")["dice"] == metrics_of(trained)["dice"]
    run(
        "ucaps_3d",
        "train",
        "evaluate",
        bundle_root=trained,
        dataset_dir=data,
        output_dir=tmp_path / "b",
        include_seen="true",
    )
    assert (metrics_of(tmp_path / "b")["cases"], len(metrics_of(tmp_path / "b")["seen"])) == (8, 6)
    assert "6 of them were seen in training" in (tmp_path / "b/report.html").read_text("utf-8")
    assert "holds a run of train" in refusal(
        trained, trained / "configs/evaluate.yaml", dataset_dir=data, output_dir=trained
    )


def test_evaluate_refuses_labels_that_mean_something_else(trained, tmp_path):
    swapped = decathlon(tmp_path / "data", 1, labels={"0": "background", "1": "cube", "2": "box"})
    assert "Renumber" in refusal(
        trained, trained / "configs/evaluate.yaml", dataset_dir=swapped, output_dir=tmp_path / "a"
    )


def test_evaluate_leaves_out_other_scans_of_known_people(tmp_path):
    first = two_folders(tmp_path / "first", {f"sub-{k}_ses-1": blocks(k) for k in range(3)})
    later = two_folders(tmp_path / "later", {f"sub-{k}_ses-2": blocks(10 + k) for k in range(2, 5)})
    model = train("ucaps_3d", dataset_dir=first, output_dir=tmp_path / "run", fold="all", **QUICK)
    assert list(evaluate(model, dataset_dir=later, output_dir=tmp_path / "a").metrics["truths"]) == [
        "sub-3_ses-2",
        "sub-4_ses-2",
    ]
    assert evaluate(model, dataset_dir=later, output_dir=tmp_path / "b", new_people=True).metrics["cases"] == 3
    (model.path / "run.json").unlink()
    with pytest.raises(InputError, match="Copy its run.json"):
        evaluate(model, dataset_dir=first, output_dir=tmp_path / "c")


def test_scoring_names_an_image_that_has_no_label(tmp_path, caplog):
    root = two_folders(tmp_path / "data", {name: blocks(k) for k, name in enumerate(("anna", "ben"))})
    (root / "labels/ben.nii.gz").unlink()
    save(tmp_path / "masks/anna.nii.gz", blocks(0)[1])
    assert score(tmp_path / "masks", dataset_dir=root, output_dir=tmp_path / "out").metrics["cases"] == 1
    assert "Not scoring 1 image(s) with no label" in caplog.text and "ben.nii.gz" in caplog.text


def test_scoring_a_runs_own_masks_gives_its_scores(trained, data, tmp_path):
    found, expected = score(trained / "predictions", dataset_dir=data, output_dir=tmp_path).metrics, metrics_of(trained)
    assert all(found[key] == expected[key] for key in ("dice", "hd95", "surface_dice", "volume_error", "people"))


@pytest.fixture
def scored(tmp_path):
    """Two tools' masks for six people, two scans each."""
    names = {f"patient{k // 2}_frame{k % 2}": k for k in range(12)}
    root = two_folders(tmp_path / "data", {name: blocks(k) for name, k in names.items()}, labels=["a_1 & b", "c|d"])
    for tool, ending in enumerate(("", "_seg")):
        for name, k in names.items():
            save(tmp_path / f"masks{tool}/{name}{ending}.nii.gz", np.roll(blocks(k)[1], (k + tool) % (2 + tool), 1))
        score(tmp_path / f"masks{tool}", dataset_dir=root, output_dir=tmp_path / f"tool{tool}")
    return tmp_path


def test_compare_pairs_people_and_escapes_names(scored):
    compare(scored / "tool0", scored / "tool1", output_dir=scored / "out")
    by_person = (
        np.reshape([float(row["dice"]) for row in rows_of(scored / f"tool{k}/metrics.csv")], (6, 4)).mean(1)
        for k in (1, 0)
    )
    expected = stats.ttest_rel(*by_person).confidence_interval()
    row = next(row for row in rows_of(scored / "out/differences.csv") if row["class"].startswith("Mean"))
    assert [float(row[key]) for key in ("low", "high", "subjects")] == pytest.approx([*expected, 6], abs=1e-5)
    assert r"a\_1 \& b & " in (scored / "out/comparison.tex").read_text("utf-8")
    assert r"| c\|d | " in (scored / "out/comparison.md").read_text("utf-8")
    assert "a_1 &amp; b" in (scored / "out/report.html").read_text("utf-8")


def test_compare_and_score_refuse_what_does_not_match(scored):
    (scored / "masks1/patient0_frame0_seg.nii.gz").rename(scored / "masks1/stranger.nii.gz")
    options = {"dataset_dir": scored / "data", "output_dir": scored / "tool1"}
    with pytest.raises(InputError, match="stranger.nii.gz has the name of no labelled case"):
        score(scored / "masks1", **options)
    (scored / "masks1/stranger.nii.gz").unlink()
    score(scored / "masks1", **options)
    with pytest.raises(InputError, match="different cases.*patient0_frame0"):
        compare(scored / "tool0", scored / "tool1", output_dir=scored / "out")
    compare(scored / "tool0", scored / "tool1", output_dir=scored / "out", common_cases=True)
    assert "11 cases of 6 people" in (scored / "out/comparison.md").read_text("utf-8")
    changed = read(shutil.copytree(scored / "tool0", scored / "other") / "metrics.json")
    changed["truths"]["patient1_frame0"] = "another label"
    (scored / "other/metrics.json").write_text(json.dumps(changed))
    with pytest.raises(InputError, match="against different labels"):
        compare(scored / "tool0", scored / "other", output_dir=scored / "out")
