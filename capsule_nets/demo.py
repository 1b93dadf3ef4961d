"""``capsule-nets demo``: a short training and a mask, by the real commands."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from capsule_nets.runs.stored import bundles_folder
from capsule_transforms.datasets.cases import Layout
from capsule_transforms.datasets.layouts import find_data_set
from capsule_transforms.io.files import read_json

DEMO_STEPS = {"phantom": 120, "real": 250}


def run_bundle(root: Path, configs: list[Path], **overrides: object) -> None:
    """Run a config through the command line, and show that, so that the demo teaches the real commands."""
    options = {"bundle_root": root, "config_file": json.dumps(list(map(str, configs)), ensure_ascii=False)} | overrides
    arguments = ["-m", "monai.bundle", "run", *(str(x) for key, value in options.items() for x in (f"--{key}", value))]
    print(f"\n$ {shlex.join(['python', *arguments])}\n", flush=True)
    if status := subprocess.run([sys.executable, *arguments]).returncode:
        sys.exit(status)


def demo(data: Path | None, output: Path | None) -> None:
    bundle = bundles_folder() / "ucaps_3d"
    output = output or Path("runs", f"demo_{data.resolve().name}" if data else "demo")
    configs = [bundle / "configs/train.yaml"]
    steps = DEMO_STEPS["real" if data else "phantom"]
    if not data:
        data = output / "phantom"
        configs.append(bundles_folder() / "datasets/phantom.yaml")
    run_bundle(bundle, configs, dataset_dir=data, output_dir=output, max_steps=steps)
    found = find_data_set(data, Layout())
    unseen = [case.images[0] for case in found.unlabelled if case.images[0].exists()]
    held_out = read_json(output / "folds.json")[0]
    scan = (unseen or [case.images[0] for case in found.labelled if case.name in held_out])[0]
    run_bundle(output, [output / "configs/inference.json"], dataset_dir=scan, output_dir=output / "masks")
    print(f"\nOpen {output / 'report.html'}. For the full recipe, train without --max_steps.")
