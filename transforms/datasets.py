"""Labelled data sets: Decathlon, nnU-Net, image and label folders, or files told apart by suffix."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from capsule_transforms import files
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.inputs import (
    LABEL_FOLDERS,
    Case,
    Layout,
    find_inputs,
    group_channels,
    named,
    volumes_or_pictures,
)

IMAGE_FOLDERS = ("imagestr", "images", "image", "imgs", "img", "scans", "imagests")
LABEL_ENDING = re.compile(r"[-_. ](seg|segmentation|mask|label|labels|gt)$", re.IGNORECASE)


@dataclass
class DataSet:
    layout: Layout
    labelled: list[Case] = field(default_factory=list)
    unlabelled: list[Case] = field(default_factory=list)
    channels: list[str] | None = None
    labels: dict[int, str] | None = None
    problems: Problems = field(default_factory=Problems)


def require_folder(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path.absolute()} is not a folder. Set --dataset_dir to the folder of your data set.")


def find_data_set(root: Path, layout: Layout, *, needs_labels: bool = True) -> DataSet:
    """Problems with single cases are kept in ``problems``, to be listed with those found by reading the files."""
    require_folder(root)
    entries = {path.name.lower(): path for path in files.visible(root)}
    images, labels = (
        next((entries[name] for name in names if name in entries and entries[name].is_dir()), None)
        for names in (IMAGE_FOLDERS, LABEL_FOLDERS)
    )
    data, listed = DataSet(layout), False
    if "dataset.json" in entries:
        listed = read_description(data, entries["dataset.json"])
    if not listed:
        if images and labels:
            pair_folders(data, images, labels)
        elif layout.label_suffix:
            pair_by_suffix(data, root)
        elif not needs_labels:
            data.unlabelled = find_inputs(root, data.layout, data.problems)
        if images and labels and "imagests" in entries:
            data.unlabelled = find_inputs(entries["imagests"], data.layout, Problems(), needs_any=False)
    if not data.labelled and (needs_labels or not data.unlabelled):
        data.problems.raise_if_any("No usable cases.")
        raise InputError(
            f"{root.absolute()} holds no labelled cases. Set --dataset_dir to a folder with dataset.json, "
            "or with the folders images and labels."
        )
    for what, keys in (("case", [c.name for c in data.labelled]), ("image", [c.images[0] for c in data.labelled])):
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            data.problems.messages += [
                f"{root} lists the {what} {key} twice. Remove the duplicate." for key in repeated
            ]
            break
    return data


def parse_labels(labels: Any, source: object) -> dict[int, str]:
    """From value to name, with the background first. nnU-Net writes it from name to value."""
    try:
        pairs = list(labels.items())
        by_value = all(re.fullmatch(r"\s*\d+\s*", str(key)) for key, _ in pairs)
        parsed = {int(str(key if by_value else value)): str(value if by_value else key) for key, value in pairs}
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


def listed_cases(data: DataSet, root: Path, entries: list, *, labelled: bool) -> list[Case]:
    def located(text: str) -> Path:
        return root / text.strip().replace("\\", "/")

    found = []
    for entry in ({"image": entry} if isinstance(entry, str) else entry for entry in entries):
        images = [located(text) for text in ([entry["image"]] if isinstance(entry["image"], str) else entry["image"])]
        stem = images[0].with_name(files.base_name(images[0]))
        ending = images[0].name[len(stem.name) :]
        if not images[0].exists() and Path(f"{stem}_0000{ending}").exists():  # nnU-Net v1 lists no channel numbers.
            images = [Path(f"{stem}_{k:04}{ending}") for k in range(len(data.channels or [""]))]
            data.layout = Layout(numbered_channels=True)
        found.append((stem, tuple(images), located(entry["label"]) if labelled else None, entry.get("subject")))
    # As many folders join the name as it takes to tell the cases apart.
    stems = {stem for stem, *_ in found}
    depth = next((n for n in range(1, 32) if len({stem.parts[-n:] for stem in stems}) == len(stems)), 1)
    return [
        Case("/".join(part.strip("/.") or "_" for part in stem.parts[-depth:]), images, label, subject and str(subject))
        for stem, images, label, subject in found
    ]


def attach_labels(data: DataSet, cases: list[Case], labels: dict[str, list[Path]]) -> list[Case]:
    """Pair by name, never by order. Returns the cases that have no label."""
    names = Counter(case.name.casefold() for case in cases)
    exact = {case.name for case in cases}
    by_case: dict[str, list[Path]] = defaultdict(list)
    for name, paths in labels.items():
        short = name if name.casefold() in names else LABEL_ENDING.sub("", name)
        if short.casefold() not in names:
            data.problems.add(f"{paths[0]} has no one image of the same name. Add or rename the image, or remove it.")
        by_case[short if names[short.casefold()] > 1 and short in exact else short.casefold()] += paths
    without = []
    for case in cases:
        found = by_case[case.name if names[case.name.casefold()] > 1 else case.name.casefold()]
        if len(found) > 1:
            data.problems.add(f"{case.images[0]} has two labels, {found[0]} and {found[1]}. Remove the duplicate.")
        elif found:
            data.labelled.append(Case(case.name, case.images, found[0]))
        else:
            without.append(case)
    return without


def pair_folders(data: DataSet, images: Path, labels: Path) -> None:
    image_names, label_names = (named(f, volumes_or_pictures(files.find_scans(f))) for f in (images, labels))
    if suffix := data.layout.label_suffix:
        label_names = {name.removesuffix(suffix): paths for name, paths in label_names.items()}
    numbered = any(name.endswith("_0000") and name[:-5] in label_names for name in image_names)
    data.layout = Layout(data.layout.channel_suffixes, suffix, numbered)
    for case in attach_labels(data, group_channels(image_names, data.layout, data.problems), label_names):
        data.problems.add(f"{case.images[0]} has no label in {labels}. Add one, or move the scan to imagesTs.")


def pair_by_suffix(data: DataSet, root: Path) -> None:
    suffix = (data.layout.label_suffix or "").lower()
    by_name = named(root, volumes_or_pictures(files.find_scans(root)))
    labels = {name[: -len(suffix)]: by_name.pop(name) for name in list(by_name) if name.lower().endswith(suffix)}
    data.unlabelled = attach_labels(data, group_channels(by_name, data.layout, data.problems), labels)
