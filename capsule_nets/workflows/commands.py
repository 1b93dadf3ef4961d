"""Calling a command from Python, or as the ``run`` of a config."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigWorkflow
from tqdm.contrib.logging import logging_redirect_tqdm

from capsule_nets.hardware import reuse_freed_memory
from capsule_nets.settings import PATH_KEYS, TEXT_KEYS
from capsule_nets.training.processes import joined, rank
from capsule_nets.workflows.config import Given, from_bundle
from capsule_transforms.errors import InputError

Overlays = str | PathLike | Sequence[str | PathLike]
TYPED_KEYS = (*PATH_KEYS, "split", "label_suffix", "subject_pattern")


@contextmanager
def shown_on_terminal() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("capsule_nets", "capsule_transforms")]
    for logger in loggers:
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
    with logging_redirect_tqdm([logger for logger in loggers if logger.handlers]):
        for logger in loggers:
            logger.setLevel(logging.ERROR if rank() else logging.INFO)
        yield


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """End the program with one line in place of a traceback."""
    try:
        yield
    except InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check that path and the free space, and run the same command again.")
    except torch.OutOfMemoryError:
        sys.exit("Error: the device ran out of memory. Lower --batch_size or --patch_size, or set --device cpu.")
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)


def with_hashes(value: Any) -> Any:
    """Undo MONAI's rewriting of every # as ::."""
    if isinstance(value, dict):
        return {key: with_hashes(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_hashes(each) for each in value]
    return value.replace("::", "#") if isinstance(value, str) and not value.startswith(("$", "@")) else value


def as_typed(arguments: Sequence[str]) -> dict[str, str]:
    """Find the paths on MONAI's command line, which reads 20240131_0915 as a number and run#2 as run."""
    pairs = (
        word.split("=", 1) if "=" in word else (word, after) for word, after in zip(arguments, [*arguments[1:], ""])
    )
    typed = {option[2:].replace("-", "_"): text for option, text in pairs if option.startswith("--")}
    is_literal = {key: typed[key][:1] not in "$@%'\"" and typed[key][:2] != "--" for key in typed.keys() & TYPED_KEYS}
    return {key: typed[key] for key, literal in is_literal.items() if literal and typed[key] not in ("None", "null")}


def from_running_config() -> Given:
    """Return the config whose ``run`` called us.

    MONAI gives a ``run`` only the entries that it names. That cannot show a mistyped key, and the configs of stored
    runs name none. So this is the one place that looks for MONAI's workflow among the callers.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), ConfigWorkflow):
        frame = frame.f_back
    if not frame:
        raise TypeError("Name a bundle or a run, as in train('ucaps_3d', dataset_dir=...).")
    workflow = frame.f_locals["self"]
    entries = deepcopy(workflow.parser.get())
    entries |= {
        key: with_hashes(entries[key]) for key in entries.keys() & {*PATH_KEYS, *TEXT_KEYS, "ensemble", "train"}
    }
    if Path(sys.argv[0]).parts[-2:] == ("bundle", "__main__.py"):
        entries |= as_typed(sys.argv)
    return Given(entries, workflow.config_root_path)


def call(
    command: Callable[[Given], Any], bundle: str | PathLike | None, config: str | None, recipe: Overlays, options: dict
) -> Any:
    """Run a command on a bundle's ``config``, and raise its mistakes; or, with no bundle, as a config's ``run``."""
    reuse_freed_memory()
    if bundle is None:
        if options:
            sys.exit(f"Error: run::{next(iter(options))} would be ignored. Make it an entry of its own.")
        with exiting_on_mistakes(), joined(), shown_on_terminal():
            return command(from_running_config())
    paths = {key: Path(options[key]) for key in options.keys() & PATH_KEYS if options[key] is not None}
    overlays = [recipe] if isinstance(recipe, str | PathLike) else recipe
    with joined(), shown_on_terminal():
        return command(from_bundle(bundle, config, overlays, options | paths))
