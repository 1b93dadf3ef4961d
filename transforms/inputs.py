"""From the files in a folder to cases: a name each, with the files of its channels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from capsule_transforms import files
from capsule_transforms.errors import InputError, Problems

LABEL_FOLDERS = ("labelstr", "labels", "label", "masks", "mask", "segmentations", "labelsts")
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


def find_inputs(
    path: Path, layout: Layout, problems: Problems, *, skip: Path | None = None, needs_any: bool = True
) -> list[Case]:
    """The scans to segment in a file or folder, without the labels and masks among them, or anything in ``skip``."""
    if not path.exists():
        raise InputError(f"{path.absolute()} does not exist. Set --dataset_dir to a scan or a folder of scans.")
    if path.is_file():
        beside = [other for other in files.visible(path.parent) if files.suffix_of(other) == files.suffix_of(path)]
        cases = group_channels(named(path.parent, beside), layout, Problems())
        return [c for c in cases if path in c.images] or group_channels(named(path.parent, [path]), layout, problems)

    def is_excluded(scan: Path) -> bool:
        folders = scan.relative_to(path).parts[: None if scan.is_dir() else -1]
        in_output = skip is not None and scan.resolve().is_relative_to(skip.resolve())
        is_labelled_so = layout.label_suffix and files.base_name(scan).lower().endswith(layout.label_suffix.lower())
        return bool(is_labelled_so or in_output or any(folder.lower() in LABEL_FOLDERS for folder in folders))

    if skip and path.resolve().is_relative_to(skip.resolve()):
        skip = None
    by_name = named(path, volumes_or_pictures(scan for scan in files.find_scans(path) if not is_excluded(scan)))
    cases = group_channels(by_name, layout, problems)
    sources = {case.name for case in cases}
    cases = [c for c in cases if (source := re.sub(r"_(seg|prob)$", "", c.name)) == c.name or source not in sources]
    if needs_any and not cases and not problems.messages:
        raise InputError(f"{path.absolute()} holds no scans. Set --dataset_dir to a scan or a folder of scans.")
    return cases
