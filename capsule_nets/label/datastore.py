"""MONAI Label's folder of studies, in which no request can replace or delete a scan, or lose a label."""

import re
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from monailabel.datastore.local import LocalDatastore

from capsule_nets.label.slicer import submitted_classes
from capsule_nets.label.versions import Versions
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import base_name, is_picture, suffix_of
from capsule_transforms.io.images import read_image
from capsule_transforms.io.masks import nifti_bytes, png_bytes
from capsule_transforms.io.reading import read_scan


def is_same_scan(first: Path, second: Path) -> bool:
    try:
        ours = read_scan(first)
        return np.array_equal(ours.voxels, read_scan(second).on_grid_of(ours).voxels, equal_nan=True)
    except InputError:
        return False


def check_name(name: str) -> None:
    if not name or name.startswith(".") or re.search(r"[/\\\0]", name) or len(name.encode()) > 200:
        raise InputError(f"{name!r} cannot be a file's name. Rename the volume.")


class Studies(LocalDatastore):
    def __init__(self, path: str, versions: Versions, **options: Any) -> None:
        self.folder, self.versions = Path(path), versions
        super().__init__(path, **options)

    def get_image_uri(self, image_id: str) -> str:
        """Return the path among the studies. Where a link leads says nothing of the case's name or channels."""
        entry = self._datastore.objects.get(image_id)
        return str(self.folder / (image_id + entry.image.ext)) if entry else ""

    def add_image(self, image_id: str, image_filename: str, image_info: dict) -> str:
        """Slicer goes on with the name that it sent, so a name that is taken can only be refused."""
        check_name(image_id)
        upload = Path(image_filename)
        if f"*{suffix_of(upload)}" not in self._extensions or not upload.name.endswith(suffix_of(upload)):
            raise InputError(f"The upload {image_id} is none of {', '.join(self._extensions)}.")
        try:
            read_image([upload], quiet=True)
        except InputError as error:
            raise InputError(str(error).replace(str(upload), f"The upload {image_id}")) from error
        taken = [path for path in self.folder.iterdir() if base_name(path).casefold() == image_id.casefold()]
        if self.get_image_uri(image_id) and is_same_scan(Path(self.get_image_uri(image_id)), upload):
            return image_id
        if any(map(suffix_of, taken)):
            raise InputError(
                f"The studies hold another scan called {image_id}. Rename the volume, and upload it again."
            )
        for tag in (path.name for path in self.folder.glob("labels/*/") if path.name != "replaced"):
            self.set_aside(image_id, tag)  # They were drawn on a scan that is gone.
        return super().add_image(image_id, image_filename, image_info)

    def remove_image(self, image_id: str) -> None:
        raise InputError(f"The server deletes no scan. Move {image_id} out of the studies' folder yourself.")

    def set_aside(self, image_id: str, tag: str) -> None:
        """Move a scan's label of any format to labels/replaced."""
        check_name(tag)
        replaced = self.folder / "labels/replaced"
        for path in [path for path in (self.folder / "labels" / tag).glob("*") if base_name(path) == image_id]:
            replaced.mkdir(exist_ok=True)
            names = (replaced / f"{image_id}.{tag}.{k}{suffix_of(path)}" for k in count(1))
            path.rename(next(name for name in names if not name.exists() and not name.is_symlink()))

    def remove_label(self, label_id: str, label_tag: str) -> None:
        self.set_aside(label_id, label_tag)
        self.refresh()

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict) -> str:
        """Check a final label now, where the client shows the error, and store it in the data set's values."""
        check_name(label_tag)
        if not self.get_image_uri(image_id):
            raise InputError(f"The studies hold no scan called {image_id}. Upload it first.")
        with TemporaryDirectory() as folder:
            path, info = Path(label_filename), dict(label_info or {})
            if label_tag == "final":
                scan, values = read_image([Path(self.get_image_uri(image_id))], quiet=True), self.versions.values
                try:
                    mask = values[submitted_classes(path, scan, self.versions, info.pop("label_info", None) or ())]
                except InputError as error:
                    raise InputError(str(error).replace(str(path), f"The label of {image_id}")) from error
                path = Path(folder, "label.png" if is_picture(scan.path) else "label.nii.gz")
                path.write_bytes(png_bytes(mask, values) if is_picture(path) else nifti_bytes(mask, scan))
            self.set_aside(image_id, label_tag)
            return super().save_label(image_id, str(path), label_tag, info)
