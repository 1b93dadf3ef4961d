"""``capsule-nets``: what ``python -m monai.bundle run`` cannot do by itself."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

from capsule_transforms.datasets import find_data_set
from capsule_transforms.files import read_json
from capsule_transforms.inputs import Layout

DEMO_STEPS = {"phantom": 120, "real": 250}


def bundles_folder() -> Path:
    return Path(str(files("capsule_bundles")))


def run_bundle(root: Path, configs: list[Path], **overrides: object) -> None:
    """Through the command line, and shown, so that the demo teaches the real commands."""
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


def copy(destination: Path) -> None:
    if destination.exists():
        sys.exit(f"Error: {destination} exists. Name a new folder.")
    shutil.copytree(bundles_folder(), destination, ignore=shutil.ignore_patterns("__*"))
    print(f"Copied the bundles to {destination}.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="capsule-nets")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("demo", help="train 3D-UCaps, segment a scan and write a report")
    command.add_argument("--data", type=Path, help="a labelled data set, in place of the built-in phantom")
    command.add_argument("--output", type=Path, help="the run's folder (default: runs/demo)")
    command.set_defaults(command=demo)
    command = commands.add_parser("copy", help="copy the bundles and data set overlays out of the package")
    command.add_argument("destination", type=Path, nargs="?", default=Path("bundles"))
    command.set_defaults(command=copy)
    options = vars(parser.parse_args(arguments))
    options.pop("command")(**options)
