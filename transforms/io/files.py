"""Which files are scans, what they are called, and writing that never leaves half a file."""

import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capsule_transforms.errors import InputError

NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".hdr.gz", ".hdr")
FREESURFER_SUFFIXES = (".mgz", ".mgh")
ITK_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
PICTURE_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp")
VOXEL_SUFFIXES = (".img.gz", ".img")
SUFFIXES = (*NIBABEL_SUFFIXES, *FREESURFER_SUFFIXES, *ITK_READERS, *PICTURE_SUFFIXES, *VOXEL_SUFFIXES)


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


def is_dead_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def is_dicom(path: Path) -> bool:
    """Tell whether a file is DICOM. A dead link counts by its name, so that a series does not lose a slice unseen."""
    if suffix_of(path) or path.is_dir() or path.name.upper() == "DICOMDIR":
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    if not path.is_file() or not os.access(path, os.R_OK):
        return is_dead_link(path) and not path.suffix[1:].isalpha()
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def find_scans(root: Path) -> Iterator[Path]:
    """Yield every scan in and below a folder once, however its folders link to each other.

    A pair of files is its header. A DICOM series is its folder or, beside other series, its first file.
    """
    visited, folders, links = set(), [root], list[Path]()
    while folders or links:
        folder = (folders or links).pop(0)  # Links come last, so that a scan is named by its real place.
        if (real := os.path.realpath(folder)) in visited or Path(real) in Path(os.path.realpath(root)).parents:
            continue
        visited.add(real)
        if not os.access(folder, os.R_OK | os.X_OK):
            yield folder  # Reading it says why it fails.
            continue
        entries = visible(folder)
        if any(map(is_dicom, entries)):
            from capsule_transforms.io.dicom import series_in

            yield from series_in(folder)
        for path in entries:
            if path.is_dir():
                (links if path.is_symlink() else folders).append(path)
            elif suffix_of(path) and not (suffix_of(path) in VOXEL_SUFFIXES and partner(path, (".hdr", ".hdr.gz"))):
                yield path


def as_bytes(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomically(path: Path, content: bytes | str) -> None:
    """After a crash or a full disk, ``path`` holds what it held before or all of ``content``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{zlib.crc32(os.fsencode(path.name))}.partial")
    try:
        with draft.open("wb") as file:
            file.write(as_bytes(content))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json_text(content))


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
