"""``capsule-nets``: what ``python -m monai.bundle run`` cannot do by itself."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from capsule_nets.label.install import install as install_monai_label
from capsule_transforms.datasets import find_data_set
from capsule_transforms.errors import InputError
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


def label(model: Path | None, studies: Path | None, install: bool, **options: Any) -> None:
    if install:
        install_monai_label()
        if not model:
            return
    if not model or not studies:
        sys.exit("Error: name a run or a bundle, and set --studies to the folder of your scans.")
    if not find_spec("monailabel"):
        sys.exit("Error: MONAI Label is not installed. Run: capsule-nets label --install")
    from capsule_nets.label.server import serve

    shipped = bundles_folder() / model
    serve(shipped if shipped.is_dir() and not model.exists() else model, studies, **options)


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
    command = commands.add_parser("label", help="serve a model to 3D Slicer and other MONAI Label clients")
    command.add_argument("model", type=Path, nargs="?", help="a run's folder, a bundle's, or a name such as ucaps_3d")
    command.add_argument("--studies", type=Path, help="the folder of scans; submitted labels go to labels/final in it")
    command.add_argument("--output", type=Path, help="for fine-tuned versions (default: models/MODEL in the studies)")
    command.add_argument("--host", default="127.0.0.1")
    command.add_argument("--port", type=int, default=8000)
    command.add_argument("--device", default="auto")
    command.add_argument("--install", action="store_true", help="install MONAI Label into this environment")
    command.set_defaults(command=label)
    options = vars(parser.parse_args(arguments))
    try:
        options.pop("command")(**options)
    except InputError as error:
        sys.exit(f"Error: {error}")
