"""What a Decathlon or nnU-Net dataset.json says of a data set."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple

from capsule_transforms.datasets.cases import Case, Layout
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io import files


@dataclass
class DataSet:
    layout: Layout
    labelled: list[Case] = field(default_factory=list)
    unlabelled: list[Case] = field(default_factory=list)
    channels: list[str] | None = None
    labels: dict[int, str] | None = None
    problems: Problems = field(default_factory=Problems)


def parse_labels(labels: Any, source: object) -> dict[int, str]:
    """From value to name, with the background first. nnU-Net writes it from name to value."""
    try:
        pairs = list(labels.items())
        by_value = all(re.fullmatch(r"\s*\d+\s*", str(key)) for key, _ in pairs)
        named = pairs if by_value else [(value, name) for name, value in pairs]
        parsed = {int(str(value).removesuffix(".0")): str(name) for value, name in named}
    except (AttributeError, ValueError) as error:
        raise InputError(f"{source}: give each label one whole number. Regions are not supported.") from error
    names = [name.strip().lower() for name in parsed.values()]
    if any(value != 0 and name == "background" for value, name in zip(parsed, names)):
        raise InputError(f"{source}: the background must have the value 0. Renumber the labels.")
    if "ignore" in names:
        raise InputError(f"{source}: nnU-Net's ignore label is not supported. Use fully labelled cases.")
    if (
        len(set(names)) < len(pairs)
        or not 0 < len(parsed.keys() - {0}) < 256
        or not all(0 <= v < 2**16 for v in parsed)
    ):
        raise InputError(f"{source}: give 1 to 255 labels, each with its own name and its own value up to 65535.")
    return dict(sorted(({0: "background"} | parsed).items()))


def read_description(data: DataSet, path: Path) -> bool:
    """Fill in what dataset.json says, and tell whether it lists the cases."""
    description = files.read_json(path)
    try:
        if "labels" in description:
            data.labels = parse_labels(description["labels"], path)
        channels = description.get("channel_names") or description.get("modality")
        if isinstance(channels, Mapping):
            data.channels = [str(channels[key]) for key in sorted(channels, key=int)]
        elif channels:
            data.channels = [channels] if isinstance(channels, str) else list(map(str, channels))
        if "channel_names" in description:
            data.layout = Layout(numbered_channels=True)
        data.labelled = listed_cases(data, path.parent, description.get("training") or [], labelled=True)
        for name, entry in dict(description.get("dataset") or {}).items():  # nnU-Net's own list.
            images = tuple(located(path.parent, text) for text in entry["images"])
            data.labelled.append(Case(safe_name(Path(name).parts), images, located(path.parent, entry["label"])))
        data.unlabelled = listed_cases(data, path.parent, description.get("test") or [], labelled=False)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a Decathlon or nnU-Net description ({error!r}). "
            'Number the channels from 0, and give each "training" entry an "image" and a "label".'
        ) from error
    data.unlabelled = [case for case in data.unlabelled if case.images[0].parent.exists()]  # Often left unpacked.
    return bool(data.labelled)


def located(root: Path, text: str) -> Path:
    return root / text.strip().replace("\\", "/")


def safe_name(parts: Sequence[str]) -> str:
    """Join the parts of a case's name, so that it cannot lead out of an output folder."""
    return "/".join(part.strip("/.") or "_" for part in parts)


def listed_cases(data: DataSet, root: Path, entries: list, *, labelled: bool) -> list[Case]:
    found = []
    for entry in ({"image": entry} if isinstance(entry, str) else entry for entry in entries):
        images = [located(root, text) for text in ensure_tuple(entry["image"])]
        stem = images[0].with_name(files.base_name(images[0]))
        ending = images[0].name[len(stem.name) :]
        if not images[0].exists() and Path(f"{stem}_0000{ending}").exists():  # nnU-Net v1 lists no channel numbers.
            images = [Path(f"{stem}_{k:04}{ending}") for k in range(len(data.channels or [""]))]
            data.layout = Layout(numbered_channels=True)
        found.append((stem, tuple(images), located(root, entry["label"]) if labelled else None, entry.get("subject")))
    # As many folders join the name as it takes to tell the cases apart.
    stems = {stem for stem, *_ in found}
    depth = next((n for n in range(1, 32) if len({stem.parts[-n:] for stem in stems}) == len(stems)), 1)
    return [
        Case(safe_name(stem.parts[-depth:]), images, label, subject and str(subject))
        for stem, images, label, subject in found
    ]
