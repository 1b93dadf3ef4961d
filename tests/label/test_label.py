"""The real MONAI Label server on loopback, driven by MONAI Label's own client."""

import hashlib
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import psutil
import pytest
import requests
import SimpleITK as sitk
from helpers import AFFINE, blocks, dice, read, reoriented, run, save, voxels_of
from monailabel.client import MONAILabelClient
from monailabel.client.client import MONAILabelClientException
from PIL import Image

from capsule_nets.label.slicer import submitted_classes, write_mask
from capsule_nets.label.versions import Versions
from capsule_nets.workflows import Segmenter
from capsule_transforms import InputError
from capsule_transforms.datasets.cases import Case
from capsule_transforms.io.reading import read_scan


@contextmanager
def server(studies, *model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [Path(sys.executable).with_name("capsule-nets"), "label", *model, "--studies", studies, "--port", port]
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
    with server(studies, trained) as client:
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

        scans, upload = digests(studies), save(tmp_path / "upload.nii.gz", blocks(70)[0])
        (studies / "linked.nii.gz").symlink_to(save(tmp_path / "elsewhere.nii.gz", blocks(71)[0]))
        (garbage := tmp_path / "garbage.nii.gz").write_bytes(b"garbage")
        for path, image, cause in (
            (upload, "scan0", "another scan called scan0"),
            (upload, "linked", "another scan called linked"),
            (upload, "../escape", "cannot be a file"),
            (garbage, "new", "The upload new is truncated"),
        ):
            with pytest.raises(MONAILabelClientException, match=cause):
                client.upload_image(str(path), image)
        with pytest.raises(MONAILabelClientException, match="cannot be a file"):
            client.save_label("scan0", str(upload), tag="..")
        assert requests.delete(f"{url}/datastore/image?id=scan0", timeout=60).status_code == 400
        assert client.upload_image(str(studies / "scan0.nii.gz"), "scan0") == {"image": "scan0"}
        assert all(digests(studies)[path] == scans[path] for path in scans if ".nii" in path.name)
        assert np.array_equal(voxels_of(studies / "linked.nii.gz"), blocks(71)[0])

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


class Slicer:
    """Makes the requests of 3D Slicer's plug-in, and reads and writes with ITK as Slicer does."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def next_case(self):
        sample = self.client.next_sample("uncertainty", {})
        self.case, self.volume = sample["id"], sitk.ReadImage(sample["path"])
        self.segments = dict.fromkeys(["background", *self.client.info()["labels"]])
        return self.case

    def segment(self):
        (model,) = self.client.info()["models"]
        path, params = self.client.infer(model, self.case, {"result_extension": ".nii.gz"})
        shown = sitk.GetArrayFromImage(
            sitk.Resample(sitk.ReadImage(path), self.volume, interpolator=sitk.sitkNearestNeighbor)
        ).T
        names = sorted(params["label_names"], key=params["label_names"].get)
        self.segments |= {name: shown == value for value, name in enumerate(names, 1)}

    def submit(self):
        info = [{"name": name, "idx": k} for k, name in enumerate(self.segments, 1) if name != "background"]
        exported = sum(value * self.segments[each["name"]] for value, each in enumerate(info, 1))
        image = sitk.GetImageFromArray(np.uint8(exported).T)
        image.CopyInformation(self.volume)
        sitk.WriteImage(image, path := str(self.folder / "exported.nii.gz"))
        self.client.save_label(self.case, path, params={"label_info": info})

    def train(self, **params):
        """Returns the status, and what the progress bar showed."""
        (model,), shown = self.client.info()["trainers"], []
        self.client.train_start(model, params)
        while (status := self.client.train_status()["status"]) in ("SUBMITTED", "RUNNING"):
            (stats,) = self.client.info()["train_stats"].values()
            shown.append(stats.get("epoch", 1) / stats.get("total_epochs", 1))
            time.sleep(0.2)
        return status, shown


def test_slicers_loop_from_no_model_on_headers_that_itk_reads_otherwise(tmp_path):
    (studies := tmp_path / "studies").mkdir()
    for k in range(4):
        image = nib.Nifti1Image(blocks(k)[0], AFFINE)
        image.set_qform(np.diag([-1, 1, 1, 1]) @ AFFINE, 1)
        nib.save(image, studies / f"%scan#{k}.nii.gz")
    with server(studies, "--labels", "box", "cube") as client:
        slicer = Slicer(client, tmp_path)
        with pytest.raises(MONAILabelClientException, match="No label has been submitted"):
            slicer.train()
        for _ in range(2):
            label = blocks(int(slicer.next_case()[-1]))[1]
            slicer.segments |= {"box": label == 1, "cube": label == 2, "Segment_3": label == 0}
            with pytest.raises(MONAILabelClientException, match="Segment_3"):
                slicer.submit()
            del slicer.segments["Segment_3"]
            slicer.submit()
        slicer.submit()
        assert len(list(studies.glob("labels/replaced/*"))) == 1
        assert np.array_equal(voxels_of(studies / f"labels/final/{slicer.case}.nii.gz"), label)
        status, shown = slicer.train(max_steps=100)
        assert status == "DONE" and shown[0] == 0 and any(0 < each < 1 for each in shown)

        label = blocks(int(slicer.next_case()[-1]))[1]
        slicer.segment()
        assert dice(slicer.segments["box"] + 2 * slicer.segments["cube"], label) > 0.85
        slicer.submit()
        url = f"{client.get_server_url()}/train/ucaps_3d?run_sync=true"
        assert requests.post(url, json={"max_steps": 2, "learning_rate": 1}, timeout=200).json()["served"] is False
        assert "version_2 is kept, but not served" in client.info()["models"]["ucaps_3d"]["description"]
        assert requests.post(url, json={"max_steps": -1}, timeout=200).status_code == 400
        assert "failed: --max_steps is -1" in client.info()["models"]["ucaps_3d"]["description"]
        assert sorted(path.name for path in studies.glob("models/*/version_*")) == ["version_1", "version_2"]


def test_a_2d_model_of_two_channels_in_a_file_each(tmp_path):
    for k in range(3):
        image, label = blocks(k)
        for channel, voxels in enumerate((image, -image)):
            save(tmp_path / f"data/images/case{k}_000{channel}.nii.gz", voxels)
        save(tmp_path / f"data/labels/case{k}.nii.gz", 100 * label)
    model, studies = tmp_path / "flat", tmp_path / "data/images"
    run(
        "segcaps_2d",
        "train",
        dataset_dir=tmp_path / "data",
        output_dir=model,
        held_out=["case2"],
        max_steps=30,
        augment=False,
    )
    expected = Segmenter.load(model)(*sorted(studies.glob("case1_*")))
    with server(studies, model) as client:
        assert np.array_equal(voxels_of(client.infer("flat", "case1_0001", {})[0]), expected // 100)
        mask = voxels_of(client.infer("flat", "case1_0001", {"label_values": True})[0])
        assert np.array_equal(mask, expected) and expected.max() == 200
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


def test_unlabelled_scans_are_learned_from_and_can_judge_once_labelled(trained, tmp_path):
    cases = []
    for k in range(5):
        image, label = (save(tmp_path / f"{part}{k}.nii", each) for part, each in zip("ab", blocks(60 + k)))
        cases.append(Case(f"a{k}", (image,), label))
    (broken := tmp_path / "broken.nii").write_text("no scan")
    unlabelled = [Case("broken", (broken,)), *(Case(each.name, each.images) for each in cases[2:])]
    versions, recipe = Versions(trained, tmp_path / "versions", names=["box", "cube"]), {"unlabelled_share": 0.6}
    versions.fine_tune(dict.fromkeys(cases[:2], ()), unlabelled, max_steps=2, **recipe)
    assert read(versions.path("served") / "metrics.json")["run"]["unlabelled scans"] == 3
    outcome = versions.fine_tune(dict.fromkeys(cases[:3], ()), unlabelled[2:], max_steps=2, **recipe)
    assert outcome["judged_on"] == ["a2"]


def test_a_submitted_label_is_read_by_its_names_or_else_by_the_only_meaning_that_fits(tmp_path):
    label, meaning = blocks()[1], SimpleNamespace(labels={0: "background", 2: "box", 3: "cube"}, label_aliases={})

    def submit(voxels, *names):
        path = save(tmp_path / "a.nii", voxels)
        return submitted_classes(
            path, read_scan(path), meaning, [{"name": name, "idx": k} for k, name in enumerate(names, 2)]
        )

    for voxels, names in ((swapped(label), ["Cube", "box", "unused"]), (label, []), (np.uint8([0, 2, 3])[label], [])):
        assert np.array_equal(submit(voxels, *names), label)
    with pytest.raises(InputError, match="label values or class indices"):
        submit(2 * np.uint8(label == 1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_pictures_mask_lies_on_itks_grid_and_comes_back(tmp_path, orientation):
    exif, pixels = Image.Exif(), blocks()[1][:, :, 3]
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif, dpi=(300, 300))
    scan, meaning = read_scan(tmp_path / "a.png"), SimpleNamespace(labels={0: "background", 1: "box"}, label_aliases={})
    path = write_mask(scan.voxels[0], scan, {"box": 1}, ".seg.nrrd")
    mask, volume = sitk.ReadImage(str(path))[:, :, 0], sitk.ReadImage(str(tmp_path / "a.png"))
    assert np.array_equal(
        sitk.GetArrayFromImage(sitk.Resample(mask, volume, interpolator=sitk.sitkNearestNeighbor)), pixels
    )
    assert np.array_equal(submitted_classes(path, scan, meaning, ()), scan.voxels[0])
    path.unlink()
