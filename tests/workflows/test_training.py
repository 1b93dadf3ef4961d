"""Training and cross-validation, through the real configs."""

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
    QUICK,
    blocks,
    decathlon,
    metrics_of,
    read,
    refusal,
    rows_of,
    run,
    run_in_shell,
    save,
    two_folders,
    voxels_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from capsule_nets import UCaps3D
from capsule_nets.hardware import Hardware
from capsule_nets.training.fitting import Fitting
from capsule_nets.workflows import Segmenter, train
from capsule_transforms import InputError


def test_a_run_learns_and_its_scores_are_those_of_its_masks(trained, data):
    metrics, held_out = metrics_of(trained), read(trained / "folds.json")[0]
    assert metrics["mean_dice"] > 0.9
    assert [(row["case"], row["class"]) for row in rows_of(trained / "metrics.csv")] == [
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
    assert page.count("src=") == page.count('src="data:image/') == 2 * 3 + 6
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
    assert read(tmp_path / "copy/run.json")["format_version"] == 3
    run(
        tmp_path / "copy",
        tmp_path / "copy/configs/train.yaml",
        dataset_dir=data,
        output_dir=tmp_path / "again",
        max_steps=1,
    )
    assert metrics_of(tmp_path / "again")["run"]["parameters"] == metrics_of(trained)["run"]["parameters"]


def test_cross_validation(data, tmp_path, capsys):
    settings = {"dataset_dir": data, "output_dir": tmp_path / "cv", **QUICK}
    run("ucaps_3d", "cross_validate", fold=2, **settings)
    finished = (tmp_path / "cv/fold_2/models/model.pt").stat().st_mtime_ns
    run("ucaps_3d", "train", "cross_validate", **settings)
    assert (tmp_path / "cv/fold_2/models/model.pt").stat().st_mtime_ns == finished
    folds, rows = read(tmp_path / "cv/folds.json"), rows_of(tmp_path / "cv/metrics.csv")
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
    mask = voxels_of(tmp_path / "masks_all/case_0_seg.nii.gz")  # Only each class's largest piece is kept.
    assert mask.any() and np.array_equal(maps["all"].argmax(-1)[mask > 0], mask[mask > 0])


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

    def scripted(self, _):
        weights.append(self.trainer.network.head.bias.detach().cpu().clone())
        note_validation(self, next(scores))

    note_validation = Fitting.note_validation
    monkeypatch.setattr(Fitting, "note_validation", scripted)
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
    assert Segmenter.load(tmp_path / "run", allow_unlike=True)(odd).shape == (20, 40, 12)


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script> $x^$", "$__import__('sys').exit()", "%fat"]
    root = decathlon(tmp_path / "data #1", 4, labels=dict(enumerate(["background", *names])), modality={"0": "@T1"})
    run("ucaps_3d", "train", dataset_dir=root, output_dir=tmp_path / "run", **QUICK)
    assert list(metrics_of(tmp_path / "run")["dice"]) == names
    assert "<script>alert" not in (tmp_path / "run/report.html").read_text("utf-8")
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
        ({"train::dataset::transform": {"_target_": "Compose"}}, "no setting --train::dataset::transform"),
        ({"train::trainer::optimizer": 1}, "train::trainer::optimizer would be ignored"),
        ({"train::trainer::max_epoch": 1}, "max_epoch"),
        ({"preprocessing::transforms::5::spacin": 1}, "unexpected keyword argument 'spacin'"),
        ({"pose::degres": 1}, "unexpected keyword argument 'degres'"),
        ({"patch_sizes": {"papr": [8, 8, 8]}}, "--patch_sizes is"),
        ({"plan::depth": 4}, "a training makes its own"),
        ({"run::fold": 1}, "run::fold would be ignored"),
        ({"slices": 3}, "are for a 2D network"),
        ({"minutes": 1, "max_steps": 5}, "both set the steps"),
        ({"network_def": UCaps3D(1, 3)}, "cannot be stored"),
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


def test_from_python_a_run_is_returned_and_a_mistake_is_raised(data, tmp_path):
    found = train("ucaps_3d", recipe="augment", dataset_dir=data, output_dir=tmp_path / "%a#1", **QUICK)
    assert (found.path, found.metrics["people"], found.plan.degrees) == (tmp_path / "%a#1", 2, 60)
    assert Segmenter.load(found)(data / "imagesTr/case_0.nii.gz").shape == (14, 16, 12)
    with pytest.raises(InputError, match="Did you mean --fold"):
        train("ucaps_3d", dataset_dir=data, flod=1)


def test_an_edited_pipeline_is_what_trains_and_what_is_stored(data, tmp_path):
    steps = read(BUNDLES / "ucaps_3d/configs/train.json")["preprocessing"]["transforms"]
    runs = {}
    for name, extra in (("plain", []), ("edited", [{"_target_": "ScaleIntensityd", "keys": "image"}])):
        changed = {"preprocessing::transforms": steps + extra}
        runs[name] = train("ucaps_3d", dataset_dir=data, output_dir=tmp_path / name, **changed, **QUICK)
    assert runs["plain"].history != runs["edited"].history
    assert runs["edited"].inference["preprocessing"]["transforms"][-1]["_target_"] == "ScaleIntensityd"
    crop = {"preprocessing::transforms": [*steps, {"_target_": "CenterSpatialCropd", "keys": "image", "roi_size": 8}]}
    with pytest.raises(InputError, match="crops, pads or turns"):
        train("ucaps_3d", dataset_dir=data, output_dir=tmp_path / "cropped", **crop, **QUICK)


def test_fine_tuning_keeps_the_plan_and_the_history_but_takes_options_and_other_classes(trained, data, tmp_path):
    further = train(
        trained, start_from=trained, dataset_dir=data, output_dir=tmp_path / "a", max_steps=2, learning_rate=1e-5
    )
    assert further.metrics["mean_dice"] > 0.9 and further.plan.patch_size == [16, 16, 16]
    assert further.history[:-2] == read(trained / "history.json") and further.history[-1]["step"] == 82
    other_fold = train("unet_3d", start_from=trained, dataset_dir=data, output_dir=tmp_path / "b", fold=1, max_steps=1)
    assert (other_fold.metrics["run"]["network"], other_fold.metrics["cases"]) == ("UCaps3D", 0)

    cases = {
        f"c{k}": (blocks(20 + k)[0], blocks(20 + k)[1] + np.uint8(k % 2) * (blocks(20 + k)[1] == 2)) for k in range(4)
    }
    organs = two_folders(tmp_path / "organs", cases, labels=["liver", "tumour", "cyst"])
    options = {"patch_size": [8, 16, 8], "spacing": [2, 2, 2], "mirror_axes": [1], "largest_component": [1]}
    tuned = train(
        "ucaps_3d",
        start_from=trained,
        dataset_dir=organs,
        output_dir=tmp_path / "c",
        max_steps=1,
        learning_rate=0,
        **options,
    )
    assert list(tuned.plan.labels.values()) == ["background", "liver", "tumour", "cyst"]
    assert {key: getattr(tuned.plan, key) for key in options} == options
    assert torch.equal(*(torch.load(path / "models/model.pt")["stem.0.0.weight"] for path in (trained, tuned.path)))


def test_no_scan_of_a_held_out_person_is_trained_on(tmp_path):
    names = ["%a#1_left", "%a#1_right", "b_left", "b_right", "c_left"]
    root = two_folders(tmp_path / "data", {name: blocks(k) for k, name in enumerate(names)})
    found = train("ucaps_3d", dataset_dir=root, output_dir=tmp_path / "run", held_out=names[:1], **QUICK)
    assert (list(found.metrics["truths"]), found.metrics["run"]["training cases"]) == (names[:1], 3)
    run(found.path, found.path / "configs/train.json", dataset_dir=root, output_dir=tmp_path / "again", max_steps=1)
    assert list(metrics_of(tmp_path / "again")["truths"]) == names[:1]


def test_a_low_score_says_what_to_try(data, tmp_path, capsys):
    train("ucaps_3d", dataset_dir=data, output_dir=tmp_path, **QUICK)
    assert "Train for longer" in capsys.readouterr().out and "Train for longer" in (tmp_path / "report.html").read_text(
        "utf-8"
    )
