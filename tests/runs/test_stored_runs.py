"""Folders that released versions wrote, on the data of `decathlon`: format 1 at 933ba72, and format 2 at 85ad6c5."""

import tarfile

import numpy as np
import pytest
import torch
from helpers import ROOT, metrics_of, read, refusal, relative_error, run, voxels_of

from capsule_nets.label.versions import Versions
from capsule_nets.workflows import Segmenter, compare
from capsule_transforms.datasets.cases import Case

STOPPED = {  # The commands that were stopped.
    1: (("unet_3d", "train"), {"network_def::features": [2] * 6, "max_steps": 4, "patch_size": [32, 16, 16]}),
    2: (("ucaps_3d", "train", "best"), {"max_steps": 6, "patch_size": [16, 16, 16]}),
}


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setattr("capsule_nets.hardware.has_fast_bf16", lambda _: False)  # As when they were made.
    with tarfile.open(ROOT / f"tests/stored/format_{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("stored", [1, 2], indirect=True)
def test_a_finished_run_serves_every_command(stored, data):
    old = stored / "finished"
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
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
    compare(old, stored / "scores", output_dir=stored / "table")
    assert "+0.00" in (stored / "table/comparison.md").read_text("utf-8")
    assert before == {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("stored", "number"), [(1, 1), (2, 2)], indirect=["stored"])
def test_a_stopped_run_ends_as_it_would_have(stored, data, number):
    configs, settings = STOPPED[number]
    settings = settings | {"dataset_dir": data, "output_dir": stored / "stopped"}
    assert "seed = 0, not 1" in refusal(*configs, **settings, seed=1)
    run(*configs, **settings)
    found, expected = (torch.load(stored / name) for name in ("stopped/models/model.pt", "weights_if_unbroken.pt"))
    kernels = [name for name in expected if expected[name].ndim == 5]
    assert max(relative_error(found[name], expected[name]) for name in kernels) < (1e-3 if number == 1 else 0.05)
    assert Segmenter.load(stored / "stopped")(data / "imagesTr/case_0.nii.gz").shape == (14, 16, 12)


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_monais_evaluator_and_monai_labels_versions(stored, data):
    old = stored / "finished"
    (name, _), masks = read(old / "folds.json")[0], stored / "masks"
    scan = data / f"imagesTr/{name}.nii.gz"
    run(old, old / "configs/inference.json", run_id="run_evaluator", dataset_dir=scan, output_dir=masks)
    assert np.array_equal(*(voxels_of(folder / f"{name}_seg.nii.gz") for folder in (masks, old / "predictions")))
    versions = Versions(old, stored / "versions")
    (mask,) = versions.path("version_1").glob("predictions/*.nii.gz")
    found = Segmenter.load(versions.path("version_1"))(data / "imagesTr" / mask.name.replace("_seg", ""))
    assert np.array_equal(found, voxels_of(mask))
    versions.fine_tune({Case(name, (scan,), data / f"labelsTr/{name}.nii.gz"): ()}, max_steps=1)
    assert set(versions.names()) == {"original", "version_1", "version_2"}
