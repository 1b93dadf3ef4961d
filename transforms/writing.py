"""Writing labelled scans as a Decathlon folder, which training and evaluation read."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from capsule_transforms.files import is_picture, write_atomically, write_json
from capsule_transforms.masks import nifti_bytes, png_bytes
from capsule_transforms.plan import Plan
from capsule_transforms.scans import Scan


def entry_of(name: str, plan: Plan) -> dict:
    if plan.pictures:  # Float TIFF has one channel a file.
        images = [f"imagesTr/{name}_{k:04}.tif" for k in range(len(plan.channels))]
        return {"image": images, "label": f"labelsTr/{name}.png"}
    return {"image": f"imagesTr/{name}.nii.gz", "label": f"labelsTr/{name}.nii.gz"}


def write_case(root: Path, name: str, scan: Scan, label: np.ndarray, plan: Plan) -> None:
    entry = entry_of(name, plan)
    if is_picture(scan.path):
        for path, channel in zip(entry["image"], scan.voxels):
            buffer = io.BytesIO()
            Image.fromarray(channel[:, :, 0].T.astype(np.float32)).save(buffer, "TIFF")
            write_atomically(root / path, buffer.getvalue())
        write_atomically(root / entry["label"], png_bytes(label))
    else:
        voxels = scan.voxels[0] if len(scan.voxels) == 1 else np.moveaxis(scan.voxels, 0, -1)
        write_atomically(root / entry["image"], nifti_bytes(voxels.astype(np.float32), scan))
        write_atomically(root / entry["label"], nifti_bytes(label, scan))


def write_description(root: Path, subjects: Mapping[str, str], plan: Plan) -> None:
    """``subjects`` has each case's person."""
    training = [entry_of(name, plan) | {"subject": subject} for name, subject in subjects.items()]
    write_json(
        root / "dataset.json", {"modality": dict(enumerate(plan.channels)), "labels": plan.labels, "training": training}
    )
