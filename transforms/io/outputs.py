"""An output folder replaces only what it wrote, and what nobody has changed since."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from capsule_transforms.errors import InputError
from capsule_transforms.io.files import as_bytes, json_text, write_atomically

LEDGER, MASKS_LEDGER_OF_0_2 = ".capsule-nets-outputs", ".capsule-nets-masks"
OUTPUT_ENDINGS = ("_seg.nii.gz", "_prob.nii.gz", "_seg.png")


def signature(name: str, content: bytes) -> str:
    return hashlib.sha256(os.fsencode(name) + content).hexdigest()


def is_output(path: Path, root: Path) -> bool:
    """Tell whether a file below ``root`` is a mask of ours, which is no scan."""
    folders = (root / folder for folder in path.relative_to(root).parents)
    ledgers = (folder / name for folder in folders for name in (LEDGER, MASKS_LEDGER_OF_0_2))
    return path.name.endswith(OUTPUT_ENDINGS) and any(ledger.is_file() for ledger in ledgers)


class OutputFolder:
    """Keeps a hidden ledger of each file's signature, and of the sources that it was made from.

    Several commands may write into one folder at once. Names are relative, with forward slashes.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.ledger, self.read_bytes = path, path / LEDGER, 0
        self.sources: dict[str, set[str]] = {}

    def catch_up(self) -> None:
        if self.ledger.is_file():
            with self.ledger.open("rb") as file:
                file.seek(self.read_bytes)
                for entry, *sources in filter(None, map(str.split, file.read().decode(errors="replace").splitlines())):
                    self.sources.setdefault(entry, set()).update(sources)
                self.read_bytes = file.tell()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / f"{LEDGER}.lock", is_singleton=True):
            self.catch_up()
            yield

    def sources_of(self, name: str) -> set[str] | None:
        """Return what a file was made from, or None if it is not an unchanged output."""
        path = self.path / name
        if not path.is_file() or path.is_symlink():
            return None
        content = path.read_bytes()
        if (sources := self.sources.get(signature(name, content))) is not None:
            return sources
        with suppress(OSError):
            if signature(path.name, content) in (self.path / MASKS_LEDGER_OF_0_2).read_text():
                return set()
        return None

    def check(self, names: Iterable[str], sources: Iterable[str] = ()) -> None:
        """Refuse if a file is in the way. An output of other ``sources`` is another scan's, and stays too."""
        self.catch_up()
        for name in (name for name in names if os.path.lexists(self.path / name)):
            if (earlier := self.sources_of(name)) is None:
                cause = "is not an unchanged output"
            elif sources and earlier.isdisjoint(sources):
                cause = "was made from another scan of the same name"
            else:
                continue
            raise InputError(f"{self.path / name} {cause}, so it stays. Move it, or change --output_dir.")

    def write(self, contents: Mapping[str, bytes | str], sources: Iterable[str] = ()) -> None:
        """Write the files in order, or none if one is in the way. A file that has its content already is left."""
        encoded = {name: as_bytes(content) for name, content in contents.items()}
        with self.locked():
            paths = {name: self.path / name for name in encoded}
            changed = [name for name, path in paths.items() if not path.is_file() or path.read_bytes() != encoded[name]]
            self.check(changed, sources)
            self.note(encoded, sources)
            for name in changed:
                write_atomically(paths[name], encoded[name])

    def write_json(self, name: str, content: object) -> None:
        self.write({name: json_text(content)})

    def read_json(self, name: str) -> object:
        """Read what :meth:`write_json` wrote, or give None."""
        with suppress(OSError, ValueError):
            return json.loads((self.path / name).read_bytes())
        return None

    def note(self, contents: Mapping[str, bytes], sources: Iterable[str] = ()) -> None:
        with self.ledger.open("a") as ledger:
            ledger.writelines(f"\n{' '.join([signature(*each), *sources])}" for each in contents.items())

    def remove(self, name: str) -> None:
        """Remove a file if it is an unchanged output."""
        with self.locked():
            if self.sources_of(name) is not None:
                (self.path / name).unlink()
