"""What a training decided from its cases. It is stored with the weights, as configs/plan.json."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from capsule_transforms.datasets.cases import Layout

# These say what the model's inputs and outputs mean, and segmenting reads them here. It reads the rest in
# inference.json.
MEANING = ("channels", "labels", "label_aliases", "layout", "analyze_suffix", "volumes", "reasons")


@dataclass(frozen=True)
class Plan:
    """Sizes are along R, A and S. The defaults are those of a training that plans nothing."""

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
    pictures: bool = False
    modality: str = "MRI"  # Or CT, picture, colour.
    ignore_zeros: bool = False
    air: float = 0.0
    remove_stripes: bool = False
    antialias: bool = False
    keep_axis: int | None = None  # Its slices are not resampled.
    locator_zoom: list[float] | None = None  # The locator's grid over the working one. None: there is no locator.
    margin: list[int] | None = None  # Voxels around a located box.
    refine_scales: list[float] = field(default_factory=lambda: [1.0])  # A located box is segmented at each.
    frame_side: float | None = None  # Millimetres across the views that give a scan's frame. None: it is not turned.
    window_size: list[int] | None = None  # At inference.
    stretch: float = 1.5
    depth: int = 3  # How often the network halves the grid.
    width: int = 16  # Its channels at full resolution.
    mirror_axes: list[int] = field(default_factory=list)
    average_mirrors: bool = True  # At inference.
    largest_component: list[int] | bool = False  # Label values; or True for all of the foreground as one.
    classes_touch: bool = False  # They form one piece, and whatever lies apart from it is dropped.
    turn_axis: int | None = None  # Patches turn only about this axis.
    turn_share: float = 0.0
    degrees: float = 0.0
    zoom: float = 0.0
    contrast: float = 0.0
    artifact_shares: dict[str, float] = field(default_factory=dict)
    foreground_share: float = 0.5
    batch_size: int = 2
    max_steps: int = 1
    extent_range: list[list[float]] | None = None  # This and the next three: the least and most of the training cases.
    spacing_range: list[list[float]] | None = None
    hounsfield_range: list[list[list[float]] | None] = field(default_factory=list)
    volumes: list[list[float]] | None = None  # For each foreground class, in cubic millimetres or pixels.
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def in_channels(self) -> int:
        return len(self.channels) * self.slices

    @property
    def spatial_dims(self) -> int:
        return 3 if self.slice_axis is None else 2

    @property
    def network_patch(self) -> list[int]:
        return [size for axis, size in enumerate(self.patch_size) if axis != self.slice_axis]

    @property
    def values(self) -> np.ndarray:
        """The label value of each class index."""
        return np.array(list(self.labels), np.uint8 if max(self.labels) < 256 else np.uint16)

    def network_shape(self) -> dict[str, int]:
        """Return what a config needs to build the network."""
        sizes = {"in_channels": self.in_channels, "out_channels": len(self.labels), "spatial_dims": self.spatial_dims}
        return sizes | {"depth": self.depth, "width": self.width}

    def for_config(self) -> dict[str, Any]:
        """Return what a config reads as ``@plan::KEY``. Users' names stay out, since MONAI would evaluate some."""
        indices = self.largest_component
        if not isinstance(indices, bool):
            indices = [list(self.labels).index(value) for value in indices]
        least = [round(low / float(np.prod(self.spacing))) for low, _ in self.volumes or ()]
        derived = {"channel_count": len(self.channels), "channel_suffixes": list(self.layout.channel_suffixes)}
        return self.decisions() | self.network_shape() | derived | {"largest_classes": indices, "least_voxels": least}

    def decisions(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in MEANING}

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self))) | {"checksum": checksum(self.decisions())}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Plan:
        numbered = {key: {int(k): v for k, v in stored[key].items()} for key in ("labels", "label_aliases")}
        fields = {key: value for key, value in stored.items() if key != "checksum"}
        fields.update(numbered, layout=Layout(**stored["layout"]))
        return cls(**fields)


def checksum(stored: dict[str, Any]) -> str:
    """Digest the decisions in a plan, so that an edit which would change nothing can be refused."""
    decisions = {key: value for key, value in stored.items() if key not in (*MEANING, "checksum")}
    numbers = json.loads(json.dumps(decisions), parse_int=float)  # Editors may save 1.0 as 1.
    return hashlib.sha256(json.dumps(numbers, sort_keys=True).encode()).hexdigest()[:16]
