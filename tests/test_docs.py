"""The manual's commands, Python and YAML work as printed."""

import os
import re
import shlex
import shutil
import textwrap
from itertools import pairwise
from pathlib import Path

import fire
import monai.bundle
import numpy as np
import yaml
from helpers import BUNDLES, ROOT, blocks, decathlon, metrics_of, run, save

from capsule_nets import cli, settings


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    return [textwrap.dedent(text) for text in found]


def test_python_page(data, trained, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/a").symlink_to(trained)
    (tmp_path / "my_data").symlink_to(data)
    save(tmp_path / "scan.nii.gz", blocks(50)[0])
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(examples("python.md", "python")).replace("max_steps=200", "max_steps=2"), names)
    assert (names["mask"] == blocks(50)[1]).mean() > 0.98
    assert np.array_equal(names["found"].mask, names["mask"])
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
    pages = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("options.md", "robustness.md"))
    named = set(re.findall(r"`--(\w+)", pages))
    assert len(named) > 40
    assert named - {"config_file", "model", "recipe"} <= {
        key for kind in vars(settings).values() for key in getattr(kind, "model_fields", ())
    }


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def shortened(words):
    """As printed, but for two steps on small patches, and under one rotation and one artifact."""
    command = words[words.index("--config_file") + 1] if "--config_file" in words else f"{words[0]}."
    if re.search(r"(train|cross.validate|check)\.", command):
        return [*words, "--max_steps", "2", "--patch_size", "[32,16,16]"]
    if "robustness" in command:
        return [*words, "--angles", "[45]", "--axes", "[z]", "--artifacts", "[spike]", "--severities", "[1]"]
    return words


def test_the_commands_of_the_manual(tmp_path, monkeypatch):
    """test_install.py, test_label.py and test_processes.py run the commands of the other programs."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(BUNDLES, "bundles")
    decathlon(tmp_path / "my_data")
    for path in ("scan.nii.gz", "new_scans/new.nii.gz"):
        save(tmp_path / path, blocks(50)[0])
    ran = 0
    for page in ("../README.md", "data.md", "plan.md", "runs.md", "robustness.md", "monai.md", "scaling.md"):
        for block in examples(page, "bash"):
            os.chdir(tmp_path)
            for words in (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()):
                if words[:1] == ["cd"]:
                    os.chdir(words[1])
                elif words[:3] == ["python", "-m", "monai.bundle"]:
                    fire.Fire(monai.bundle, shortened(words[3:]))
                elif words[:1] == ["capsule-nets"]:
                    cli.main(shortened(words[1:]))
                else:
                    continue
                for option, folder in pairwise(words):
                    assert not option.startswith("--output") or any(Path(folder).iterdir()), words
                ran += 1
    assert ran >= 20
