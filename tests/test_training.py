"""Training and cross-validation, through the real configs."""

import csv
import hashlib
import json
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import monai.bundle
import numpy as np
import pytest
import torch
from helpers import (
    AFFINE,
    BUNDLES,
    SHARED,
    blocks,
    decathlon,
    metrics_of,
    needs_shared,
    refusal,
    run,
    run_in_shell,
    save,
    voxels_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from capsule_nets import UCaps3D
from capsule_nets.workflows import Segmenter, training
from capsule_nets.workflows.hardware import Hardware

QUICK = {"max_steps": 2, "patch_size": [16, 16, 16]}


def rows_of(folder):
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read(path):
    return json.loads(path.read_text())


def test_a_run_learns_and_its_scores_are_those_of_its_masks(trained, data):
    metrics, held_out = metrics_of(trained), read(trained / "folds.json")[0]
    assert metrics["mean_dice"] > 0.9
    assert [(row["case"], row["class"]) for row in rows_of(trained)] == [
        (c, k) for c in sorted(held_out) for k in ("box", "cube")
    ]
    pairs = [
        (voxels_of(trained / f"predictions/{c}_seg.nii.gz"), voxels_of(data / f"labelsTr/{c}.nii.gz")) for c in held_out
    ]
    dice = [2 * ((a == 2) & (b == 2)).sum() / ((a == 2).sum() + (b == 2).sum()) for a, b in pairs]
    assert metrics["dice"]["cube"] == pytest.approx(np.mean(dice))
    assert metrics["run"]["training cases"] == 6
    assert not metrics["seen"]


def test_every_loss_is_logged_and_the_report_stands_alone(trained):
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == {
        "loss",
        "cross_entropy",
        "dice",
        "margin",
        "reconstruction",
        "learning_rate",
    }
    assert events.Scalars("margin")[-1].value < events.Scalars("margin")[0].value
    page = (trained / "report.html").read_text("utf-8")
    assert page.count("src=") == page.count('src="data:image/png') == 3
    assert "Worst: case_" in page


def test_a_run_copied_alone_is_a_bundle(trained, data, tmp_path):
    shutil.copytree(trained, tmp_path / "copy")
    weights = torch.load(tmp_path / "copy/models/model.pt")
    for kind in ("train", "inference"):
        with pytest.warns(UserWarning, match="parsing config_file"):
            network = monai.bundle.load("copy", bundle_dir=tmp_path, workflow_type=kind, device="cpu")
        assert isinstance(network, UCaps3D)
        assert all(torch.equal(tensor, weights[name]) for name, tensor in network.state_dict().items())
    assert read(tmp_path / "copy/configs/inference.json")["network_def"]["agreement"] == "cosine"
    assert read(tmp_path / "copy/run.json")["format_version"] == 2
    run(
        tmp_path / "copy",
        tmp_path / "copy/configs/train.yaml",
        dataset_dir=data,
        output_dir=tmp_path / "again",
        max_steps=1,
    )
    assert metrics_of(tmp_path / "again")["run"]["parameters"] == metrics_of(trained)["run"]["parameters"]


@needs_shared
@pytest.mark.parametrize("bundle", ["ucaps_3d", "ss_3dcapsnet", "segcaps_2d", "segcaps_3d", "unet_3d", None])
def test_metadata_follows_monais_schema(bundle, trained):

    jsonschema = pytest.importorskip("jsonschema")
    schema = read(SHARED / "data/meta_schema_20240725.json")
    jsonschema.validate(read((BUNDLES / bundle if bundle else trained) / "configs/metadata.json"), schema)


def test_cross_validation(data, tmp_path, capsys):
    settings = {"dataset_dir": data, "output_dir": tmp_path / "cv", **QUICK}
    run("ucaps_3d", "cross_validate", fold=2, **settings)
    finished = (tmp_path / "cv/fold_2/models/model.pt").stat().st_mtime_ns
    run("ucaps_3d", "train", "cross_validate", **settings)
    assert (tmp_path / "cv/fold_2/models/model.pt").stat().st_mtime_ns == finished
    folds, rows = read(tmp_path / "cv/folds.json"), rows_of(tmp_path / "cv")
    assert sorted((row["case"], row["fold"]) for row in rows if row["class"] == "box") == sorted(
        (name, str(k)) for k, fold in enumerate(folds) for name in fold
    )
    assert len(rows) == 16
    assert metrics_of(tmp_path / "cv")["mean_dice"] == pytest.approx(
        np.mean([float(row["dice"]) for row in rows]), abs=1e-5
    )
    assert capsys.readouterr().out.splitlines()[-4].split() == [
        "Class",
        "Dice",
        "%",
        "Precision",
        "%",
        "Recall",
        "%",
        "HD95",
        "mm",
    ]

    scan, maps = data / "imagesTr/case_0.nii.gz", {}
    for name, folder, ensemble in [(k, f"cv/fold_{k}", "false") for k in range(4)] + [("all", "cv", "true")]:
        output = tmp_path / f"masks_{name}"
        config = tmp_path / folder / "configs/inference.json"
        run(tmp_path / folder, config, dataset_dir=scan, output_dir=output, ensemble=ensemble, probabilities="true")
        maps[name] = voxels_of(output / "case_0_prob.nii.gz")
    assert maps["all"] == pytest.approx(np.mean([maps[k] for k in range(4)], 0), abs=1e-6)
    assert np.array_equal(maps["all"].argmax(-1), voxels_of(tmp_path / "masks_all/case_0_seg.nii.gz"))


def test_fold_all_trains_on_everything_and_claims_no_score(data, tmp_path):
    run("unet_3d", "train", dataset_dir=data, output_dir=tmp_path, fold="all", max_steps=1)
    assert (metrics_of(tmp_path)["mean_dice"], metrics_of(tmp_path)["run"]["training cases"]) == (None, 8)


def test_held_out_labels_have_no_say_in_the_weights(data, tmp_path):
    changed = decathlon(tmp_path / "changed")
    settings = {"val_interval": 1, "class_balance": 0.5, "channels": ["CT"], "device": "cpu", **QUICK}
    run("ucaps_3d", "train", dataset_dir=data, output_dir=tmp_path / "a", **settings)
    for name in read(tmp_path / "a/folds.json")[0]:
        save(changed / f"labelsTr/{name}.nii.gz", 2 - blocks()[1])
    run("ucaps_3d", "train", dataset_dir=changed, output_dir=tmp_path / "b", **settings)
    assert (tmp_path / "a/models/model.pt").read_bytes() == (tmp_path / "b/models/model.pt").read_bytes()
    assert metrics_of(tmp_path / "a")["dice"] != metrics_of(tmp_path / "b")["dice"]


def test_plateau_early_stop_and_best_weights(data, tmp_path, monkeypatch):
    scores, weights = iter([0.1, 0.5, 0.2, 0.2, 0.2]), []

    def scripted(cases, segmenter):
        weights.append(segmenter.models[0].network.head.bias.detach().cpu().clone())
        return next(scores)

    monkeypatch.setattr(training, "validation_dice", scripted)
    schedule = {
        "_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "optimizer": "@optimizer",
        "mode": "max",
        "patience": 0,
    }
    settings = QUICK | {
        "max_steps": 50,
        "val_interval": 2,
        "early_stop": 6,
        "lr_scheduler": schedule,
        "learning_rate": "1e-2",
    }
    run("ucaps_3d", "train", dataset_dir=data, output_dir=tmp_path, **settings)
    assert metrics_of(tmp_path)["run"]["steps"] == 10
    assert [row["learning_rate"] for row in read(tmp_path / "history.json") if "loss" in row][-1] == pytest.approx(1e-4)
    assert torch.equal(torch.load(tmp_path / "models/model.pt")["head.bias"], weights[1])


def test_pretraining_never_sees_the_scored_people(tmp_path):
    root = tmp_path / "data"
    for k in range(4):
        for folder, voxels in zip(("imagesTr", "labelsTr"), blocks(k)):
            save(root / folder / f"sub-{k}_a.nii", voxels)
        save(root / "imagesTs" / f"sub-{k}_b.nii", blocks(10 + k)[0])
    settings = {"dataset_dir": root, "pretrain_steps": 2, **QUICK}
    run("ss_3dcapsnet", "cross_validate", output_dir=tmp_path / "cv", **settings)
    seen = [set(torch.load(tmp_path / f"cv/fold_{k}/pretraining/models/stem.pt")["seen"]) for k in range(4)]
    assert [len(each) for each in seen] == [6] * 4
    assert not set.intersection(*seen)

    run("ss_3dcapsnet", "pretrain", output_dir=tmp_path / "stem", **settings)
    given = settings | {"pretrained": tmp_path / "stem", "learning_rate": 0}
    assert "would not be fair" in refusal("ss_3dcapsnet", "cross_validate", output_dir=tmp_path / "unfair", **given)
    run("ss_3dcapsnet", "train", output_dir=tmp_path / "run", **given)
    stem, model = torch.load(tmp_path / "stem/models/stem.pt")["stem"], torch.load(tmp_path / "run/models/model.pt")
    assert torch.equal(stem["0.0.weight"], model["stem.0.0.weight"])
    assert not (tmp_path / "run/pretraining").exists()


def test_pretraining_on_a_folder_of_scans(data, tmp_path):
    run("ss_3dcapsnet", "pretrain", dataset_dir=data / "imagesTr", output_dir=tmp_path, max_steps=2)
    assert [metrics_of(tmp_path)["run"][key] for key in ("scans", "steps")] == [8, 2]


def test_any_monai_network_by_config(data, tmp_path):
    overlay = "\ufeffnetwork_def:\r\n  _target_: UNet\r\n  spatial_dims: 3\r\n  in_channels: '@in_channels'\r\n"
    overlay += "  out_channels: '@out_channels'\r\n  channels: '@widths'\r\n  strides: [2, 2, 2, 2]\r\n"
    overlay += "widths: [4, 4, 4, 4, 4]\r\nlearning_rate: 1e-4\r\nbatch_size: '2'\r\n"
    overlay += "loss: {_target_: DiceCELoss, softmax: true, to_onehot_y: true}"
    (tmp_path / "net.yaml").write_bytes(overlay.encode())
    run("unet_3d", "train", tmp_path / "net.yaml", dataset_dir=data, output_dir=tmp_path / "run", max_steps=1)
    assert read(tmp_path / "run/history.json")[0]["learning_rate"] == 1e-4
    odd = save(tmp_path / "odd.nii", blocks(shape=(20, 40, 12))[0])
    assert Segmenter.load(tmp_path / "run")(odd).shape == (20, 40, 12)


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script> $x^$", "$__import__('sys').exit()", "%fat"]
    root = decathlon(tmp_path / "data #1", 4, labels=dict(enumerate(["background", *names])), modality={"0": "@T1"})
    run("ucaps_3d", "train", dataset_dir=root, output_dir=tmp_path / "run", **QUICK)
    assert list(metrics_of(tmp_path / "run")["dice"]) == names
    assert "<script>" not in (tmp_path / "run/report.html").read_text("utf-8")
    run(tmp_path / "run", tmp_path / "run/configs/inference.json", dataset_dir=root, output_dir=tmp_path / "masks")
    assert len(list((tmp_path / "masks/imagesTr").iterdir())) == 4


def test_ct_with_mixed_spacing_and_absent_classes(tmp_path):
    for k in range(4):
        image, label = blocks(k)
        affine = AFFINE * [1, 1, 1 + k, 1]
        save(tmp_path / f"data/images/{k}.nii", np.stack([10 * image - 1000, image], -1), affine)
        save(
            tmp_path / f"data/labels/{k}.nii", [label * 3, label * 3, (label == 1) * np.uint8(3), label * 0][k], affine
        )
    run(
        "segcaps_3d",
        "train",
        dataset_dir=tmp_path / "data",
        output_dir=tmp_path / "run",
        channels=["CT", "PET"],
        fold="all",
        **QUICK,
    )
    plan = read(tmp_path / "run/configs/plan.json")
    assert (plan["spacing"], list(plan["labels"]), plan["windows"][1]) == ([1, 1.5, 5], ["0", "3", "6"], None)
    assert 300 < plan["windows"][0][2] < 1100
    assert set(np.unique(Segmenter.load(tmp_path / "run")(tmp_path / "data/images/0.nii"))) <= {0, 3, 6}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dataset_dir": "nowhere"}, "nowhere is not a folder. Set --dataset_dir"),
        ({"flod": 2}, "no setting --flod here. Did you mean --fold?"),
        ({"fold": 4}, "Set --fold to 0, 1, 2, 3 or all"),
        ({"split": "papr"}, "--split is 'papr'. Set it to subject or paper"),
        ({"max_steps": "many"}, "--max_steps is 'many'"),
        ({"device": "gpu"}, "--device gpu is not available"),
        ({"in_channels": 2}, "Set --in_channels 1"),
        ({"network_def::in_channels": 2}, "Set its in_channels to 1"),
        ({"network_def::out_channels": 2}, "out_channels to 3"),
        ({"network_def::iteratons": 2}, "unexpected keyword argument 'iteratons'"),
        ({"channels": ["T1", "T2"]}, "1 channel(s), but 2 are expected"),
    ],
)
def test_mistakes_stop_the_run_before_it_claims_its_folder(data, tmp_path, overrides, message):
    assert message in refusal("ucaps_3d", "train", **{"dataset_dir": data, "output_dir": tmp_path} | overrides)
    assert [path.name for path in tmp_path.glob("[!.]*")] == []


