"""Which files are scans, what they are called, and writing that never leaves half a file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capsule_transforms.errors import InputError

NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".hdr.gz", ".hdr")
ITK_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
PICTURE_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp")
VOXEL_SUFFIXES = (".img.gz", ".img")
SUFFIXES = (*NIBABEL_SUFFIXES, *ITK_READERS, *PICTURE_SUFFIXES, *VOXEL_SUFFIXES)


def suffix_of(path: Path) -> str:
    """In lower case; empty for anything but a scan's file."""
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), "")


def base_name(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def is_picture(path: Path) -> bool:
    return suffix_of(path) in PICTURE_SUFFIXES


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def partner(path: Path, suffixes: tuple[str, ...]) -> Path | None:
    """The other half of a header and voxel file pair."""
    spellings = (spelling for suffix in suffixes for spelling in (suffix, suffix.upper(), suffix.title()))
    return next((other for s in spellings if (other := path.with_name(base_name(path) + s)).is_file()), None)


def is_dicom(path: Path) -> bool:
    if suffix_of(path) or not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in (".dcm", ".ima") or file.read(132)[128:] == b"DICM"


def find_scans(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every scan in and below a folder. A DICOM series is its folder, and a pair of files is its header."""
    if folder.resolve() in above:  # A link back to a parent.
        return
    entries = visible(folder)
    if any(map(is_dicom, entries)):
        yield folder
    for path in entries:
        if path.is_dir():
            yield from find_scans(path, (*above, folder.resolve()))
        elif suffix_of(path) and not (suffix_of(path) in VOXEL_SUFFIXES and partner(path, (".hdr", ".hdr.gz"))):
            yield path


def write_atomically(path: Path, content: bytes | str) -> None:
    """After a crash or a full disk, ``path`` holds what it held before or all of ``content``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict:
        mapping = dict(pairs)
        if repeated := [key for key, value in pairs if repr(mapping[key]) != repr(value)]:
            raise ValueError(f"{repeated[0]!r} is given twice")
        return mapping

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it, and save it as UTF-8.") from error
