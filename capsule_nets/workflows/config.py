"""From what MONAI's bundle runner read to checked settings, and from a user's mistake to one clear message."""

import difflib
import functools
import inspect
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import yaml
from monai.bundle import ConfigParser, ConfigWorkflow
from tqdm.contrib.logging import logging_redirect_tqdm

from capsule_nets.workflows import team
from capsule_transforms.errors import InputError

Settings = dict[str, Any]

DEFAULTS: dict[str, Settings] = yaml.safe_load(Path(__file__).with_name("defaults.yaml").read_bytes())
RUNNER_KEYS = {"_meta_", "imports", "initialize", "run", "finalize"}
TRACKING_KEYS = {"tracking_uri", "experiment_name", "run_name", "save_execute_config", "is_not_rank0"}
PATH_KEYS = ("bundle_root", "dataset_dir", "output_dir", "pretrained", "start_from")
TEXT_KEYS = {
    *PATH_KEYS,
    *("_meta_", "channels", "labels", "channel_suffixes", "label_suffix", "subject_pattern", "held_out", "runs"),
}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
WORDS = {"true": True, "false": False, "null": None}


def is_whole(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def is_number(value: Any, least: float = 0, most: float = math.inf) -> bool:
    return type(value) in (int, float) and least <= value <= most and math.isfinite(value)


def is_list(value: Any, fits: Callable[[Any], bool], lengths: tuple[int, ...] = ()) -> bool:
    return isinstance(value, list) and all(map(fits, value)) and (not lengths or len(value) in lengths)


def is_axes(value: Any) -> bool:
    return is_list(value, lambda axis: is_whole(axis, 0) and axis < 3) and len(set(value)) == len(value)


def one_of(*choices: Any) -> tuple[str, Callable]:
    return " or ".join(map(str, choices)), lambda value: value in choices


RULES: dict[tuple[str, ...], tuple[str, Callable]] = {
    ("max_steps", "batch_size", "slices"): ("a whole number above 0", lambda value: is_whole(value, 1)),
    ("seed", "val_interval", "early_stop", "pretrain_steps", "labelled_cases", "max_cases"): (
        "a whole number",
        lambda value: is_whole(value, 0),
    ),
    ("folds",): ("a whole number above 1", lambda value: is_whole(value, 2)),
    ("fold",): ("a fold's number, or all", lambda value: value == "all" or is_whole(value, 0)),
    ("learning_rate", "class_balance", "clip_norm", "memory_gb"): ("a number, 0 or more", is_number),
    ("foreground_share", "frozen_norm_share"): ("a number from 0 to 1", lambda value: is_number(value, 0, 1)),
    ("atoms",): ("a list such as [0,1,2]", lambda value: is_list(value, lambda n: is_whole(n, 0))),
    ("nudges",): ("a list such as [-0.2,0,0.2]", lambda value: is_list(value, lambda n: is_number(n, -10, 10))),
    ("stretch",): ("a number, 1 or more", lambda value: is_number(value, 1)),
    ("overlap",): ("a number from 0 to 0.95", lambda value: is_number(value, 0, 0.95)),
    ("patch_size",): ("a list such as [64,64,64]", lambda value: is_list(value, lambda n: is_whole(n, 1), (2, 3))),
    ("spacing",): ("a list such as [1,1,2.5]", lambda value: is_list(value, lambda n: is_number(n, 1e-6), (3,))),
    ("mirror_axes",): ("a list of different axes, such as [0]", is_axes),
    ("channels", "channel_suffixes", "held_out", "axes", "artifacts"): (
        "a list of names",
        lambda value: isinstance(value, list),
    ),
    ("label_aliases", "patch_sizes"): ("a mapping", lambda value: isinstance(value, dict)),
    ("probabilities", "include_seen", "analyze_masks", "ignore_zeros", "largest_component"): one_of(True, False),
    ("remove_stripes", "sensitivity", "save_scans"): one_of(True, False),
    ("angles",): ("a list of degrees, such as [15,30]", lambda value: is_list(value, lambda n: is_number(n, 0, 360))),
    ("severities",): ("a list of numbers below 2", lambda value: is_list(value, lambda n: is_number(n, 0, 1.99))),
    ("ensemble",): ("true, false or a list of runs", lambda value: isinstance(value, list) or value in (True, False)),
    ("protocol",): one_of("compact", "paper"),
    ("split",): one_of("subject", "paper"),
    ("precision",): one_of("auto", "fp32", "bf16"),
    ("spatial_dims",): one_of(2, 3),
    ("slice_axis",): one_of(0, 1, 2),
}


def defaults(*sections: str) -> Settings:
    return deepcopy({key: value for section in sections for key, value in DEFAULTS[section].items()})


def calling_workflow() -> ConfigWorkflow:
    """MONAI tells a config's ``run`` nothing of the config. Finding mistyped keys and storing a run need all of it."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    raise RuntimeError("Call this as the `run` of a bundle config, with `monai.bundle.run`.")


def entry_point(command: Callable[[Settings, Path], None]) -> Callable[[], None]:
    """Make ``command(given settings, config folder)`` the ``run`` of a config. It exits with a message on a mistake."""

    @functools.wraps(command)
    def run() -> None:
        loggers = [logging.getLogger(name) for name in ("capsule_nets", "capsule_transforms")]
        for logger in loggers:
            if not logger.hasHandlers():
                logger.addHandler(logging.StreamHandler())
        workflow = calling_workflow()
        try:
            with team.joined(), logging_redirect_tqdm(loggers):
                for logger in loggers:
                    logger.setLevel(logging.ERROR if team.rank() else logging.INFO)
                command(deepcopy(workflow.parser.get()), workflow.config_root_path)
        except InputError as error:
            sys.exit(f"Error: {error}")
        except OSError as error:
            sys.exit(f"Error: {error}. Check that path and the free space, and run the same command again.")
        except torch.OutOfMemoryError:
            sys.exit("Error: the device ran out of memory. Lower --batch_size or --patch_size, or set --device cpu.")
        except KeyboardInterrupt:
            print("\nInterrupted. The same command resumes.", file=sys.stderr)
            sys.exit(130)

    return run


def as_meant(value: Any) -> Any:
    """The command line leaves ``false`` a string, and YAML does the same to ``1e-4`` and quoted numbers."""
    if isinstance(value, Mapping):
        return {key: as_meant(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_meant(each) for each in value]
    if isinstance(value, str):
        if NUMBER.fullmatch(value):
            return int(value) if value.isdigit() else float(value)
        return WORDS.get(value.lower(), value)
    return value


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from strings(each)


def listed_data(settings: Settings) -> list[dict]:
    """MONAI's way to give training cases, in place of a folder."""
    return build(parser_for(settings), "train::dataset").data if "train" in settings else []


def settle(given: Settings, known: Settings, config_folder: Path) -> Settings:
    """``given`` over ``known``, checked. A key that nothing reads is a typing mistake."""
    merged = known | {key: value if key in TEXT_KEYS else as_meant(value) for key, value in given.items()}
    referenced = {name for text in strings(merged) for name in re.findall(r"@(\w+)", text)}
    if unknown := sorted(map(str, given.keys() - known.keys() - referenced - RUNNER_KEYS - TRACKING_KEYS)):
        close = difflib.get_close_matches(unknown[0], known, 1)
        remedy = f"Did you mean --{close[0]}?" if close else "Remove it."
        raise InputError(f"There is no setting --{unknown[0]} here. {remedy}")
    if merged["dataset_dir"] is True or not (merged["dataset_dir"] or listed_data(merged)):
        raise InputError("No data was given. Set --dataset_dir.")
    merged["bundle_root"] = merged["bundle_root"] or config_folder.absolute().parent
    ruled = {key: rule for keys, rule in RULES.items() for key in keys}
    every_default = defaults(*DEFAULTS)
    for key in (key for key in merged if key in ruled or key in (*PATH_KEYS, "device")):
        value = merged[key]
        if isinstance(value, str) and value.startswith(("@", "$")):
            value = merged[key] = as_meant(build(ConfigParser(deepcopy(merged)), key))
        if key in PATH_KEYS:  # MONAI rewrites every # as ::.
            merged[key] = None if value in (None, "null") else str(Path(str(value).replace("::", "#")).expanduser())
        elif key == "device":
            merged[key] = value if isinstance(value, int) else str(value)
        elif value is not None or every_default.get(key) is not None:
            if isinstance(value, float) and value.is_integer():
                value = merged[key] = int(value)
            if not ruled[key][1](value):
                raise InputError(f"--{key} is {value!r}. Set it to {ruled[key][0]}.")
    return merged


def parser_for(settings: Settings, **values: Any) -> ConfigParser:
    """Users' names stay out: MONAI would evaluate one that starts with ``$``."""
    config = {key: value for key, value in settings.items() if key in PATH_KEYS or key not in TEXT_KEYS}
    return ConfigParser(deepcopy(config) | values)


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()).rstrip(".")


