"""The real MONAI Label server on loopback, driven by MONAI Label's own client."""

import hashlib
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from helpers import blocks, reoriented, run, save, voxels_of
from monailabel.client import MONAILabelClient

from capsule_nets.label.versions import Versions, label_values
from capsule_nets.workflows import Segmenter
from capsule_transforms import InputError
from capsule_transforms.inputs import Case
from capsule_transforms.scans import read_scan


@contextmanager
def server(model, studies):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [Path(sys.executable).with_name("capsule-nets"), "label", model, "--studies", studies, "--port", port]
    with subprocess.Popen(list(map(str, arguments)), cwd=studies) as process:
        try:
            while not (listening := psutil.Process(process.pid).net_connections("inet")):
                assert process.poll() is None
                time.sleep(0.2)
            assert [each.laddr for each in listening] == [("127.0.0.1", port)]
            yield MONAILabelClient(f"http://127.0.0.1:{port}", str(studies.parent))
        finally:
            process.terminate()


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def swapped(label):
    return np.array([0, 2, 1], np.uint8)[label]


def test_segment_correct_fine_tune_and_segment_again(trained, tmp_path):
    studies, before, name = tmp_path / "studies", digests(trained), trained.name
    for k in range(4):
        save(studies / f"scan{k}.nii.gz", *reoriented(blocks(40 + k)[0], "PIL"))
    save(studies / "noisy.nii.gz", blocks(50)[0] + np.random.default_rng(0).normal(0, 150, (14, 16, 12)))
    (studies / "broken.nii").write_text("no scan")
    run(trained, trained / "configs/inference.json", dataset_dir=studies / "scan3.nii.gz", output_dir=tmp_path / "cli")
    expected = read_scan(tmp_path / "cli/scan3_seg.nii.gz")
    with server(trained, studies) as client:
        assert client.info()["models"][name]["labels"] == {"box": 1, "cube": 2}
        for params, upload in (({}, None), ({"result_extension": ".nrrd"}, str(studies / "scan3.nii.gz"))):
            mask = read_scan(Path(client.infer(name, "scan3", params, file=upload)[0]))
            assert np.array_equal(mask.voxels, expected.voxels) and np.allclose(mask.affine, expected.affine)
        offered = [client.next_sample("uncertainty", {})["id"] for _ in range(5)]
        assert offered[0] == "noisy" and len(set(offered)) == 5

        url = client.get_server_url()
        for headers in ({"Origin": "http://elsewhere.invalid"}, {"Origin": "null"}, {"Host": "elsewhere.invalid"}):
            assert requests.get(f"{url}/info/", headers=headers, timeout=60).status_code == 403
        answer = requests.post(f"{url}/infer/{name}?image=broken", timeout=60)
        assert answer.status_code == 400 and "broken.nii is truncated" in answer.text
        assert requests.delete(f"{url}/model/{name}", timeout=60).status_code == 404

        for k in range(3):  # This lab calls the two boxes the other way round.
            label = save(tmp_path / "label.nii.gz", *reoriented(swapped(blocks(40 + k)[1]), "PIL"))
            client.save_label(f"scan{k}", str(label))
        client.train_start(name, {"max_steps": 60, "learning_rate": 0.008})
        while (status := client.train_status()["status"]) in ("SUBMITTED", "RUNNING"):
            time.sleep(0.5)
        assert status == "DONE"
        mask, params = client.infer(name, "scan3", {})
        assert params["version"] == "version_1"
        assert (voxels_of(mask) == swapped(expected.voxels[0])).mean() > 0.98
        assert np.array_equal(voxels_of(client.infer(name, "scan3", {"version": "original"})[0]), expected.voxels[0])
    assert digests(trained) == before


def test_a_2d_model_of_two_channels_in_a_file_each(tmp_path):
    for k in range(3):
        image, label = blocks(k)
        for channel, voxels in enumerate((image, -image)):
            save(tmp_path / f"data/images/case{k}_000{channel}.nii.gz", voxels)
        save(tmp_path / f"data/labels/case{k}.nii.gz", 100 * label)
    model, studies = tmp_path / "flat", tmp_path / "data/images"
    run("segcaps_2d", "train", dataset_dir=tmp_path / "data", output_dir=model, held_out=["case2"], max_steps=30)
    expected = Segmenter.load(model)(*sorted(studies.glob("case1_*")))
    with server(model, studies) as client:
        assert np.array_equal(voxels_of(client.infer("flat", "case1_0001", {})[0]), expected) and expected.max() == 200
        client.save_label("case1_0001", str(tmp_path / "data/labels/case1.nii.gz"))
        assert {client.next_sample("uncertainty", {})["id"] for _ in range(3)} == {"case0_0000", "case2_0000"}
        answer = requests.post(
            f"{client.get_server_url()}/train/flat?run_sync=true", json={"max_epochs": 1}, timeout=200
        )
        assert answer.json() == {"version": "version_1", "from": "original", "judged_on": [], "served": False}
        client.save_label("case2_0000", str(tmp_path / "data/labels/case2.nii.gz"))
        answer = requests.post(
            f"{client.get_server_url()}/train/flat?run_sync=true", json={"max_steps": 1}, timeout=200
        )
        assert answer.json()["judged_on"] == ["case2_0000"]


def test_a_worse_version_is_kept_but_not_served(trained, tmp_path):
    submitted = {}
    for k in range(3):
        image, label = (save(tmp_path / f"{part}{k}.nii", each) for part, each in zip("ab", blocks(60 + k)))
        submitted[Case(f"a{k}", (image,), label)] = ()
    versions = Versions(trained, tmp_path / "versions")
    outcome = versions.fine_tune(submitted, max_steps=3, learning_rate=1.0)
    assert outcome["dice_after"] < outcome["dice_before"] and len(outcome["judged_on"]) == 1
    assert versions.names() == ["original", "version_1"]
    with pytest.raises(InputError, match="versions of other weights"):
        Versions(versions.path("version_1"), versions.folder)


def test_slicers_segments_are_read_by_name(trained, tmp_path):
    label = blocks()[1]
    path, plan = save(tmp_path / "a.nii", swapped(label)), Versions(trained, tmp_path).plan
    plan = replace(plan, labels={0: "background", 10: "box", 250: "cube"})
    segments = [{"name": "Cube", "idx": 1}, {"name": "box", "idx": 2}, {"name": "unused", "idx": 3}]
    assert np.array_equal(label_values(path, read_scan(path), plan, segments), np.array([0, 10, 250])[label])
    with pytest.raises(InputError, match="Segment_1"):
        label_values(path, read_scan(path), plan, [{"name": "Segment_1", "idx": 1}, segments[1]])
