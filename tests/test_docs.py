"""The manual's Python and YAML work as printed."""

import re
import textwrap

import yaml
from helpers import ROOT, blocks, metrics_of, run, save

from capsule_nets.workflows.config import defaults


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    return [textwrap.dedent(text) for text in found]


def test_python_page(trained, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/a").symlink_to(trained)
    save(tmp_path / "scan.nii.gz", blocks(50)[0])
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(examples("python.md", "python")), names)
    assert (names["mask"] == blocks(50)[1]).mean() > 0.98
    assert set(names["loss"].terms) == {"cross_entropy", "dice", "margin", "reconstruction"}


def test_the_overlays_of_the_manual(tmp_path):
    for k in range(4):
        image, label = blocks(k)
        for suffix in ("flair", "t1", "t1ce", "t2"):
            save(tmp_path / f"data/case{k}/case{k}_{suffix}.nii.gz", image)
        save(tmp_path / f"data/case{k}/case{k}_seg.nii.gz", 2 * label)
    overlays = [tmp_path / "network.yaml", tmp_path / "data.yaml"]
    for path, page in zip(overlays, ("options.md", "extending.md")):
        path.write_text(examples(page, "yaml")[0])
    run("unet_3d", "train", *overlays, dataset_dir=tmp_path / "data", output_dir=tmp_path / "run", max_steps=2)
    metrics = metrics_of(tmp_path / "run")
    assert metrics["run"]["network"] == "SegResNet"
    assert list(metrics["dice"]) == list(yaml.safe_load(overlays[1].read_text())["labels"].values())[1:]


def test_the_documented_options_exist():
    named = set(re.findall(r"`--(\w+)", (ROOT / "docs/options.md").read_text("utf-8")))
    assert len(named) > 20
    assert named - {"config_file"} <= defaults("common", "data", "training", "inference", "evaluation").keys()
