"""Figures, for pages that stand alone."""

import base64
import io
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from capsule_transforms.io.masks import CLASS_COLOURS
from capsule_transforms.io.scans import Scan

RUN_COLOURS = ("#000000", "#0072b2", "#e69f00", "#009e73", "#cc79a7")


def new_figure(width: float, height: float) -> Any:
    return Figure(figsize=(width, height), layout="constrained")


def png_of(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def embedded(figure: Any) -> str:
    return "data:image/png;base64," + base64.b64encode(png_of(figure)).decode()


@dataclass
class Plane:
    """One slice of a scan on RAS axes."""

    scan: Scan
    axis: int
    index: int

    @classmethod
    def through(cls, scan: Scan, marked: np.ndarray, axis: int) -> Plane:
        """Choose the slice where the most is ``marked``. A lone slice has only its own plane."""
        axis = max((k for k in range(3) if scan.shape[k] == 1), default=axis)
        areas = marked.sum(tuple(k for k in range(3) if k != axis))
        return cls(scan, axis, int(areas.argmax()) if areas.any() else len(areas) // 2)

    def show(self, axes: Any, volume: np.ndarray, **style: Any) -> Any:
        """``volume`` may be on a coarser grid than the scan, and may have colours on a fourth axis."""
        index = self.index * volume.shape[self.axis] // self.scan.shape[self.axis]
        return self.show_slice(axes, volume.take(index, self.axis), **style)

    def show_slice(self, axes: Any, values: np.ndarray, **style: Any) -> Any:
        width, height = np.delete(self.scan.spacing * self.scan.shape, self.axis)
        origin = "upper" if 1 in self.scan.shape else "lower"
        axes.axis("off")
        style = {"origin": origin, "extent": (0, width, 0, height), "interpolation": "nearest"} | style
        return axes.imshow(values.swapaxes(0, 1), **style)

    def draw(self, axes: Any, classes: np.ndarray | None = None) -> None:
        picture = np.ma.masked_invalid(self.scan.voxels[0].take(self.index, self.axis).astype(float))
        low, high = np.percentile(picture.compressed(), [0.5, 99.5]) if picture.count() else (0, 1)
        self.show_slice(axes, picture, cmap="gray", vmin=low, vmax=high)
        if classes is not None:
            palette = to_rgba_array(["none", *islice(cycle(CLASS_COLOURS), 255)])
            palette[1:, 3] = 0.5
            self.show_slice(axes, palette[classes.take(self.index, self.axis)])
