"""What a user waits for with each bundle's own weights, on synthetic scans: masks, and training batches."""

import argparse
import subprocess
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import torch
from monai.bundle import ConfigParser
from networks import measure
from timing import median_seconds, print_header, print_row

from capsule_nets.hardware import reuse_freed_memory
from capsule_nets.workflows import Segmenter
from capsule_nets.workflows.config import build, parser_for
from capsule_transforms.augmentation.patches import Patches, prepare_cases
from capsule_transforms.datasets.cases import Case

BUNDLES, CPU = Path(str(files("capsule_bundles"))), torch.device("cpu")
SMALL, LARGE = (35, 50, 35), (320, 320, 120)  # The sizes of Hippocampus and Cardiac.


def write_scan(path: Path, shape: tuple[int, ...], highest: int = 1000) -> Path:
    nib.save(nib.Nifti1Image(np.random.default_rng(0).integers(0, highest, shape, np.int16), np.eye(4)), path)
    return path


def command_seconds(bundle: Path, scan: Path) -> float:
    options = {"config_file": bundle / "configs/inference.json", "dataset_dir": scan, "output_dir": scan.parent}
    arguments = [str(part) for key, value in options.items() for part in (f"--{key}", value)]
    command = [sys.executable, "-m", "monai.bundle", "run", *arguments, "--device", "cpu"]
    return median_seconds(partial(subprocess.run, command, check=True, capture_output=True), CPU, 1, 0)


def loading_share(bundle: Path, segmenter: Segmenter, case: Case) -> float:
    """The time to cut a batch and augment it as augment.yaml does, over that of the step that takes it."""
    recipe = ConfigParser.load_config_files([bundle / "configs/train.yaml", bundle / "configs/augment.yaml"])
    parser, model = parser_for(recipe), segmenter.models[0]
    cases = prepare_cases([case], model.plan, CPU, case.images[0].parent / "unused", 1e9)
    augmentation, pose = build(parser, "augmentation"), build(parser, "pose")
    patches = Patches(cases, model.plan, parser["batch_size"], CPU, augmentation=augmentation, pose=pose)
    loading = median_seconds(lambda: [patches(step) for step in range(50)], CPU, 1, 1) / 50
    return loading / measure(model.network.train(), tuple(patches(0)["image"].shape), model.hardware)[0]


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", nargs="*", default=["ss_3dcapsnet"], help="bundles to time on the large scan too")
    options = parser.parse_args()
    reuse_freed_memory()
    small, large = write_scan(folder / "small.nii.gz", SMALL), write_scan(folder / "large.nii.gz", LARGE)
    case = Case("", (small,), write_scan(folder / "label.nii.gz", SMALL, 3))
    print_header("Bundle", "Small scan, running s", "Small, cold command s", "Large, cold command s", "Loading a step")
    for bundle in sorted(path.parent for path in BUNDLES.glob("*/models")):
        segmenter = Segmenter.load(bundle, device="cpu")
        running, cold = median_seconds(partial(segmenter, small), CPU), command_seconds(bundle, small)
        slow = f"{command_seconds(bundle, large):.0f}" if bundle.name in options.large else ""
        print_row(bundle.name, f"{running:.3f}", f"{cold:.1f}", slow, f"{loading_share(bundle, segmenter, case):.1%}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
