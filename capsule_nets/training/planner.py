"""From the fingerprints of the training cases to a plan. docs/plan.md explains each rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from capsule_nets.runs.plan import Plan
from capsule_nets.settings import TrainSettings
from capsule_nets.training import grid_rules, intensity_rules, label_rules
from capsule_nets.training.label_rules import Anatomy
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.errors import InputError
from capsule_transforms.io.files import is_picture
from capsule_transforms.io.labels import class_indices
from capsule_transforms.io.scans import thick_axis
from capsule_transforms.preprocessing.familiarity import LONGER, sizes

BATCH_PIXELS = 8 * 96**2
STEPS = {3: 1300, 2: 1800}  # By the network's dimensions, for one class whose region fits one batch.
LOCATOR_STEPS = 325
USUAL_CASES = 60
FRAME_ROOM = 1.12  # Times the longest side of the median scan.
MOST_MIRRORED_VOXELS, MOST_RESCALED_VOXELS = 2**23, 2**20
ARTIFACT_SHARES = {
    "MRI": {"shading": 0.08, "motion": 0.04, "gibbs": 0.02, "ghosting": 0.02, "noise": 0.04},
    "CT": {"noise": 0.1},
    "picture": {"shading": 0.05, "noise": 0.05},
    "colour": {"shading": 0.05, "noise": 0.05},
}
# What a fine-tuning plans afresh if its classes are not the old ones.
ABOUT_CLASSES = ("mirror_axes", "largest_component")


@dataclass
class Planner:
    """Takes each decision from the settings, else from the run that is fine-tuned, else from its rule.

    Args:
        meaning: the plan's fields that say what the channels and labels are.
        follows_dims: whether the config's network can be built in 2D and in 3D.
    """

    cases: Sequence[Fingerprint]
    meaning: dict[str, Any]
    settings: TrainSettings
    follows_dims: bool = True
    start: Plan | None = None
    chosen: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        cases = self.cases if self.settings.planner else []
        self.anatomy = Anatomy.of(cases, self.meaning["labels"], self.meaning["label_aliases"])
        self.native = np.median([each.spacing for each in self.cases], 0)
        self.is_flat = np.median([each.shape for each in self.cases], 0) == 1
        self.extent = np.median([each.extent for each in self.cases], 0)
        self.has_same_classes = bool(self.start and self.start.labels == self.meaning["labels"])

    def decide(self, key: str, value: Any, reason: str = "", *, inherits: bool = True) -> Any:
        if (given := getattr(self.settings, key, None)) is not None:
            value, reason = given, "it was set"
        elif self.start and inherits and (self.has_same_classes or key not in ABOUT_CLASSES):
            value, reason = getattr(self.start, key), reason and "as in the run that is fine-tuned"
        self.chosen[key] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if reason:
            self.reasons[key] = reason
        return self.chosen[key]

    def plan(self) -> Plan:
        self.plan_intensities()
        self.plan_dimensions()
        self.plan_grid()
        self.plan_frame()
        self.plan_network_and_steps()
        self.plan_augmentation()
        self.describe_cases()
        del self.chosen["spatial_dims"]
        return Plan(**self.meaning, **self.chosen, reasons=self.reasons)

    def plan_intensities(self) -> None:
        channels, is_planned = self.meaning["channels"], self.settings.planner
        pictures = self.decide(
            "pictures", 2 * sum(is_picture(each.case.images[0]) for each in self.cases) > len(self.cases)
        )
        is_ct = [intensity_rules.is_ct(self.cases, k, name) for k, name in enumerate(channels)]
        windows = [intensity_rules.window(self.cases, k, name, is_ct[k]) for k, name in enumerate(channels)]
        kinds = (
            "a CT window" if ct else "one scale for all" if each else "z-scores" for ct, each in zip(is_ct, windows)
        )
        self.decide("windows", windows, ", ".join(f"{name}: {kind}" for name, kind in zip(channels, kinds)))
        self.is_ct = [ct and bool(each) for ct, each in zip(is_ct, self.chosen["windows"])]
        kind = ("colour" if len(channels) == 3 else "picture") if pictures else "CT" if any(is_ct) else "MRI"
        self.decide("modality", kind, inherits=False)
        has_no_zeros = np.median([each.zero_fraction for each in self.cases]) < 1e-3
        self.decide("ignore_zeros", bool(is_planned and has_no_zeros and not pictures))
        self.decide("air", 0.1 * is_planned)
        self.decide("remove_stripes", is_planned and kind == "MRI")
        self.decide("antialias", is_planned)

    def plan_dimensions(self) -> None:
        self.target, self.target_reason = grid_rules.working_spacing(self.native, self.is_flat, self.anatomy)
        axis = thick_axis(np.array(self.settings.spacing or self.target), self.is_flat)
        if axis is None or not self.follows_dims:
            dims = self.decide("spatial_dims", 3, "the voxels are about as deep as they are wide" * (axis is None))
        else:
            dims = self.decide("spatial_dims", 2, "pictures" if self.is_flat.any() else "the slices are thick")
        coarsest = int(
            np.flatnonzero(self.is_flat if self.is_flat.any() else self.native >= 0.8 * self.native.max())[-1]
        )
        self.axis = None if dims == 3 else self.decide("slice_axis", coarsest)
        if dims == 3 and (self.settings.slice_axis is not None or (self.settings.slices or 1) > 1):
            raise InputError("--slices and --slice_axis are for a 2D network. Set --spatial_dims 2, or leave them out.")
        self.is_thick = self.axis is not None and self.axis == axis
        self.chosen["slice_axis"] = self.axis
        self.decide("slices", 5)
        if self.axis is None or self.is_flat[self.axis]:
            self.chosen["slices"] = 1
        self.decide("keep_axis", self.axis if self.is_thick or not self.settings.planner else None)

    def plan_grid(self) -> None:
        settings, axis = self.settings, self.axis
        if self.is_thick:
            self.target[axis] = self.native[axis]
        spacing = np.array(self.decide("spacing", [float(f"{each:.6g}") for each in self.target], self.target_reason))
        self.shape = np.where(self.is_flat, 1, np.maximum(self.extent / spacing, 1)).round()
        zoom, reason = grid_rules.locator_zoom(self.shape, spacing, axis, self.anatomy, is_forced=bool(settings.locate))
        self.decide("locator_zoom", zoom, reason, inherits=settings.locate is None and self.has_same_classes)
        if settings.locate is False:
            self.chosen["locator_zoom"], self.reasons["locator_zoom"] = None, "it was set"
        self.locates = bool(self.chosen["locator_zoom"])
        self.region = grid_rules.region(self.shape, spacing, self.anatomy) if self.locates else self.shape
        self.chosen["margin"] = grid_rules.margin(axis, self.is_thick)
        if settings.planner:
            patch = grid_rules.fit_patch(self.region, spacing, axis, grows=self.locates)
        else:
            patch = grid_rules.plain_patch(self.shape, spacing, axis)
        reason = f"the {'structures span' if self.locates else 'median scan has'} {sizes(self.region)} voxels"
        if for_protocol := settings.patch_sizes.get(settings.protocol):
            patch, reason = for_protocol, "the data set's overlay sets it"
        patch = self.chosen["patch_size"] = list(self.decide("patch_size", patch, reason))
        if axis is not None:
            patch[axis : axis + len(patch) - 2] = [1]
        if len(patch) != 3:
            raise InputError(f"--patch_size {patch} has too few axes for a 3D network. Give three sizes.")
        self.decide("stretch", 2.0 if settings.planner else 1.5)
        # Where a scan takes many windows, larger ones waste less on their overlap.
        is_tiled = (self.shape > 4 * np.array(patch)) & (np.arange(3) != axis) & (settings.planner and not self.locates)
        self.chosen["window_size"] = np.where(is_tiled, np.multiply(patch, 2), patch).tolist()
        self.decide("foreground_share", 0.92 if self.locates else 0.5, inherits=False)

    def plan_frame(self) -> None:
        side, inferer = round(FRAME_ROOM * float(self.extent.max()), 1), self.settings.inferer
        earlier = self.start.frame_side if self.start and self.has_same_classes else None
        keeps = bool(earlier and 1 / LONGER < side / earlier < LONGER)
        choice: tuple[float | None, str] = (
            (earlier, "as in the run that is fine-tuned") if keeps else (side, "it was set")
        )
        if not (keeps if self.settings.orient is None else self.settings.orient):
            choice = None, "scans are taken to lie as these do; see --orient"
        elif not (isinstance(inferer, dict) and inferer.get("orienter")):
            choice = None, "the config's inferer has no orienter"
        elif thick_axis(self.native, self.is_flat) is not None:
            choice = None, "thick slices and pictures cannot be turned out of their plane"
        elif not keeps and len(self.cases) < label_rules.FEWEST_CASES:
            choice = None, f"it takes {label_rules.FEWEST_CASES} cases to learn the frame"
        self.chosen["frame_side"], self.reasons["frame_side"] = choice

    def plan_network_and_steps(self) -> None:
        patch = [size for axis, size in enumerate(self.chosen["patch_size"]) if axis != self.axis]
        classes, dims = len(self.meaning["labels"]) - 1, len(patch)
        self.decide("depth", 4 if min(patch) >= 64 else 3, f"the patch's shortest side has {min(patch)} voxels")
        self.decide("width", 32 if classes > 8 else 16, f"{classes} class{'es' * (classes > 1)}")
        batch = 2 if dims == 3 else int(np.clip(BATCH_PIXELS // math.prod(patch), 2, 16))
        batch_voxels = math.prod(patch) * self.decide("batch_size", batch, inherits=False)
        batches = max(self.region.prod() / batch_voxels, 1) if dims == 3 else 1
        work = min(float(classes * batches) ** 0.25, 4)
        locating = 1 + self.locates / 4 / max(self.settings.effort, 1)  # More effort goes to the fine patches alone.
        factors = {"the classes and their region": work, "locating": locating, "the effort": self.settings.effort}
        steps = max(int(float(f"{STEPS[dims] * math.prod(factors.values()):.2g}")), 1)
        parts = [f"× {factor:.3g} for {cause}" for cause, factor in factors.items() if factor != 1]
        self.decide("max_steps", steps, ", ".join([f"{STEPS[dims]} for a {dims}D network", *parts]), inherits=False)

    def plan_augmentation(self) -> None:
        strength, chosen, names = float(self.settings.augment), self.chosen, self.meaning["labels"]
        axes, reason = label_rules.mirror_axes(self.anatomy, self.is_flat, names)
        axes = self.decide("mirror_axes", axes if strength else [], reason if strength else "augmentation is off")
        is_cheap = self.region.prod() * 2 ** len(axes) <= MOST_MIRRORED_VOXELS
        chosen["average_mirrors"] = bool(is_cheap or self.settings.mirror_axes is not None)
        values = self.decide("largest_component", *label_rules.single_pieces(self.anatomy, self.axis, names))
        if isinstance(values, list) and not set(values) <= names.keys():
            raise InputError(f"--largest_component is {values}, but the labels are {list(names)}. Name some of those.")
        is_each_whole = self.locates and len(names) > 2 and values == list(names)[1:]
        chosen["classes_touch"] = is_each_whole and label_rules.is_one_piece(self.anatomy, 0)
        chosen["turn_axis"] = self.axis if self.is_thick else None
        has_no_direction = self.is_thick and {0, 1, 2} - {self.axis} <= set(axes)
        # Thick slices are angled for each patient, and a few cases cannot show by how much that varies.
        widening = math.sqrt(max(USUAL_CASES / len(self.cases), 1)) if self.is_thick else 1
        chosen["degrees"] = 180.0 if has_no_direction else min(round(30 * strength * widening, 0), 180.0)
        # The fewer the cases, the more often each is seen, and the more it needs to vary.
        scarcity = float(np.clip(0.9 - 0.2 * math.log10(len(self.cases)), 0.4, 0.8))
        # Thick slices are also framed for each patient, and cut a structure at every size from its middle to its tip.
        is_stack = self.is_thick and not self.is_flat.any()
        chosen["turn_share"] = round(max(scarcity, 0.7 * is_stack), 2)
        chosen["contrast"] = round(
            0.05 * strength if chosen["modality"] == "CT" else (0.5 * scarcity - 0.07) * strength, 2
        )
        zoom = label_rules.size_spread(self.anatomy) * math.sqrt(strength) * (1.4 if is_stack else 1)
        chosen["zoom"] = round(min(zoom, 0.4), 2)
        # Averaging over sizes that training has seen steadies the mask, and a small box makes it cheap.
        averages = self.locates and strength and self.region.prod() * 2 ** len(axes) <= MOST_RESCALED_VOXELS
        chosen["refine_scales"] = (
            [round((1 + 0.75 * chosen["zoom"]) ** k, 2) for k in (-1, 0, 1)] if averages else [1.0]
        )
        shares = ARTIFACT_SHARES[chosen["modality"]] | (
            {"spike": 0.05} if strength > 1 and chosen["modality"] == "MRI" else {}
        )
        chosen["artifact_shares"] = {name: round(share * strength, 3) for name, share in shares.items()}
        self.reasons["degrees"] = "augmentation is off"
        if strength:
            plane = "in the plane" if self.is_thick else "about any axis"
            changes = ", ".join(["contrast", *["colour"] * (chosen["modality"] == "colour"), *shares])
            self.reasons["degrees"] = f"turns {plane}; also zoom by {chosen['zoom']:.0%}, {changes}"

    def describe_cases(self) -> None:
        def span(values: Sequence[Any], known: Any) -> list:
            rows = np.array([*values, *(known or ())], float)
            return np.array([rows.min(0), rows.max(0)]).round(4).tolist()

        start, cases = self.start if self.has_same_classes else None, self.cases
        self.chosen["extent_range"] = span([each.extent for each in cases], start and start.extent_range)
        self.chosen["spacing_range"] = span([each.spacing for each in cases], start and start.spacing_range)
        self.chosen["hounsfield_range"] = [
            span([each.percentiles[k].clip(intensity_rules.AIR_HU) for each in cases], None) if is_ct else None
            for k, is_ct in enumerate(self.is_ct)
        ]
        volumes = [class_counts([each], self.meaning)[1:] * each.spacing.prod() for each in cases if each.case.label]
        known = np.transpose(start.volumes).tolist() if start and start.volumes else None
        self.chosen["volumes"] = np.transpose(span(volumes, known)).tolist() if volumes else None


def locator_share(steps: int) -> float:
    """Return the share of coarse patches. Locating is soon learned, so a long training needs no more of them."""
    return min(LOCATOR_STEPS / steps, 0.2)


def class_counts(cases: Sequence[Fingerprint], meaning: Mapping[str, Any]) -> np.ndarray:
    """Count the voxels of each class. ``meaning`` has the ``labels`` and the ``label_aliases``."""
    counts = np.zeros(len(meaning["labels"]))
    for each in cases:
        if each.case.label:
            indices = class_indices(each.case.label, each.counts, meaning["labels"], meaning["label_aliases"])
            counts[[indices[value] for value in each.counts]] += list(each.counts.values())
    return counts


def class_weights(cases: Sequence[Fingerprint], plan: Plan, power: float) -> list[float]:
    """Weigh each class by one over its voxels, to the ``power``, with a mean of 1."""
    counts = class_counts(cases, vars(plan))
    weights = np.where(counts > 0, counts, max(counts.max(), 1)) ** -power
    return (weights / weights.mean()).tolist()


def plan_rows(plan: Plan) -> list[list[str]]:
    """List each decision with its value and its reason, for the terminal and the pages."""
    largest, zoom = plan.largest_component, plan.locator_zoom
    shown = {
        "windows": ("Intensities", plan.modality),
        "spatial_dims": ("Network", f"{plan.spatial_dims}D" + f", on {plan.slices} slices" * (plan.slices > 1)),
        "spacing": ("Spacing", sizes(plan.spacing)),
        "locator_zoom": ("Locate first", f"at {sizes(np.divide(plan.spacing, zoom))}" if zoom else "no"),
        "frame_side": ("Any orientation", f"by a view of {plan.frame_side:g} mm" if plan.frame_side else "no"),
        "patch_size": ("Patches", f"{plan.batch_size} of {sizes(plan.patch_size)}"),
        "depth": ("Depth", f"{plan.depth} halvings"),
        "width": ("Width", f"{plan.width} channels"),
        "degrees": ("Augmentation", f"up to {plan.degrees:g}°"),
        "mirror_axes": ("Mirroring", ", ".join("RAS"[axis] for axis in plan.mirror_axes) or "no"),
        "largest_component": (
            "Largest piece",
            "foreground" if largest is True else ", ".join(plan.labels[value] for value in largest or ()) or "no",
        ),
        "max_steps": ("Steps", str(plan.max_steps)),
    }
    return [["Plan", "Choice", "Why"], *([*row, plan.reasons.get(key, "")] for key, row in shown.items())]
