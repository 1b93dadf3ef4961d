"""The short commands."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import blocks, command, metrics_of, read, rows_of, save

from capsule_nets.cli import main

ODD_NAMES = ["20240131_0915", "1.10", "t1,t2", "run#2", "scans [new] (2)", "$x"]


def test_a_researchers_day(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    splits = [{"train": [], "val": ["case_1", "case_5"]}, {"train": [], "val": ["case_0"]}]
    (tmp_path / "splits_final.json").write_text(json.dumps(splits))
    options = ["--split", "splits_final.json", "--patch_size", "[32,16,16]", "--max-steps=3"]
    main(["check", "--recipe", "best", *options, str(data)])
    assert "8 cases of 8 people" in capsys.readouterr().out
    assert read(tmp_path / "check/check.json")["folds"] == [each["val"] for each in splits]
    assert (tmp_path / "check/check.html").read_text("utf-8").count("<img") == 3 * 3 + 12
    main(["train", str(data), "--output", ODD_NAMES[0], "--recipe", "best", *options])
    assert read(tmp_path / ODD_NAMES[0] / "configs/plan.json") == read(tmp_path / "check/check.json")["plan"]
    options[1] = f"{ODD_NAMES[0]}/folds.json"
    main(["cross-validate", str(data), "--model", "unet_3d", "--output", "cv", *options])
    assert metrics_of(tmp_path / "cv")["cases"] == 3
    for name in ODD_NAMES[1:]:
        save(tmp_path / name / "case_1.nii", blocks(1)[0])
        main(["predict", "cv", name, "--output", f"{name}/masks", "--ensemble"])
        assert len(rows_of(tmp_path / name / "masks/scans.csv")) == 2
    main(["score", "$x/masks", str(data), "--output", "scores", "--tolerance", "1"])
    assert metrics_of(tmp_path / "scores")["tolerance"] == 1
    main(["compare", ODD_NAMES[0], "cv/fold_0", "--output", "table"])
    assert "2 cases of 2 people" in (tmp_path / "table/comparison.md").read_text("utf-8")
    with pytest.raises(SystemExit, match="Did you mean --fold"):
        main(["train", str(data), "--flod", "1"])


def test_monais_command_line_takes_paths_as_typed(trained, tmp_path):
    save(tmp_path / "run#2/a.nii", blocks(9)[0])
    arguments = command(trained, trained / "configs/inference.json", dataset_dir="run#2", output_dir="20240131_0915")
    subprocess.run(arguments, cwd=tmp_path, check=True)
    assert (tmp_path / "20240131_0915/a_seg.nii.gz").is_file()


def test_segmenting_is_quiet_and_loads_no_training_or_page_code(trained, tmp_path):
    script = f"""
import sys
from capsule_nets.workflows import Segmenter
Segmenter.load({str(trained)!r})("a.nii")
assert not [name for name in sys.modules if name.startswith(("capsule_nets.analysis", "capsule_nets.training.fit"))]
from capsule_nets.cli import main
main(["predict", {str(trained)!r}, "a.nii"])
"""
    save(tmp_path / "a.nii", blocks(9)[0].astype(np.int16))
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
