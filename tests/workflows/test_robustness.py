"""The robustness study, and the pages that show capsules."""

import csv
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import AFFINE, blocks, decathlon, metrics_of, refusal, relative_error, reoriented, run, save
from PIL import Image
from scipy import stats

from capsule_nets import EMSegCaps2D, SegCaps2D, UCaps3D, capsule_maps, squash, vary_atoms
from capsule_nets.analysis.comparison import paired_difference
from capsule_nets.analysis.sensitivity import sensitivity
from capsule_nets.workflows import Segmenter
from capsule_transforms.augmentation.corruptions import ARTIFACTS, Condition
from capsule_transforms.io.scans import Scan

IMAGE, LABEL = blocks(7)
SCAN = Scan(Path("a.nii"), IMAGE[None], AFFINE)
QUICK = {"angles": [30], "axes": ["z"], "severities": [1]}


@pytest.mark.parametrize(("axis", "plane"), [("x", (1, 2)), ("y", (2, 0)), ("z", (0, 1))])
def test_a_quarter_turn_is_exact(axis, plane):
    scan, label = Condition(f"rotation_{axis}", 90).apply(Scan(SCAN.path, SCAN.voxels, np.eye(4)), LABEL, 0, "a")
    assert np.array_equal(label, np.rot90(LABEL, 1, plane))
    assert scan.voxels[0] == pytest.approx(np.rot90(IMAGE, 1, plane), abs=1e-2)


def test_a_turn_keeps_volumes_and_the_centre_on_uneven_voxels():
    label = np.kron(LABEL + 1, np.ones((2, 2, 2), np.uint8))
    before = Scan(SCAN.path, label[None] - 1000.0, AFFINE)
    scan, turned = Condition("rotation_all", 45).apply(before, label, 0, "a")
    assert np.bincount(turned.ravel())[1:] == pytest.approx(np.bincount(label.ravel())[1:], rel=0.03)
    centres = [nib.affines.apply_affine(each.affine, (np.array(each.shape) - 1) / 2) for each in (scan, before)]
    assert centres[0] == pytest.approx(centres[1])
    assert np.array_equal(np.isnan(scan.voxels[0]), turned == 0)


@pytest.mark.parametrize("rows", [slice(None), slice(3, 4)])
@pytest.mark.parametrize("kind", ARTIFACTS)
def test_artifacts_are_seeded_and_grow_with_severity(kind, rows):
    clean = Scan(SCAN.path, SCAN.voxels[..., rows], AFFINE)

    def corrupted(level, seed=0):
        return Condition(kind, level).apply(clean, LABEL, seed, "a")[0].voxels

    assert np.array_equal(corrupted(1), corrupted(1))
    assert np.array_equal(corrupted(1), corrupted(1, seed=1)) == (kind == "gibbs")
    assert np.abs(corrupted(0.1) - clean.voxels).mean() < np.abs(corrupted(1.5) - clean.voxels).mean() < np.inf


@pytest.mark.parametrize("kind", ARTIFACTS)
def test_artifacts_are_magnitude_images(kind):
    assert (
        Condition(kind, 1.5).apply(Scan(SCAN.path, 200.0 * (LABEL[None] > 0), AFFINE), LABEL, 0, "a")[0].voxels.min()
        >= 0
    )


def test_paired_differences_count_each_person_once():
    first, second = np.random.default_rng(0).random((2, 6, 2))
    names = [f"{person} {side}" for person in range(6) for side in "LR"]
    by_case = (dict(zip(names, values.ravel())) for values in (first, second))
    found = paired_difference(*by_case, {name: name[0] for name in names})
    expected = stats.ttest_rel(second.mean(1), first.mean(1)).confidence_interval()
    assert (found["subjects"], found["low"], found["high"]) == pytest.approx((6, *expected))


def test_a_voxelwise_model_is_insensitive_to_shifts_and_ours_is_not(trained):
    segmenter = Segmenter.load(trained, device="cpu", precision="fp32")
    assert sensitivity(segmenter, SCAN)["shift"]["probability_change"] > 1e-4
    segmenter.models[0].network = torch.nn.Conv3d(1, 3, 1)
    plain = Scan(SCAN.path, np.pad(IMAGE, 2)[None], AFFINE)
    found = sensitivity(segmenter, plain)
    assert max(found["shift"].values()) < 1e-4 < found["rescale"]["probability_change"]


