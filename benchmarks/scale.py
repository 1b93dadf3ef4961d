"""Time and peak memory through the bundle CLI, at two sizes of data set and two sizes of scan."""

import argparse
import os
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from timing import print_header, print_row

from capsule_transforms import write_phantom

CONFIGS = files("capsule_bundles") / "ucaps_3d" / "configs"
CLASSES = 14


def measure(job: str, config: str, **overrides: object) -> None:
    options = {"config_file": CONFIGS / config, "device": "cpu"} | overrides
    arguments = [str(part) for key, value in options.items() for part in (f"--{key}", value)]
    started = time.perf_counter()
    command = [sys.executable, "-m", "monai.bundle", "run", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log)
    print_row(job, f"{time.perf_counter() - started:.0f}", f"{usage.ru_maxrss * 1024 / 1e9:.1f}")


def write_body(folder: Path, slices: int) -> None:
    """A 512 x 512 CT of 13 columns, each a class of its own density."""
    x, y = np.indices((512, 512))
    label = np.where((x % 128 < 80) & (y % 128 < 80), (x // 128 * 4 + y // 128 + 1) % CLASSES, 0).astype(np.uint8)
    label = np.repeat(label[..., None], slices, 2)
    image = np.random.default_rng(0).integers(-10, 10, label.shape, np.int16) + 60 * label.astype(np.int16)
    for name, voxels in (("images", image), ("labels", label)):
        (folder / name).mkdir(parents=True)
        nib.save(nib.Nifti1Image(voxels, np.diag([-0.8, -0.8, 1.5, 1])), folder / name / "body.nii")


def many_cases(root: Path) -> None:
    for cases in (100, 1000):
        write_phantom(data := root / f"cases_{cases}", cases=cases)
        job = f"{cases} small cases, all on disk: check, prepare, 10 steps, score a quarter"
        measure(job, "train.yaml", dataset_dir=data, output_dir=root / f"run_{cases}", max_steps=10, memory_gb=0)


def large_scans(root: Path) -> None:
    for slices in (60, 600):
        write_body(data := root / f"body_{slices}", slices)
        size, run = f"512 x 512 x {slices}, {CLASSES} classes", root / f"body_run_{slices}"
        recipe = {"fold": "all", "channels": "[CT]", "max_steps": 20}
        measure(f"{size}: check, prepare, 20 steps", "train.yaml", dataset_dir=data, output_dir=run, **recipe)
        scoring = {"bundle_root": run, "output_dir": run / "scores", "include_seen": True}
        measure(f"{size}: check, segment, score, report", "evaluate.yaml", dataset_dir=data, **scoring)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["many_cases", "large_scans"])
    only = parser.parse_args().only
    print_header("Job", "Seconds", "Peak GB")
    for benchmark in (many_cases, large_scans):
        if only in (None, benchmark.__name__):
            with TemporaryDirectory() as folder:
                benchmark(Path(folder))
