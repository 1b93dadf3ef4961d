"""What MONAI's own tools make of a bundle or a run folder that was copied out alone."""

import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace

import mlflow
import monai.bundle
import numpy as np
import pytest
import torch
from helpers import (
    AFFINE,
    BUNDLES,
    ROOT,
    SHARED,
    blocks,
    dice,
    hidden_ball,
    metrics_of,
    needs_shared,
    read,
    relative_error,
    reoriented,
    run,
    save,
    voxels_of,
)

from capsule_nets.workflows import Segmentation, Segmenter
from capsule_transforms.io.images import digest

NAMES = [*sorted(path.parent.name for path in BUNDLES.glob("*/configs")), "a run"]
WITHOUT_US = """
import sys, numpy, onnxruntime, torch
image = numpy.load("image.npy")
numpy.save("script.npy", torch.jit.load("models/model.ts")(torch.from_numpy(image)).detach().numpy())
numpy.save("onnx.npy", onnxruntime.InferenceSession("models/model.onnx").run(None, {"image": image})[0])
assert not any(name.startswith(("capsule", "monai")) for name in sys.modules)
"""


@pytest.fixture(params=NAMES)
def bundle(request, tmp_path):
    source = request.getfixturevalue("trained") if request.param == "a run" else BUNDLES / request.param
    return shutil.copytree(source, tmp_path / "copy")


@needs_shared
def test_metadata(bundle):
    schema = shutil.copy(SHARED / "data/meta_schema_20240725.json", bundle)
    monai.bundle.verify_metadata(str(bundle / "configs/metadata.json"), str(schema))


@pytest.mark.parametrize("bundle", [*NAMES, "ucaps_3d/cardiac"], indirect=True)
def test_the_zoos_checks(bundle):
    configs, about = bundle / "configs", read(bundle / "configs/metadata.json")
    # What the zoo's verify_bundle.py asks besides MONAI's commands.
    assert all((bundle / name).is_file() for name in ("LICENSE", "docs/README.md", "models/model.pt"))
    assert about["version"] in about["changelog"]
    for name, kind in (("inference.json", "infer"), ("train.json", "train"), ("train.yaml", "train")):
        assert (
            monai.bundle.create_workflow(config_file=str(configs / name), workflow_type=kind).check_properties() == []
        )
        monai.bundle.verify_net_in_out("network_def", str(configs / "metadata.json"), str(configs / name), device="cpu")
    expected = Segmenter.load(bundle, device="cpu").models[0].network.state_dict()
    for kind in ("train", "inference"):
        found = monai.bundle.load("copy", bundle_dir=bundle.parent, workflow_type=kind, device="cpu").state_dict()
        assert found.keys() == expected.keys() and all(torch.equal(found[key], expected[key]) for key in found)


@pytest.mark.parametrize("name", ["trained", "located_run", *NAMES[:-1]])
def test_monais_evaluator_gives_our_mask(request, name, tmp_path):
    if name in NAMES and not (SHARED / "data").is_dir():
        pytest.skip("../shared/data is absent")
    bundle = BUNDLES / name if name in NAMES else request.getfixturevalue(name)
    image, affine = (hidden_ball(30)[0], np.eye(4)) if name == "located_run" else (blocks(30)[0], AFFINE)
    if name in NAMES:
        image, affine = voxels_of(SHARED / "data/Task04_Hippocampus/imagesTs/hippocampus_002.nii.gz"), np.eye(4)
    scan = save(tmp_path / "in/a.nii.gz", *reoriented(image, "PIL", affine))
    for run_id, options in (("run", {"precision": "fp32"}), ("run_evaluator", {})):
        run(
            bundle,
            bundle / "configs/inference.json",
            run_id=run_id,
            dataset_dir=scan,
            output_dir=tmp_path / run_id,
            **options,
        )
    ours, theirs = (voxels_of(tmp_path / run_id / "a_seg.nii.gz") for run_id in ("run", "run_evaluator"))
    assert np.array_equal(ours, theirs) and np.count_nonzero(ours) > 200


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("bundle", ["ucaps_3d", "segcaps_2d", "segcaps_3d", "unet_3d"], indirect=True)
def test_exports_hold_at_another_size_without_our_package(bundle, monkeypatch):
    monkeypatch.chdir(bundle)
    monai.bundle.ckpt_export(config_file="configs/inference.json")
    monai.bundle.onnx_export(args_file="configs/onnx.yaml")
    model = Segmenter.load(bundle, device="cpu").models[0]
    grid = (16, 32, 48) if "UNet" in type(model.network).__name__ else (19, 26, 13)[: model.network.spatial_dims]
    image = torch.randn(2, model.plan.in_channels, *grid)
    np.save("image.npy", image.numpy())
    subprocess.run([sys.executable, "-c", WITHOUT_US], check=True)
    for name in ("script.npy", "onnx.npy"):
        assert relative_error(torch.from_numpy(np.load(name)), model.network.eval()(image)) < 1e-4


