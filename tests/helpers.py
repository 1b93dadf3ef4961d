import csv
import json
import subprocess
import sys
import warnings
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
BUNDLES = ROOT / "bundles"
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "data").is_dir(), reason="../shared/data is absent")

QUICK = {"max_steps": 2, "patch_size": [16, 16, 16]}
AFFINE = np.array([[1, 0, 0, -5], [0, 1.5, 0, 7], [0, 0, 2, 3], [0, 0, 0, 1]], float)


def relative_error(found, expected):
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-300))


def blocks(seed=0, shape=(14, 16, 12)):
    """Two boxes of different brightness, asymmetric on every axis. The image holds whole numbers."""
    rng = np.random.default_rng(seed)
    label = np.zeros(shape, np.uint8)
    x, y, z = rng.integers(0, 2, 3)
    label[1 + x : 6 + x, 2 + y : 9 + y, 1 + z : 6 + z] = 1
    label[8:12, 10:15, 6:11] = 2
    return (50 + 80.0 * label + rng.integers(-8, 9, shape)).astype(np.float32), label


def save(path, voxels, affine=AFFINE, kind=nib.Nifti1Image):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(kind(voxels, affine), path)
    return path


def voxels_of(path):
    return np.asarray(nib.load(path).dataobj)


def reoriented(voxels, codes, affine=AFFINE):
    """The same anatomy, stored on other axes."""
    change = nib.orientations.ornt_transform(nib.io_orientation(affine), nib.orientations.axcodes2ornt(codes))
    image = nib.Nifti1Image(voxels, affine).as_reoriented(change)
    return np.asarray(image.dataobj), image.affine


def decathlon(root, cases=8, **description):
    training = []
    for index in range(cases):
        entry = {"image": f"./imagesTr/case_{index}.nii.gz", "label": f"./labelsTr/case_{index}.nii.gz"}
        for path, voxels in zip(entry.values(), blocks(index)):
            save(root / path, voxels)
        training.append(entry)
    labels = {"0": "background", "1": "box", "2": "cube"}
    description = {"modality": {"0": "MRI"}, "labels": labels, "training": training} | description
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def config_files(bundle, configs):
    def locate(name):
        if isinstance(name, Path):
            return name
        places = BUNDLES / bundle / "configs", BUNDLES / "datasets"
        return next(path for place in places for path in sorted(place.glob(f"{name}.*"), reverse=True))

    return [str(locate(name)) for name in configs]


def run(bundle, *configs, **overrides):
    """What the command line does, in this process. ``bundle`` is a name or a run folder."""
    overrides = {key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "parsing config_file")
        monai.bundle.run(
            config_file=config_files(bundle, configs), **{"bundle_root": str(BUNDLES / bundle)} | overrides
        )


def refusal(bundle, *configs, **overrides):
    with pytest.raises(SystemExit) as stopped:
        run(bundle, *configs, **overrides)
    assert isinstance(stopped.value.code, str)
    return stopped.value.code


def command(bundle, *configs, **overrides):
    arguments = {"bundle_root": BUNDLES / bundle, "config_file": config_files(bundle, configs)} | overrides
    options = [text for key, value in arguments.items() for text in (f"--{key}", str(value))]
    return [sys.executable, "-m", "monai.bundle", "run", *options]


def run_in_shell(*arguments, **overrides):
    return subprocess.run(command(*arguments, **overrides), capture_output=True, text=True, timeout=300)


def read(path):
    return json.loads(path.read_text())


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def dice(first, second):
    return 2 * np.count_nonzero((first == second) & (first > 0)) / (np.count_nonzero(first) + np.count_nonzero(second))


def hidden_ball(seed, shape=(72, 72, 56), radius=7):
    """A bright ball somewhere in a large scan, which a planner should locate first."""
    rng = np.random.default_rng(seed)
    centre = rng.integers(14, np.array(shape) - 14)
    label = np.uint8(np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1) < radius)
    return (100 + 100 * label + rng.integers(-20, 21, shape)).astype(np.uint8), label


def two_folders(root, cases, affine=AFFINE, labels=None):
    """``cases`` maps each name to its image and its label."""
    for name, volumes in cases.items():
        for folder, voxels in zip(("images", "labels"), volumes):
            save(root / folder / f"{name}.nii.gz", voxels, affine)
    if labels:
        (root / "dataset.json").write_text(json.dumps({"labels": dict(enumerate(["background", *labels]))}))
    return root


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())
