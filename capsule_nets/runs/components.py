"""Building the entries of a config, and writing them out so that they stand alone."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser

from capsule_transforms.errors import InputError

Config = dict[str, Any]
PIPELINE = Path(__file__).with_name("pipeline.yaml")
MODEL_KEYS = ("network_def", "preprocessing", "inferer", "postprocessing")  # What segmenting builds.


def shared_pipeline() -> Config:
    """Return the part of train.yaml that all bundles share."""
    return yaml.safe_load(PIPELINE.read_bytes())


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
    """Write out an entry's references and this package's default arguments, and drop its disabled parts.

    A later release with other defaults then builds the same thing.
    """
    value = parser[key]
    if value in ("@overlap", "@bundle_root"):  # They stay options at inference.
        return value
    if isinstance(value, str) and re.fullmatch(r"@[\w:]+", value):
        return spelled_out(parser, value[1:])
    if isinstance(value, str) and value.startswith("$") and "@" in value:
        try:
            return json.loads(json.dumps(build(parser, key)))
        except TypeError as error:
            raise InputError(f"{key} cannot be stored with the run. Write it with _target_, not with $.") from error
    if isinstance(value, list):
        parts = [spelled_out(parser, f"{key}::{index}") for index in range(len(value))]
        return [part for part, given in zip(parts, value) if part is not None or not isinstance(given, dict)]
    if not isinstance(value, dict):
        return value
    if "_disabled_" in value and build(parser, f"{key}::_disabled_"):
        return None
    entry = {name: spelled_out(parser, f"{key}::{name}") for name in value if name != "_disabled_"}
    if str(entry.get("_target_")).startswith(("capsule_nets.", "capsule_transforms.")):
        for name, parameter in inspect.signature(type(build(parser, key))).parameters.items():
            if parameter.default is not parameter.empty:
                entry.setdefault(name, json.loads(json.dumps(parameter.default)))
    return entry
