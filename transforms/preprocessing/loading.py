"""The first step of pre-processing."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from monai.utils import ensure_tuple

from capsule_transforms.datasets.cases import Layout, find_inputs
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io.files import is_picture
from capsule_transforms.io.images import read_image
from capsule_transforms.io.scans import Scan


@dataclass(kw_only=True)
class LoadScand(Transform):
    """Reads ``image`` into a float32 ``MetaTensor``, and notes the grid that the mask must return to.

    It takes a file, a file for each channel, or a scan that has been read. It stands in for MONAI's ``LoadImaged``,
    which accepts truncated gzip files and ignores the header's unit.

    Args:
        channels: how many the model takes.
        pictures: whether the model takes pictures, such as PNG, which have neither spacing nor orientation.
        channel_suffixes: how a lone file finds the files of its other channels.
    """

    channels: int
    pictures: bool = False
    channel_suffixes: tuple[str, ...] = ()

    def __call__(self, data: dict) -> dict:
        scan, files = data["image"], []
        if not isinstance(scan, Scan):
            files = list(map(Path, ensure_tuple(scan)))
            if len(files) == 1:
                problems = Problems()
                cases = find_inputs(files[0], Layout(self.channel_suffixes, None, self.channels > 1), problems)
                problems.raise_if_any("Nothing was segmented.")
                files = list(cases[0].images)
            scan = read_image(files, self.channels)
        if is_picture(scan.path) != self.pictures:
            kind = (
                "pictures, such as PNG" if self.pictures else "scans with a spacing and an orientation, such as NIfTI"
            )
            raise InputError(f"{scan.path} does not suit a model of {kind}. Give it in that form.")
        voxels = torch.from_numpy(np.array(scan.voxels, order="K")).to(torch.float32)
        return data | {
            "image": MetaTensor(voxels, affine=torch.tensor(scan.affine)),
            "image_files": list(map(str, files or [scan.path])),
            "scan_shape": torch.tensor(scan.shape),
            "scan_affine": torch.tensor(scan.affine),
        }


def scan_grid(data: dict) -> Scan:
    """Return the grid that :class:`LoadScand` noted, as a scan without voxels."""
    shape, affine = data["scan_shape"].tolist(), data["scan_affine"].cpu().numpy()
    return Scan(Path(data["image_files"][0]), np.broadcast_to(np.uint8(0), (1, *shape)), affine)
