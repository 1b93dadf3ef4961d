"""What a user waits for: one scan through a running model, and through a cold command."""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import torch
from timing import median_seconds, print_header, print_row

from capsule_nets.hardware import reuse_freed_memory
from capsule_nets.runs.stored import bundles_folder, find_model
from capsule_nets.workflows import Segmenter

CPU, COLD_REPEATS = torch.device("cpu"), 3


def cold_seconds(*arguments: object) -> float:
    """Each command gets an empty working folder, so that it finds no earlier mask."""

    def command() -> None:
        with TemporaryDirectory() as folder:
            subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, check=True, capture_output=True)

    return median_seconds(command, CPU, COLD_REPEATS, 0)


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", type=Path, help="default: noise, of the size of a Hippocampus crop")
    parser.add_argument("--models", nargs="+", help="default: each bundle's Hippocampus weights")
    options = parser.parse_args()
    reuse_freed_memory()
    scan = (options.scan or folder / "noise.nii.gz").absolute()
    if not options.scan:
        nib.save(nib.Nifti1Image(np.random.default_rng(0).integers(0, 1000, (35, 50, 35), np.int16), np.eye(4)), scan)
    print(f"Importing monai.bundle takes {cold_seconds('-c', 'import monai.bundle'):.1f} s.")
    print_header("Model", "Once running s", "Cold command s")
    for name in options.models or sorted(path.parent.name for path in bundles_folder().glob("*/models")):
        running = median_seconds(partial(Segmenter.load(name, device="cpu"), scan), CPU)
        config = find_model(name).absolute() / "configs/inference.json"
        cold = cold_seconds("-m", "monai.bundle", "run", "--config_file", config, "--dataset_dir", scan, "--device=cpu")
        print_row(name, f"{running:.2f}", f"{cold:.1f}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
