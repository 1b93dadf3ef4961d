"""Reading a finished run, or a bundle with its pretrained weights."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from os import PathLike
from pathlib import Path

from capsule_nets.runs import migration
from capsule_nets.runs.components import Config
from capsule_nets.runs.plan import Plan, checksum
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.datasets.people import known_to
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import read_json

FORMAT_VERSION = 3
FRAME_FILE = "models/frame.pt"


def bundles_folder() -> Path:
    return Path(str(files("capsule_bundles")))


def find_model(name: str | PathLike) -> Path:
    """Return a folder as it is, or else the installed bundle of that name."""
    path = Path(name).expanduser()
    shipped = bundles_folder() / path
    return shipped if not path.exists() and (shipped / "configs").is_dir() else path


def named_folders(given: Mapping[str, Path] | Sequence[Path] | Path) -> dict[str, Path]:
    """Name each run by its folder, or by its whole path where two folders are called the same."""
    if isinstance(given, Mapping):
        return {name: find_model(path) for name, path in given.items()}
    paths = [find_model(path) for path in ([given] if isinstance(given, Path) else given)]
    short = {path.resolve().name: path for path in paths}
    return short if len(short) == len(paths) else {str(path): path for path in paths}


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_record(folder: Path) -> dict:
    """Read run.json, which says what made a folder and from which scans. Without one, the record is empty."""
    record = read_json(folder / "run.json") if (folder / "run.json").is_file() else {}
    if not isinstance(record, dict) or "format_version" not in record:
        return {}
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format {record['format_version']}, from a later release. Upgrade capsule-nets.")
    return record


@dataclass(frozen=True)
class Run:
    """A command's output folder. It can stand wherever a path can."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def weights(self) -> Path:
        return self.path / "models/model.pt"

    @property
    def digest(self) -> str:
        """Changes whenever any of the model's weights do."""
        frame = self.path / FRAME_FILE
        return file_digest(self.weights) + (file_digest(frame) if frame.is_file() else "")

    @property
    def metrics(self) -> dict:
        return read_json(self.path / "metrics.json")

    @property
    def history(self) -> list[dict[str, float]]:
        return read_json(self.path / "history.json") if (self.path / "history.json").is_file() else []

    @property
    def folds(self) -> list[Run]:
        """The runs inside a cross-validation's folder. Other folders have none."""
        if read_record(self.path).get("command") != "cross_validate" or not (self.path / "folds.json").is_file():
            return []
        return [Run(self.path / f"fold_{fold}") for fold in range(len(read_json(self.path / "folds.json")))]

    @cached_property
    def stored_plan(self) -> dict:
        read_record(self.path)
        if not self.weights.is_file() or not (path := self.path / "configs/plan.json").is_file():
            raise InputError(f"{self.path.absolute()} holds no trained model. Name a finished run's folder.")
        stored = read_json(path)
        if stored.get("checksum", checksum(stored)) != checksum(stored):
            raise InputError(
                f"{path} records how the model was trained, so changing it changes nothing. Undo that, and edit "
                "inference.json to segment otherwise; or give a training the option."
            )
        return stored

    @cached_property
    def plan(self) -> Plan:
        stored = self.stored_plan
        return Plan.from_json(stored) if "checksum" in stored else migration.plan(stored, self.stored_inference)

    @property
    def stored_inference(self) -> Config:
        return read_json(self.path / "configs/inference.json")

    @property
    def inference(self) -> Config:
        """The inference config, in today's format."""
        is_current = "checksum" in self.stored_plan
        return self.stored_inference if is_current else migration.inference(self.stored_inference, self.plan)

    def seen(self, *, with_labels: bool = False) -> tuple[set[str], set[str]]:
        """Return the digests of the images and of the people that the weights were trained on, or those with labels."""
        record = read_record(self.path)
        if with_labels and "seen_labelled" in record:
            return set(record["seen_labelled"]["images"]), set(record["seen_labelled"]["people"])
        if "seen" not in record:
            raise InputError(f"{self.path} does not say which scans it was trained on. Copy its run.json too.")
        return set(record["seen"]), set(record.get("seen_people", ()) or migration.seen_people(self.path, record))

    def knows(self, cases: Sequence[Fingerprint], pattern: str | None, by_name: bool = True) -> set[str]:
        """Name the cases whose person the weights were trained on."""
        images, people = self.seen()
        settings = read_record(self.path).get("settings", {})
        if settings.get("split") == "paper":  # The chapter's protocol goes by case.
            return {each.case.name for each in cases if each.image_digest in images}
        return known_to(cases, pattern, images, people if by_name else set())
