"""What a model expects of its input, decided from the training cases and stored with the weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from capsule_transforms.errors import InputError
from capsule_transforms.files import is_picture, read_json, write_json
from capsule_transforms.inputs import Layout
from capsule_transforms.labels import class_indices
from capsule_transforms.survey import Facts

PATCH_VOXELS, PATCH_PIXELS, PATCH_STEP = 64**3, 128**2, 16


@dataclass(frozen=True)
class Plan:
    """Sizes are along R, A and S."""

    channels: list[str]
    labels: dict[int, str]  # In the order of the network's outputs.
    label_aliases: dict[int, int]
    layout: Layout
    analyze_suffix: str | None  # Masks are also written as Analyze, under this suffix.
    spacing: list[float]
    patch_size: list[int]  # 1 along the slice axis.
    slice_axis: int | None  # None for a 3D network.
    slices: int  # Adjacent slices that a 2D network takes as channels.
    windows: list[list[float] | None]  # For a CT channel: low, high, mean, deviation. Others are z-scored by scan.
    pictures: bool = False  # PNG and its kin have neither spacing nor orientation, so they do not mix with scans.
    ignore_zeros: bool = False  # Zeros are outside the scan: not part of its z-score, and 0 afterwards.
    remove_stripes: bool = False
    mirror_axes: Sequence[int] = ()  # Training mirrors along these at random, and inference averages over them.
    largest_component: bool = False  # Of the foreground, only the largest connected piece is kept.

    @property
    def in_channels(self) -> int:
        return len(self.channels) * self.slices

    @property
    def values(self) -> np.ndarray:
        """The label value of each class index."""
        return np.array(list(self.labels), np.uint8 if max(self.labels) < 256 else np.uint16)

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Plan":
        stored = read_json(path)
        numbered = {key: {int(k): v for k, v in stored[key].items()} for key in ("labels", "label_aliases")}
        return cls(**stored | numbered | {"layout": Layout(**stored["layout"])})


def make_plan(
    facts: Sequence[Facts],
    *,
    channels: list[str],
    labels: dict[int, str],
    label_aliases: dict[int, int],
    layout: Layout,
    analyze_suffix: str | None = None,
    spatial_dims: int = 3,
    slices: int = 1,
    slice_axis: int | None = None,
    spacing: Sequence[float] | None = None,
    patch_size: Sequence[int] | None = None,
    **choices: Any,
) -> Plan:
    """``choices`` are fields of the plan that do not depend on the data."""
    target = np.median([each.spacing for each in facts], 0) if spacing is None else np.array(spacing, float)
    target = np.array([float(f"{size:.6g}") for size in target])  # So that header rounding changes no plan.
    shape = np.median([np.where(np.equal(f.shape, 1), 1, f.shape * f.spacing / target) for f in facts], 0).round()
    if spatial_dims == 3:
        slice_axis, slices = None, 1
    else:
        if slice_axis is None:
            thick = target >= 0.8 * target.max()  # Axial, unless another axis is clearly the coarsest.
            slice_axis = int(np.flatnonzero(shape == 1 if 1 in shape else thick)[-1])
        slices = 1 if shape[slice_axis] == 1 else slices
    patch = list(patch_size or fit_patch(shape, target, slice_axis))
    if slice_axis is not None:
        patch[slice_axis : slice_axis + len(patch) - 2] = [1]
    if len(patch) != 3:
        raise InputError(f"--patch_size {patch_size} has too few axes for a 3D network. Give three sizes.")
    pictures = 2 * sum(is_picture(each.case.images[0]) for each in facts) > len(facts)
    windows = [ct_window(facts, k) if name.strip().upper() == "CT" else None for k, name in enumerate(channels)]
    return Plan(
        channels,
        labels,
        label_aliases,
        layout,
        analyze_suffix,
        target.tolist(),
        patch,
        slice_axis,
        slices,
        windows,
        pictures,
        **choices,
    )


def fit_patch(shape: np.ndarray, spacing: np.ndarray, slice_axis: int | None) -> list[int]:
    """The median scan in steps of 16, cut down along its longest side in millimetres until a laptop can train on it."""
    patch = np.maximum(shape // PATCH_STEP, 1).astype(int) * PATCH_STEP
    if slice_axis is not None:
        patch[slice_axis] = 1
    while math.prod(patch) > (PATCH_VOXELS if slice_axis is None else PATCH_PIXELS):
        patch[np.argmax(patch * spacing * (patch > PATCH_STEP))] -= PATCH_STEP
    longest = np.argmax(shape * (patch > 1))
    if patch.max() == PATCH_STEP:  # After four halvings, a U-Net still needs two voxels to normalise.
        patch[longest] *= 2
    return patch.tolist()


def ct_window(facts: Sequence[Facts], channel: int) -> list[float]:
    """Hounsfield units mean the same in every scan, so all are clipped and scaled alike, by the foreground."""
    with_foreground = [each for each in facts if len(each.counts) > 1]
    samples = np.concatenate([each.intensities[channel] for each in with_foreground or facts]).astype(float)
    samples = samples[np.isfinite(samples)]
    low, high = np.percentile(samples, [0.5, 99.5])
    # Room beyond the foreground's range keeps its edge visible, even where it is all of one density.
    room = max(0.5 * (high - low), 50.0)
    return [low - room, high + room, samples.mean(), max(samples.clip(low, high).std(), room / 2)]


def class_weights(facts: Sequence[Facts], labels: Mapping[int, str], aliases: Mapping[int, int], power: float) -> list:
    """One over each class's share of the voxels, to the ``power``, with a mean of 1."""
    counts = np.zeros(len(labels))
    for each in facts:
        if each.case.label:
            indices = class_indices(each.case.label, each.counts, labels, aliases)
            counts[[indices[value] for value in each.counts]] += list(each.counts.values())
    weights = np.where(counts > 0, counts, max(counts.max(), 1)) ** -power
    return (weights / weights.mean()).tolist()
