"""A run survives being stopped at any moment, and its folder is never overwritten."""

import errno
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import blocks, command, decathlon, metrics_of, refusal, run, save

from capsule_nets.runs.tensors import load_tensors
from capsule_nets.training.fitting import Fitting
from capsule_transforms import InputError

SETTINGS = {"max_steps": 20, "patch_size": [8, 8, 8], "device": "cpu"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def assert_same_run(first, second):
    for name in ("models/model.pt", "metrics.csv", "history.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def test_kill_9_in_pretraining_and_in_training(data, tmp_path):
    settings = SETTINGS | {"dataset_dir": data, "max_steps": 60, "pretrain_steps": 150}
    run("ss_3dcapsnet", "train", output_dir=tmp_path / "whole", **settings)
    broken = tmp_path / "broken"
    for checkpoint in (broken / "pretraining/checkpoint.pt", broken / "checkpoint.pt"):
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        with subprocess.Popen(
            command("ss_3dcapsnet", "train", output_dir=broken, **settings), env=environment
        ) as process:
            while not checkpoint.exists() and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(signal.SIGSTOP)
            try:
                assert "in use by another process" in refusal("ss_3dcapsnet", "train", output_dir=broken, **settings)
            finally:
                process.kill()
        assert checkpoint.exists()
    run("ss_3dcapsnet", "train", output_dir=broken, **settings)
    assert_same_run(tmp_path / "whole", broken)


def test_a_full_disk_at_every_single_write(data, tmp_path, monkeypatch):
    """Each attempt finishes one more file than the last, so the run is stopped once at each of its writes."""
    noise = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 0.5}
    settings = SETTINGS | {"dataset_dir": data, "max_steps": 3, "val_interval": 2, "augmentation": noise}
    settings |= {"network_def::dropout": 0.3, "network_def::features": [4] * 6, "patch_size": [32, 16, 16]}
    run("unet_3d", "train", output_dir=tmp_path / "whole", **settings)
    replace, failed = Path.replace, set()

    def fail_once(draft, target):
        key = target.name, target.name == "checkpoint.pt" and torch.load(draft)["progress"]["step"]
        if key not in failed:
            failed.add(key)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", fail_once)
    for _ in range(40):
        try:
            run("unet_3d", "train", output_dir=tmp_path / "broken", **settings)
            break
        except SystemExit as stop:
            assert "No space left on device" in stop.code and "run the same command again" in stop.code
    assert len(failed) > 15
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_ctrl_c_loses_at_most_a_tenth(data, tmp_path, monkeypatch, caplog):
    after_step = Fitting.after_step

    def interrupted(self, *arguments):
        after_step(self, *arguments)
        if self.progress.step == 13:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Fitting, "after_step", interrupted)
        run("ucaps_3d", "train", dataset_dir=data, output_dir=tmp_path, **SETTINGS)
    run("ucaps_3d", "train", dataset_dir=data, output_dir=tmp_path, **SETTINGS)
    assert "at step 12 of 20" in caplog.text
    assert metrics_of(tmp_path)["run"]["steps"] == 20


def test_other_settings_or_data_change_nothing(tmp_path):
    settings = SETTINGS | {
        "dataset_dir": decathlon(tmp_path / "data", 4),
        "output_dir": tmp_path / "run",
        "max_steps": 1,
    }
    run("ucaps_3d", "train", **settings)
    before = contents(tmp_path / "run")
    assert "seed = 0, not 1" in refusal("ucaps_3d", "train", **settings, seed=1)
    assert "holds a run with" in refusal("segcaps_3d", "train", **settings)
    assert "not of cross_validate" in refusal("ucaps_3d", "cross_validate", **settings)
    settings["dataset_dir"] = settings["dataset_dir"].rename(tmp_path / "moved")
    run("ucaps_3d", "train", **settings)
    save(tmp_path / "moved/labelsTr/case_0.nii.gz", blocks(0)[1][::-1])
    assert "other scans, labels or weights" in refusal("ucaps_3d", "train", **settings)
    assert contents(tmp_path / "run") == before


def test_someone_elses_folder_is_left_alone(data, tmp_path):
    (tmp_path / "models").mkdir()
    assert "models is not an unchanged output" in refusal("ucaps_3d", "train", dataset_dir=data, output_dir=tmp_path)


def test_a_loss_that_is_not_finite_stops_the_run(data, tmp_path):
    message = refusal("segcaps_3d", "train", dataset_dir=data, output_dir=tmp_path, learning_rate=1e30, **SETTINGS)
    assert "not finite" in message and "--learning_rate" in message
    assert not (tmp_path / "models").exists()


def test_a_run_that_stored_nothing_leaves_its_folder_free(data, tmp_path):
    settings = SETTINGS | {"dataset_dir": data, "output_dir": tmp_path, "max_steps": 1}
    assert "not finite" in refusal("ucaps_3d", "train", **settings, **{"loss::margin": 1e300})
    run("ucaps_3d", "train", **settings)
    assert "holds a run with loss" in refusal("ucaps_3d", "train", **settings, **{"loss::margin": 1e300})


@pytest.mark.parametrize("command_name", ["train", "cross_validate"])
@pytest.mark.parametrize("name", ["LICENSE", "docs/README.md", "folds.json", "run.json", "report.html"])
def test_a_users_file_stops_a_training_before_it_starts(data, tmp_path, command_name, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('"mine"')
    message = refusal("ucaps_3d", command_name, dataset_dir=data, output_dir=tmp_path, **SETTINGS)
    assert f"{name} is not an unchanged output" in message
    assert contents(tmp_path) == {tmp_path / name: b'"mine"'}


def test_zeroed_bytes_in_weights_are_found(trained, tmp_path):
    content = bytearray((trained / "models/model.pt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_tensors(tmp_path / "model.pt")


def test_a_finished_run_without_its_weights_is_no_success(data, tmp_path):
    settings = SETTINGS | {"dataset_dir": data, "output_dir": tmp_path, "max_steps": 1}
    run("ucaps_3d", "train", **settings)
    (tmp_path / "models/model.pt").unlink()
    assert "model.pt is missing" in refusal("ucaps_3d", "train", **settings)


def test_minutes_fix_the_steps_once(data, tmp_path, monkeypatch):
    timings, after_step = iter([0.5, 0.01]), Fitting.after_step

    def interrupted(self, *arguments):
        after_step(self, *arguments)
        if self.progress.step == 12 and not self.folder.path.joinpath("stopped").exists():
            self.folder.path.joinpath("stopped").touch()
            raise KeyboardInterrupt

    monkeypatch.setattr("capsule_nets.training.recipe.Recipe.seconds_a_step", lambda *_: next(timings))
    monkeypatch.setattr("capsule_nets.training.fold.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("capsule_nets.workflows.training.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(Fitting, "after_step", interrupted)
    settings = {"dataset_dir": data, "patch_size": [8, 8, 8], "device": "cpu"}
    with pytest.raises(SystemExit, match="130"):
        run("ucaps_3d", "train", output_dir=tmp_path / "a", minutes=0.25, **settings)
    run("ucaps_3d", "train", output_dir=tmp_path / "a", minutes=0.25, **settings)
    assert metrics_of(tmp_path / "a")["run"]["steps"] == 19  # 15 s, less 5 for the report and a little to spare.
    monkeypatch.setattr(Fitting, "after_step", after_step)
    run("ucaps_3d", "train", output_dir=tmp_path / "b", max_steps=19, **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b")
