"""From the files in a folder to cases: a name each, with the files of its channels."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from capsule_transforms.errors import InputError, Problems
from capsule_transforms.io import files
from capsule_transforms.io.outputs import is_output

logger = logging.getLogger(__name__)
LABEL_FOLDERS = ("labelstr", "labels", "label", "masks", "mask", "segmentations", "labelsts")
LABEL_WORDS = "seg|segs|segmentation|mask|label|labels|gt|dseg"
LABEL_ENDING = re.compile(rf"(?:^|[-_. /])(?:{LABEL_WORDS})$", re.IGNORECASE)
BIDS_PARTS = re.compile(r"^derivatives/[^/]+/|_(?:desc|label|space)-[a-z0-9]+", re.IGNORECASE)
NUMBERED_CHANNEL = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True)
class Case:
    name: str  # Unique in its data set. It may hold subfolders.
    images: tuple[Path, ...]  # One file, or one a channel.
    label: Path | None = None
    subject: str | None = None


@dataclass(frozen=True)
class Layout:
    """How the files of one case are told apart: ``NAME + suffix + extension``."""

    channel_suffixes: Sequence[str] = ()
    label_suffix: str | None = None
    numbered_channels: bool = False  # nnU-Net's NAME_0000, NAME_0001.


def named(root: Path, paths: Iterable[Path]) -> dict[str, list[Path]]:
    by_name = defaultdict(list)
    for path in paths:
        relative = path.relative_to(root) if path != root else Path(root.resolve().name)
        by_name[(relative.parent / (relative.name if path.is_dir() else files.base_name(path))).as_posix()].append(path)
    return dict(by_name)


def group_channels(by_name: dict[str, list[Path]], layout: Layout, problems: Problems) -> list[Case]:
    groups: dict[str, dict[int, list[Path]]] = defaultdict(dict)
    single = {}
    for name, paths in by_name.items():
        matches = [(k, s) for k, s in enumerate(layout.channel_suffixes) if name.lower().endswith(s.lower())]
        numbered = NUMBERED_CHANNEL.fullmatch(name)
        if matches:
            channel, suffix = max(matches, key=lambda match: len(match[1]))
            groups[name[: -len(suffix)]].setdefault(channel, []).extend(paths)
        elif layout.numbered_channels and numbered and f"{numbered[1]}_0000" in by_name:
            groups[numbered[1]][int(numbered[2])] = paths
        else:
            single[name] = paths
    cases = []
    for name, channels in groups.items():
        wanted = layout.channel_suffixes or [f"_{k:04}" for k in range(len(channels))]
        if wrong := [suffix for k, suffix in enumerate(wanted) if len(channels.get(k, ())) != 1]:
            beside = next(iter(channels.values()))[0]
            problems.add(f"{beside} needs exactly one file {Path(name).name}{wrong[0]} beside it. Add or remove one.")
        else:
            cases.append(Case(name, tuple(channels[k][0] for k in range(len(wanted)))))
    for name, paths in single.items():
        is_unique = len(paths) == 1 and name not in groups
        cases += [Case(name if is_unique else name + path.name[len(Path(name).name) :], (path,)) for path in paths]
    return sorted(cases, key=lambda case: case.name)


def volumes_or_pictures(paths: Iterable[Path]) -> list[Path]:
    """Pictures beside volumes are previews."""
    paths = list(paths)
    return [path for path in paths if not files.is_picture(path)] or paths


def label_stem(name: str) -> str | None:
    """Return the start of the name of the scan that a label belongs to, or None if the name is not a label's."""
    return BIDS_PARTS.sub("", name[: match.start()]) if (match := LABEL_ENDING.search(name)) else None


def starts_of(name: str) -> list[str]:
    """List a name up to each of its separators, and whole."""
    return [name[: match.start()] for match in re.finditer(r"^|[-_. /]|$", name)]


def find_inputs(path: Path, layout: Layout, problems: Problems, *, needs_any: bool = True) -> list[Case]:
    """List the scans to segment in a file or folder, without the labels and masks among them."""
    if not path.exists():
        raise InputError(f"{path.absolute()} does not exist. Set --dataset_dir to a scan or a folder of scans.")
    if path.is_file():
        beside = [other for other in files.visible(path.parent) if files.suffix_of(other) == files.suffix_of(path)]
        cases = group_channels(named(path.parent, beside), layout, Problems())
        return [c for c in cases if path in c.images] or group_channels(named(path.parent, [path]), layout, problems)

    found = named(path, (scan for scan in files.find_scans(path) if not is_output(scan, path)))
    starts = {start for name in found if label_stem(name) is None for start in starts_of(name)}
    label_folders = {*LABEL_FOLDERS, "instances", *["derivatives"] * (path / "dataset_description.json").is_file()}

    def is_label(name: str) -> bool:
        folders = Path(name.lower()).parts[: None if found[name][0].is_dir() and found[name][0] != path else -1]
        has_suffix = layout.label_suffix and name.lower().endswith(layout.label_suffix.lower())
        return bool(has_suffix or label_stem(name) in starts or label_folders.intersection(folders))

    if labels := [name for name in found if is_label(name)]:
        logger.info("Leaving out %d label file(s), such as %s.", len(labels), found[labels[0]][0])
    scans = volumes_or_pictures(scan for name in found.keys() - labels for scan in found[name])
    cases = group_channels(named(path, scans), layout, problems)
    if needs_any and not cases and not problems.messages:
        raise InputError(f"{path.absolute()} holds no scans. Set --dataset_dir to a scan or a folder of scans.")
    return cases