def test_runs_meet_the_same_scans_which_can_be_saved(trained, tmp_path):
    for k in range(3):
        for folder, voxels in zip(("images", "labels"), blocks(20 + k)):
            save(tmp_path / f"data/{folder}/=scan{k}.nii.gz", *reoriented(voxels, "PIL"))
    out, runs = tmp_path / "out", {"<b>$x$": str(trained), "copy": str(shutil.copytree(trained, tmp_path / "copy"))}
    run("ucaps_3d", "robustness", dataset_dir=tmp_path / "data", output_dir=out, runs=runs, save_scans="true", **QUICK)
    summary = metrics_of(out)
    dice = {each["condition"]: each["mean_dice"] for each in summary["scores"]}
    assert len(dice) == 7 and dice["spike_1"] < 0.9 < dice["clean"]
    assert {each["difference"] for each in summary["differences"]} == {0}
    assert "&lt;b&gt;" in (page := (out / "report.html").read_text("utf-8")) and "<b>" not in page
    rows = list(csv.DictReader((out / "metrics.csv").open()))
    assert len(rows) == 7 * 2 * 3 * 2 and rows[0]["case"] == "'=scan0"
    source, saved = (
        nib.load(path / "=scan0.nii.gz") for path in (tmp_path / "data/images", out / "scans/motion_1/imagesTr")
    )
    assert saved.shape == source.shape and np.array_equal(saved.affine, source.affine)
    for name, tolerance in (("motion_1", 1e-3), ("rotation_z_30", 0.15)):  # Filled corners change the z-scores.
        run("ucaps_3d", "evaluate", bundle_root=trained, dataset_dir=out / "scans" / name, output_dir=tmp_path / name)
        assert metrics_of(tmp_path / name)["mean_dice"] == pytest.approx(dice[name], abs=tolerance)


def test_only_cases_new_to_every_run_are_scored(trained, data, tmp_path):
    settings = {"dataset_dir": data, "axes": [], "artifacts": [], "sensitivity": False}
    run("ucaps_3d", "cross_validate", dataset_dir=data, output_dir=(cv := tmp_path / "cv"), max_steps=2, folds=2)
    run(cv, cv / "configs/robustness.yaml", output_dir=tmp_path / "a", **settings)
    assert metrics_of(tmp_path / "a")["scores"][0]["dice"] == pytest.approx(metrics_of(cv)["dice"])
    run("unet_3d", "robustness", output_dir=tmp_path / "b", runs=[str(trained), str(cv)], **settings)
    assert metrics_of(tmp_path / "b")["cases"] == 2
    settings["output_dir"] = tmp_path / "c"
    folds = [str(cv / f"fold_{fold}") for fold in range(2)]
    assert "in the training of some run" in refusal("unet_3d", "robustness", runs=folds, **settings)
    assert "Choose among gibbs" in refusal("unet_3d", "robustness", **settings | {"artifacts": ["blur"]})
    (cv / "fold_0/run.json").unlink()
    assert "which scans it was trained on" in refusal("unet_3d", "robustness", runs=folds, **settings)


def test_pictures_turn_in_their_plane_and_show_their_capsules(tmp_path):
    for k in range(4):
        for folder, voxels in zip(("images", "masks"), blocks(k)):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(voxels[:, :, 3].astype(np.uint8)).save(tmp_path / f"data/{folder}/{k}.png")
    model, data = tmp_path / "run", tmp_path / "data"
    run("segcaps_2d", "train", "augment", dataset_dir=data, output_dir=model, max_steps=3)
    settings = {"angles": [30], "severities": [1], "save_scans": True}
    run(model, model / "configs/robustness.yaml", dataset_dir=data, output_dir=tmp_path / "out", **settings)
    assert [path.name for path in (tmp_path / "out/scans").glob("rot*")] == ["rotation_z_30"]
    run(model, model / "configs/evaluate.yaml", dataset_dir=tmp_path / "out/scans/spike_1", output_dir=tmp_path / "e")
    assert metrics_of(tmp_path / "e")["cases"] == 1
    run(model, model / "configs/capsules.yaml", dataset_dir=data / "images/0.png", output_dir=tmp_path, atoms=[1])
    assert (tmp_path / "0_capsules.html").read_text("utf-8").count("<img") == 2 + 12


@pytest.mark.parametrize(("make", "grid"), [(UCaps3D, (16, 8, 8)), (SegCaps2D, (16, 8)), (EMSegCaps2D, (16, 8))])
def test_maps_and_varied_atoms(make, grid):
    network, image = make(1, 3).eval(), torch.randn(2, 1, *grid)
    label, before = torch.randint(3, image.shape), network(image)
    maps = capsule_maps(network, image)
    assert all(torch.allclose(each.couplings.sum(2), torch.ones(()), atol=1e-5) for each in maps.values())
    assert relative_error(list(maps.values())[-1].lengths, network(image, label).lengths) < 1e-5
    drawn = vary_atoms(network, image, label, [0, 3], [0, 0.5])
    assert relative_error(drawn[1, 0], network(image, label).reconstruction) < 1e-5
    assert not torch.equal(drawn[0, 1], drawn[1, 1])
    assert torch.equal(network(image), before)


def test_couplings_are_those_that_made_the_parents():
    layer, children = UCaps3D(1, 3).encoder[1], torch.randn(1, 4, 8, 3, 3, 3)
    total = (layer.couplings(children).unsqueeze(3) * layer.votes(children)).sum(1) + layer.bias[..., None, None, None]
    assert relative_error(squash(total), layer(children)) < 1e-5


def test_a_unet_has_no_capsules_to_show(tmp_path):
    run("unet_3d", "train", dataset_dir=decathlon(tmp_path, 1), output_dir=tmp_path / "run", fold="all", max_steps=1)
    assert "has no capsules" in refusal("ucaps_3d", "capsules", bundle_root=tmp_path / "run", dataset_dir=tmp_path)