def build(parser: ConfigParser, key: str) -> Any:
    try:
        return parser.get_parsed_content(key)
    except (RuntimeError, KeyError, ValueError, ImportError) as error:
        raise InputError(f"{key} cannot be built: {root_cause(error)}. Correct that entry or its override.") from error


def spelled_out(parser: ConfigParser, key: str) -> Any:
    """An entry that stands alone: references filled in, and with this package's default arguments written out, so
    that a later release with other defaults builds the same thing."""
    value = parser[key]
    if isinstance(value, str) and re.fullmatch(r"@[\w:]+", value):
        return spelled_out(parser, value[1:])
    if isinstance(value, str) and value.startswith("$") and "@" in value:
        try:
            return json.loads(json.dumps(build(parser, key)))
        except TypeError as error:
            raise InputError(f"{key} cannot be stored with the run. Write it with _target_, not with $.") from error
    if isinstance(value, list):
        return [spelled_out(parser, f"{key}::{index}") for index in range(len(value))]
    if not isinstance(value, dict):
        return value
    entry = {name: spelled_out(parser, f"{key}::{name}") for name in value}
    if str(entry.get("_target_")).startswith("capsule_nets."):
        for name, parameter in inspect.signature(type(build(parser, key))).parameters.items():
            if parameter.default is not parameter.empty:
                entry.setdefault(name, as_meant(parameter.default))
    return entry
