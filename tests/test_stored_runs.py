"""Folders that released versions wrote. format_1.tar.gz is from commit 933ba72, on the data of `decathlon`."""

import tarfile

import numpy as np
import pytest
import torch
from helpers import ROOT, metrics_of, relative_error, run, voxels_of


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr("capsule_nets.workflows.hardware.has_fast_bf16", lambda _: False)  # As when they were made.
    with tarfile.open(ROOT / "tests/stored/format_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_finished_run_serves_every_command(stored, data):
    old = stored / "finished"
    run(old, old / "configs/inference.json", dataset_dir=data, output_dir=stored / "masks")
    masks = list(old.glob("predictions/*.nii.gz"))
    assert len(masks) == 2
    assert all(np.array_equal(voxels_of(mask), voxels_of(stored / "masks/imagesTr" / mask.name)) for mask in masks)
    run(old, old / "configs/evaluate.yaml", dataset_dir=data, output_dir=stored / "scores")
    assert metrics_of(stored / "scores")["dice"] == metrics_of(old)["dice"]
    run("ucaps_3d", "robustness", bundle_root=old, dataset_dir=data, output_dir=stored / "study", axes=[], artifacts=[])
    assert metrics_of(stored / "study")["scores"][0]["dice"] == pytest.approx(metrics_of(old)["dice"])
    run(old, old / "configs/train.json", dataset_dir=data, output_dir=stored / "tuned", start_from=old, max_steps=1)
    assert metrics_of(stored / "tuned")["mean_dice"] > 0.5


def test_a_stopped_run_ends_as_it_would_have(stored, data):
    settings = {"network_def::features": [2] * 6, "max_steps": 4, "patch_size": [32, 16, 16]}
    run("unet_3d", "train", dataset_dir=data, output_dir=stored / "stopped", **settings)
    found, expected = (torch.load(stored / name) for name in ("stopped/models/model.pt", "weights_if_unbroken.pt"))
    kernels = [name for name in expected if expected[name].ndim == 5]
    assert max(relative_error(found[name], expected[name]) for name in kernels) < 1e-3
