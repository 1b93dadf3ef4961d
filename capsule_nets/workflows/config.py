"""From config files and options to the typed settings of a command. Whatever nothing would read is refused."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import yaml
from monai.bundle import ConfigParser
from pydantic import ValidationError

from capsule_nets.runs.components import Config, build
from capsule_nets.runs.stored import bundles_folder, find_model
from capsule_nets.settings import PATH_KEYS, TEXT_KEYS, Settings, is_json
from capsule_transforms.errors import InputError

RUNNER_KEYS = {"initialize", "run", "finalize", "_comment"}
ADDED_KEYS = {"_meta_", "tracking_uri", "experiment_name", "run_name", "save_execute_config", "is_not_rank0"}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
WORDS = {"true": True, "false": False, "null": None}


@dataclass
class Given:
    """The merged entries of a command's configs and options, and the folder of its first config."""

    entries: Config
    folder: Path


def read_config(path: Path) -> Config:
    try:
        return dict(ConfigParser.load_config_file(path) or {})
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{path} is no YAML or JSON config: {' '.join(str(error).split())}") from error


def from_bundle(bundle: str | PathLike, config: str | None, recipe: Sequence[str | PathLike], options: Config) -> Given:
    """Read a bundle's ``config``, then each overlay in ``recipe``, then the options."""
    root = find_model(bundle)
    if not (folder := root / "configs").is_dir():
        names = ", ".join(sorted(path.parent.name for path in bundles_folder().glob("*/configs")))
        raise InputError(f"{root.absolute()} holds no trained model or bundle. Name a run's folder, or one of {names}.")
    paths = [folder / config] if config else []
    for name in recipe:
        places = Path(name), folder / f"{name}.yaml", bundles_folder() / f"datasets/{name}.yaml"
        if not (path := next((each for each in places if each.is_file()), None)):
            raise InputError(f"There is no overlay {name}. Name a file, or one in {folder}, such as best.")
        paths.append(path)
    parser = ConfigParser({"_meta_": read_config(folder / "metadata.json"), "bundle_root": root})
    for entries in [*map(read_config, paths), options]:
        for key, value in entries.items():
            try:
                if str(key).startswith("+"):  # MONAI's way to extend a list or a mapping.
                    key, value = (
                        key[1:],
                        parser[key[1:]] | value if isinstance(value, dict) else parser[key[1:]] + value,
                    )
                if value is not None or key != "bundle_root":
                    parser[key] = value
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise InputError(f"There is no entry for --{key} to change. Check its spelling.") from error
    return Given(parser.get(), folder)


def as_meant(value: Any) -> Any:
    """Read words and numbers. The command line leaves ``false`` a string, and YAML does the same to ``1e-4``."""
    if isinstance(value, Mapping):
        return {key: as_meant(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_meant(each) for each in value]
    if isinstance(value, str):
        if NUMBER.fullmatch(value):
            return int(value) if value.isdigit() else float(value)
        return WORDS.get(value.lower(), value)
    return value


def as_text(value: Any) -> Any:
    """Read users' own words, which may look like numbers, or have the space with which a run's config escapes them."""
    if isinstance(value, Mapping):
        return {str(key): as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(each) for each in value]
    return value if value is None or isinstance(value, bool) else re.sub(r"^ (?=[$@%])", "", str(value))


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from strings(each)


def description_of(kind: type[Settings], key: str) -> str | None:
    field = kind.model_fields[key]
    parts = (part for member in get_args(field.annotation) for part in getattr(member, "__metadata__", ()))
    return field.description or next(filter(None, (getattr(part, "description", None) for part in parts)), None)


def refusal(kind: type[Settings], error: ValidationError, values: Config) -> InputError:
    problem = error.errors()[0]
    key, place = str(problem["loc"][0]), "::".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return InputError(f"The config sets no {place}. Put a bundle's train.yaml first in --config_file.")
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, kind.model_fields.keys() - {key}, 1) if place == key else []
        return InputError(
            f"There is no setting --{place} here. {f'Did you mean --{close[0]}?' if close else 'Remove it.'}"
        )
    if description := description_of(kind, key):
        return InputError(f"--{key} is {' '.join(repr(values[key]).split())[:80]}. Set it to {description}.")
    return InputError(f"--{place} is {problem['input']!r}. {problem['msg']}.")


def validate[Kind: Settings](kind: type[Kind], given: Given) -> Kind:
    fields = kind.model_fields.keys() - {"variables", "runner"}
    entries = {str(key): value for key, value in given.entries.items() if key not in RUNNER_KEYS}
    entries["bundle_root"] = entries.get("bundle_root") or given.folder.absolute().parent
    runner = {key: entries.pop(key) for key in ADDED_KEYS & entries.keys()}
    text = {key: as_text(entries.pop(key)) for key in entries.keys() & TEXT_KEYS}
    values = {key: value if key in PATH_KEYS else as_meant(value) for key, value in entries.items()}
    referenced = {name for each in strings(values) for name in re.findall(r"@(\w+)", each)} - {"plan"} | {"imports"}
    variables = {key: values.pop(key) for key in referenced & values.keys() - fields}
    context = ConfigParser(
        {key: str(value) if isinstance(value, Path) else value for key, value in values.items()} | variables
    )
    for key, value in values.items():
        is_component = key in fields and "_target_" in (description_of(kind, key) or "")
        if isinstance(value, str) and value.startswith(("@", "$")) and not is_component:
            value = build(context, key) if key in PATH_KEYS else as_meant(build(context, key))
        if key in PATH_KEYS:
            value = None if value in (None, "null") else value if value is True else Path(str(value)).expanduser()
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        elif key == "device" and not isinstance(value, int):
            value = str(value)
        elif key != "train" and not is_json(value):
            raise InputError(f"--{key} holds an object, which cannot be stored with the run. Write it with _target_.")
        values[key] = value
    if objects := [key for key, value in variables.items() if not is_json(value)]:
        raise InputError(
            f"--{objects[0]} holds an object, which cannot be stored with the run. Write it with _target_."
        )
    try:
        return kind.model_validate(values | text | {"variables": variables, "runner": runner})
    except ValidationError as error:
        raise refusal(kind, error, values | text) from error
