"""Creating a data set whose folder is missing. The folder appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from monai.apps import download_and_extract
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from capsule_transforms.errors import InputError
from capsule_transforms.io.files import write_json


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as path:
        yield Path(path)


def download(folder: Path, *, url: str, md5: str) -> None:
    """Fetch, check and unpack a Decathlon archive."""
    with staging(folder) as stage:
        try:
            download_and_extract(url, stage / Path(url).name, stage, hash_val=md5, hash_type="md5")
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{folder.absolute()} is missing, and {url} could not be downloaded and checked "
                f"({' '.join(str(error).split())}). Set --dataset_dir to a copy of the data set."
            ) from error
        next(stage.glob("*/dataset.json")).parent.rename(folder)


def draw_phantom(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An ellipsoid with a darker core, turned at random, in blotchy noise."""
    shape = rng.integers(32, 41, 3)
    offsets = np.moveaxis(np.indices(shape.tolist()), 0, -1) - shape * rng.uniform(0.4, 0.6, 3)
    radius = np.linalg.norm(
        offsets @ Rotation.from_quat(rng.normal(size=4)).as_matrix() / rng.uniform(7, 13, 3), axis=-1
    )
    label = (radius < 1).astype(np.uint8) + (radius < 0.6)
    image = gaussian_filter(np.array([100.0, 190.0, 140.0])[label], 0.7)
    image += 300 * gaussian_filter(rng.normal(size=shape), 3) + rng.normal(0, 12, shape)
    return image.astype(np.float32), label


def write_phantom(folder: Path, *, cases: int = 16, unlabelled: int = 4) -> None:
    """A synthetic Decathlon folder. Scores on it show that the plumbing works, and nothing more."""
    rng = np.random.default_rng(0)
    with staging(folder) as stage:
        root = stage / "phantom"
        for index in range(cases + unlabelled):
            for subfolder, voxels in zip(
                ("imagesTr", "labelsTr") if index < cases else ("imagesTs",), draw_phantom(rng)
            ):
                (root / subfolder).mkdir(parents=True, exist_ok=True)
                nib.save(nib.Nifti1Image(voxels, np.eye(4)), root / subfolder / f"phantom_{index:03}.nii.gz")
        labels = {"0": "background", "1": "shell", "2": "core"}
        write_json(root / "dataset.json", {"name": "Phantom", "modality": {"0": "synthetic"}, "labels": labels})
        root.rename(folder)