def test_every_problem_is_listed_at_once_without_a_traceback(tmp_path):
    root = decathlon(tmp_path / "data")
    description = read(root / "dataset.json")
    (root / "dataset.json").write_text(
        json.dumps(description | {"training": description["training"] + description["training"][:1]})
    )
    (root / "imagesTr/case_1.nii.gz").unlink()
    (root / "imagesTr/case_2.nii.gz").write_bytes(b"\x1f\x8b")
    save(root / "labelsTr/case_3.nii.gz", blocks()[1] * 7)
    save(root / "labelsTr/case_4.nii.gz", blocks()[1], np.eye(4))
    save(root / "imagesTr/case_5.nii.gz", np.where(np.indices((14, 16, 12))[:2].any(0), blocks(5)[0], np.nan))
    result = run_in_shell("ucaps_3d", "train", dataset_dir=root, output_dir=tmp_path / "run")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "case_5.nii.gz: 12 NaN" in result.stderr
    assert all(f"case_{k}" in result.stderr for k in range(5))
    assert result.stderr.splitlines()[-1] == "Nothing was trained. Correct what is listed above, and run again."


def test_a_missing_data_set_is_downloaded_and_checked(data, tmp_path):
    with tarfile.open(tmp_path / "Task.tar", "w") as archive:
        archive.add(data, "Task04_Hippocampus")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/Task.tar"
    settings = {
        "dataset_dir": tmp_path / "sets/mine",
        "output_dir": tmp_path / "run",
        "create_dataset::url": url,
        **QUICK,
    }
    try:
        assert "could not be downloaded and checked" in refusal("ucaps_3d", "train", "hippocampus", **settings)
        assert list((tmp_path / "sets").iterdir()) == []
        settings["create_dataset::md5"] = hashlib.md5((tmp_path / "Task.tar").read_bytes()).hexdigest()
        run("ucaps_3d", "train", "hippocampus", **settings)
    finally:
        server.shutdown()
        server.server_close()
    assert metrics_of(tmp_path / "run")["cases"] == 2


@pytest.mark.parametrize(
    ("has_bf16", "precision", "bf16"),
    [(False, "auto", False), (True, "auto", True), (True, "fp32", False), (False, "bf16", True)],
)
def test_mixed_precision_only_where_it_gains(monkeypatch, has_bf16, precision, bf16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert Hardware.choose("cpu", precision).bf16 == bf16
