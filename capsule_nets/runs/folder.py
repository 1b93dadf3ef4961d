"""An output folder belongs to one command's settings and data, and to one process at a time."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from capsule_nets.runs.stored import FORMAT_VERSION, read_record
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import write_json
from capsule_transforms.io.outputs import OutputFolder

# A run that has stored none of these has nothing to lose, and leaves its folder free.
WORK = ("models", "predictions", "checkpoint.pt", "metrics.json")


class RunFolder(OutputFolder):
    """Under torchrun, only the first process touches it."""

    def __init__(self, path: Path, command: str, settings: dict[str, Any]) -> None:
        super().__init__(path)
        self.command, self.settings = command, settings
        self.checkpoint, self.spill = path / "checkpoint.pt", path / ".prepared"

    def record(self) -> dict:
        """Return the record of the work in this folder, if that is this command's with these settings."""
        record = read_record(self.path)
        if not record:
            self.check(["run.json", *WORK])
        if not record or not any(next(self.path.glob(f"{below}{name}"), None) for name in WORK for below in ("", "*/")):
            return {}
        if record.get("command") != self.command:
            raise self.refusal(f"holds a run of {record.get('command')}, not of {self.command}")
        stored = record["settings"]
        keys = self.settings.keys() | stored.keys()
        if record["format_version"] < FORMAT_VERSION:  # Only the settings that both releases state can differ.
            keys = {key for key in stored.keys() - {"split", "train"} if self.settings.get(key) is not None}
        for key in sorted(keys):
            if stored.get(key) != self.settings.get(key):
                further = " To train it further, give it as --start_from." * (key in ("max_steps", "minutes", "effort"))
                raise self.refusal(f"holds a run with {key} = {stored.get(key)}, not {self.settings.get(key)}", further)
        return record

    def refusal(self, cause: str, hint: str = "") -> InputError:
        return InputError(f"{self.path} {cause}. Nothing was changed. Choose another --output_dir.{hint}")

    @contextmanager
    def held(self) -> Iterator[dict]:
        """Lock the folder, and give its record. The system releases the lock when the process dies."""
        self.record()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise self.refusal("is in use by another process") from error
        try:
            yield self.record()
        finally:
            shutil.rmtree(self.spill, ignore_errors=True)
            lock.release()

    def claim(self, inputs: str, **more: Any) -> None:
        """Record the run, once all checks have passed. ``inputs`` is a digest of the data and weights."""
        record = self.record()
        if not record:
            header = {"format_version": FORMAT_VERSION, "command": self.command, "inputs": inputs}
            write_json(self.path / "run.json", header | {"settings": self.settings} | more)
        elif record["inputs"] != inputs:
            raise self.refusal("holds a run on other scans, labels or weights than these")
        elif record.get("processes", more.get("processes")) != more.get("processes") and self.checkpoint.exists():
            raise self.refusal(f"was started on {record['processes']} process(es), and resumes only on as many")
        elif record["format_version"] < FORMAT_VERSION and not self.is_finished and not self.ledger.exists():
            written = (path for path in self.path.glob("**/[!.]*") if path.is_file())  # Those formats had no ledger.
            self.note({path.relative_to(self.path).as_posix(): path.read_bytes() for path in written})

    @property
    def is_finished(self) -> bool:
        return (self.path / "metrics.json").is_file()

    def finish(self, metrics: dict) -> None:
        self.write_json("metrics.json", metrics)
        self.checkpoint.unlink(missing_ok=True)