@pytest.mark.parametrize("config", ["train", "cross_validate"])
def test_mlflow_gets_the_curves_and_the_scores(data, tmp_path, config):
    run("ucaps_3d", config, dataset_dir=data, output_dir=tmp_path, max_steps=3, fold=1, tracking="mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlruns.db")
    (found,) = client.search_runs([client.get_experiment_by_name("monai_experiment").experiment_id])
    folder = tmp_path if config == "train" else tmp_path / "fold_1"
    assert (found.info.status, found.data.params["max_steps"]) == ("FINISHED", "3")
    assert found.data.metrics["mean_dice"] == metrics_of(folder)["mean_dice"]
    assert [each.step for each in client.get_metric_history(found.info.run_id, "loss")] == [1, 2, 3]


def test_the_training_properties_take_effect(data, tmp_path):
    steps = []

    class Counter:
        def attach(self, engine):
            engine.add_event_handler(monai.engines.IterationEvents.LOSS_COMPLETED, lambda: steps.append(1))

    workflow = monai.bundle.create_workflow(
        config_file=str(BUNDLES / "ucaps_3d/configs/train.yaml"),
        workflow_type="train",
        output_dir=str(tmp_path),
        max_steps=2,
    )
    workflow.max_epochs, workflow.train_handlers = 2, [{"_target_": Counter}]
    entries = json.loads((data / "dataset.json").read_text())["training"][:4]
    workflow.train_dataset_data = [{key: str(data / path) for key, path in entry.items()} for entry in entries]
    workflow.initialize()
    workflow.run()
    assert (len(steps), metrics_of(tmp_path)["run"]["training cases"]) == (4, 3)


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "examples/generate_bundles.py"))["all_generated_files"]().items():
        assert path.read_text() == text, f"{path} is out of date. Run: make bundles"


def test_the_shipped_weights_are_small_and_leave_no_claim_in_a_run(trained):
    sizes = [path.stat().st_size for path in BUNDLES.glob("**/models/model.pt")]
    assert len(sizes) >= 5 and sum(sizes) < 25e6
    assert "Hippocampus" not in (trained / "configs/metadata.json").read_text()


@needs_shared
def test_the_cardiac_weights_find_the_atrium_of_a_person_that_they_have_not_seen():
    folder, segmenter = SHARED / "data/Task02_Heart", Segmenter.load("ucaps_3d/cardiac")
    scan = segmenter.read(folder / "imagesTr/la_018.nii.gz")
    assert digest(scan.to_ras().voxels) not in read(BUNDLES / "ucaps_3d/cardiac/run.json")["seen"]
    for affine in (scan.affine, scan.affine[[2, 0, 1, 3]]):  # The task's header, and the true one.
        assert dice(segmenter(replace(scan, affine=affine)), voxels_of(folder / "labelsTr/la_018.nii.gz")) > 0.9


def test_a_scan_with_swapped_axes_is_reported():
    plan, classes = Segmenter.load("ucaps_3d/cardiac").plan, np.zeros((64, 64, 30), np.uint8)
    classes[:10, :10, :8] = 1
    affine = np.diag([5.0, 5, 5, 1])
    assert Segmentation(classes.T, affine, plan, 0).warning == ""  # This model takes any orientation.
    plan = replace(plan, frame_side=None)
    assert Segmentation(classes, affine, plan, 0).warning == ""
    assert Segmentation(classes.T, affine[:, [2, 1, 0, 3]], plan, 0).warning == ""
    assert "swapped" in Segmentation(classes.T, affine, plan, 0).warning


@needs_shared
@pytest.mark.parametrize("bundle", NAMES[:-1], indirect=True)
def test_the_shipped_weights_find_a_hippocampus_that_they_have_not_seen(bundle, tmp_path):
    settings = {"max_cases": 2, "axes": [], "artifacts": [], "sensitivity": False, "output_dir": tmp_path / "out"}
    source = SHARED / "data/Task04_Hippocampus"
    entries = json.loads((source / "dataset.json").read_text())["training"]
    listed = [{key: str(source / path) for key, path in entries[index].items()} for index in range(0, 40, 2)]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": listed}))
    run(bundle, bundle / "configs/robustness.yaml", dataset_dir=tmp_path, **settings)
    assert metrics_of(tmp_path / "out")["scores"][0]["mean_dice"] > 0.7
