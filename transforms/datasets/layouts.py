"""Finding a labelled data set's cases: in dataset.json, in image and label folders, or by the endings of names."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from capsule_transforms.datasets.cases import (
    BIDS_PARTS,
    LABEL_ENDING,
    LABEL_FOLDERS,
    Case,
    Layout,
    find_inputs,
    group_channels,
    label_stem,
    named,
    starts_of,
    volumes_or_pictures,
)
from capsule_transforms.datasets.description import DataSet, read_description
from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io import files
from capsule_transforms.io.outputs import is_output

logger = logging.getLogger(__name__)
IMAGE_FOLDERS = ("imagestr", "images", "image", "imgs", "img", "scans", "imagests")
# What becomes of an image without a label: a mistake, left out of the scores, or an unlabelled scan to learn from.
WithoutLabel = Literal["refuse", "skip", "keep"]


def require_folder(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path.absolute()} is not a folder. Set --dataset_dir to the folder of your data set.")


def find_data_set(
    root: Path, layout: Layout, *, needs_labels: bool = True, without_label: WithoutLabel = "refuse"
) -> DataSet:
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
            pair_folders(data, images, labels, without_label)
        elif layout.label_suffix:
            pair_by_suffix(data, root)
        elif not pair_by_label_names(data, root) and not needs_labels:
            data.unlabelled = find_inputs(root, data.layout, data.problems)
        if images and labels and "imagests" in entries:
            data.unlabelled = find_inputs(entries["imagests"], data.layout, Problems(), needs_any=False)
    if without_label == "keep" and data.labelled:
        folders = [each for each in (images, entries.get("imagests")) if each and labels]
        add_other_images(data, root, folders)
    if not data.labelled and (needs_labels or not data.unlabelled):
        data.problems.raise_if_any("No usable cases.")
        raise InputError(
            f"{root.absolute()} holds no labelled cases. Set --dataset_dir to a folder with dataset.json, "
            "or with the folders images and labels; or set --label_suffix to the ending of the labels' names."
        )
    for what, keys in (("case", [c.name for c in data.labelled]), ("image", [c.images[0] for c in data.labelled])):
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            data.problems.messages += [
                f"{root} lists the {what} {key} twice. Remove the duplicate." for key in repeated
            ]
            break
    return data


def add_other_images(data: DataSet, root: Path, folders: list[Path]) -> None:
    """Add the other scans in the images' ``folders`` or, with none, those named like a labelled one."""

    def form(case: Case) -> tuple[str, ...]:
        return tuple(re.sub(r"\d+", "0", str(path)) for path in case.images)

    taken = {path for case in data.labelled + data.unlabelled for path in case.images}
    forms = set(map(form, data.labelled))
    for folder in dict.fromkeys(folders or [root]):
        for case in find_inputs(folder, data.layout, Problems(), needs_any=False):
            if taken.isdisjoint(case.images) and (folders or form(case) in forms):
                data.unlabelled.append(case)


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


def scans_in(folder: Path) -> dict[str, list[Path]]:
    return named(folder, volumes_or_pictures(files.find_scans(folder)))


def suffix_hint(images: Collection[str], labels: Collection[str]) -> str:
    """Suggest the options that would pair the names, where all on one side have an ending that the others lack."""

    def endings(names: Collection[str]) -> list[str]:
        shared = os.path.commonprefix([name[::-1] for name in names])[::-1]
        return ["", *(shared[match.start() :] for match in re.finditer(r"[-_. ]", shared))]

    for ours in endings(images):
        stems = {name.removesuffix(ours) for name in images}
        for theirs in endings(labels):
            if (ours or theirs) and stems == {name.removesuffix(theirs) for name in labels}:
                options = [f"--label_suffix={theirs}"] * bool(theirs) + [f"--channel_suffixes=\"['{ours}']\""] * bool(
                    ours
                )
                return f"The names would pair with {' '.join(options)}"
    return ""


def pair_folders(data: DataSet, images: Path, labels: Path, without_label: WithoutLabel) -> None:
    image_names, label_names = scans_in(images), scans_in(labels)
    if suffix := data.layout.label_suffix:
        label_names = {name.removesuffix(suffix): paths for name, paths in label_names.items()}
    numbered = any(name.endswith("_0000") and name[:-5] in label_names for name in image_names)
    data.layout = Layout(data.layout.channel_suffixes, suffix, numbered)
    cases = group_channels(image_names, data.layout, data.problems)
    for case in cases:
        if (folder := labels / case.name).is_dir() and case.name not in label_names:  # A file for each structure.
            label_names = {name: paths for name, paths in label_names.items() if paths[0].parent != folder}
            label_names[case.name] = [folder]
    without = attach_labels(data, cases, label_names)
    if not data.labelled and (hint := suffix_hint([case.name for case in cases], label_names)):
        raise InputError(f"No label in {labels} has the name of an image. {hint}")
    if without and without_label == "skip":
        logger.warning("Not scoring %d image(s) with no label, such as %s.", len(without), without[0].images[0])
    for case in without if without_label == "refuse" else ():
        remedy = "Add one, move the scan to imagesTs, or learn from it with ss_3dcapsnet"
        data.problems.add(f"{case.images[0]} has no label in {labels}. {remedy}.")


def pair_by_suffix(data: DataSet, root: Path) -> None:
    suffix, by_name = (data.layout.label_suffix or "").lower(), scans_in(root)
    labels: dict[str, list[Path]] = defaultdict(list)
    for name in [name for name in by_name if name.lower().endswith(suffix)]:
        stem = name[: -len(suffix)]
        labels[BIDS_PARTS.sub("", stem) if stem.startswith("derivatives/") else stem] += by_name.pop(name)
    data.unlabelled = attach_labels(data, group_channels(by_name, data.layout, data.problems), labels)


def pair_by_label_names(data: DataSet, root: Path) -> bool:
    """Pair each file that is named like a label with the scans whose names start as its own, and tell if any did.

    This reads BIDS, BraTS, KiTS and ACDC as they come. Several scans for one label are its channels.
    """
    by_name = {name: paths for name, paths in scans_in(root).items() if not is_output(paths[0], root)}
    labels: dict[str, set[Path]] = defaultdict(set)
    scans: dict[str, list[str]] = defaultdict(list)
    for name, paths in by_name.items():
        if (folder := Path(name).parent).name.lower() in LABEL_FOLDERS and folder.parent.name:
            labels[folder.parent.as_posix()].add(paths[0].parent)  # A file for each structure.
        elif (stem := label_stem(name)) is not None:
            labels[stem].update(paths)
        elif folder.name != "instances":
            for start in starts_of(name):
                scans[start].append(name)
    endings = {
        stem: ("",) if stem in by_name else tuple(sorted(name[len(stem) :] for name in scans[stem])) for stem in labels
    }
    if not any(stem and each for stem, each in endings.items()):
        return False
    usual = Counter(each for each in endings.values() if each).most_common(1)[0][0]
    for stem, (label, *others) in sorted((stem, sorted(paths)) for stem, paths in labels.items()):
        if others:
            data.problems.add(f"{label} and {others[0]} are both labels of {stem}. Choose with --label_suffix.")
        elif missing := [stem + ending for ending in usual if len(by_name.get(stem + ending, ())) != 1]:
            data.problems.add(f"{label} needs exactly one image {missing[0]}. Add it, or remove the label.")
        else:
            data.labelled.append(Case(stem, tuple(by_name[stem + ending][0] for ending in usual), label))
    if len(usual) > 1:
        data.layout = Layout(list(usual))
        logger.info("The channels are the files that end in %s.", ", ".join(usual))
    return True
