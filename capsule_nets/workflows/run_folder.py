"""An output folder belongs to one command's settings and data, and to one process at a time."""

import io
import json
import pickle
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock, Timeout

from capsule_nets.workflows import team
from capsule_nets.workflows.config import DEFAULTS, PATH_KEYS, RUNNER_KEYS, TRACKING_KEYS, Settings, defaults
from capsule_nets.workflows.tracking import Tracker
from capsule_transforms.errors import InputError
from capsule_transforms.files import read_json, write_atomically, write_json

FORMAT_VERSION = 2
# These do not change the result. The data and any pre-trained weights are compared by content, not by path.
FREE_KEYS = {*PATH_KEYS, *RUNNER_KEYS, *TRACKING_KEYS, *DEFAULTS["standard"]}
FREE_KEYS |= {"create_dataset", "device", "memory_gb", "in_channels", "out_channels"}
OUTPUTS = ("configs", "models", "predictions", "checkpoint.pt", "metrics.json", "metrics.csv", "report.html")


@team.once
def save_tensors(path: Path, content: dict) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


def load_tensors(path: Path) -> dict:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError, OSError, IndexError, KeyError) as error:
        raise InputError(f"{path} is missing, damaged or holds more than tensors. Copy it again.") from error


def load_weights(network: torch.nn.Module, weights: dict, source: Path) -> None:
    try:
        network.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        cause = "".join(str(error).splitlines()[1:2]).strip()[:200]
        raise InputError(f"{source} does not fit the network ({cause}) Use the network_def that trained it.") from error
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise InputError(f"{source} holds NaN or infinite weights. Train again.")


def read_record(folder: Path) -> dict:
    """run.json: what made a folder, and from which scans."""
    record = read_json(folder / "run.json") if (folder / "run.json").is_file() else {}
    if record.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{folder} has format {record['format_version']}, from a later release. Upgrade capsule-nets.")
    return record


def folds_of(folder: Path) -> list[Path]:
    """The runs inside a cross-validation's folder. Other folders have none."""
    if read_record(folder).get("command") != "cross_validate" or not (folder / "folds.json").is_file():
        return []
    return [folder / f"fold_{fold}" for fold in range(len(read_json(folder / "folds.json")))]


class RunFolder:
    def __init__(self, path: Path, command: str, settings: Settings) -> None:
        self.path, self.command = path, command
        kept = {key: value for key, value in settings.items() if key not in FREE_KEYS}
        self.settings = json.loads(json.dumps(kept, default=repr))
        self.checkpoint, self.spill = path / "checkpoint.pt", path / ".prepared"
        self.tracker = Tracker(settings, path)
        self.check()

    @team.once
    def check(self) -> dict:
        """The record of the work in this folder. A run that failed before it stored any leaves the folder free."""
        record = read_record(self.path)
        if not any(next(self.path.glob(f"{below}{name}"), None) for name in OUTPUTS for below in ("", "*/")):
            return {}
        if not record:
            if taken := [name for name in OUTPUTS if (self.path / name).exists()]:
                raise self.refusal(f"already holds {taken[0]}")
            return record
        if record.get("command") != self.command:
            raise self.refusal(f"holds a run of {record.get('command')}, not of {self.command}")
        stored = defaults(*DEFAULTS) | record["settings"]  # Settings added by a later release had their default.
        for key in sorted((self.settings.keys() | record["settings"].keys()) - FREE_KEYS):
            if stored.get(key) != self.settings.get(key):
                raise self.refusal(f"holds a run with {key} = {stored.get(key)}, not {self.settings.get(key)}")
        return record

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.path} {cause}. Nothing was changed. Choose another --output_dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when the process dies, however it dies."""
        with ExitStack() as stack:
            team.once(self.lock)(stack)
            if team.rank():
                self.spill = Path(stack.enter_context(TemporaryDirectory()), "prepared")
            yield

    def lock(self, stack: ExitStack) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout as error:
            raise self.refusal("is in use by another process") from error
        stack.callback(shutil.rmtree, self.spill, ignore_errors=True)
        if not self.check():
            (self.path / "run.json").unlink(missing_ok=True)

    @team.once
    def claim(self, inputs: str, **more: Any) -> None:
        """Call under the lock, once all checks have passed. ``inputs`` is a digest of the data and weights."""
        record = self.check()
        if not record:
            header = {"format_version": FORMAT_VERSION, "command": self.command, "inputs": inputs}
            write_json(self.path / "run.json", header | {"settings": self.settings} | more)
        elif record["inputs"] != inputs:
            raise self.refusal("holds a run on other scans, labels or weights than these")
        if not self.is_finished:
            self.tracker.open(self.settings)

    @property
    @team.once
    def is_finished(self) -> bool:
        return (self.path / "metrics.json").is_file()

    @team.once
    def finish(self, metrics: dict) -> None:
        self.tracker.finish(metrics)
        write_json(self.path / "metrics.json", metrics)
        self.checkpoint.unlink(missing_ok=True)
