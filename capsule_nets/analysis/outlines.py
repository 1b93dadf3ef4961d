"""Slices of a scan with masks as outlines, zoomed on the structures. Pillow draws one in milliseconds."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from capsule_transforms.io.files import is_picture
from capsule_transforms.io.masks import CLASS_COLOURS
from capsule_transforms.io.scans import Scan, thick_axis

PLANES = ("sagittal", "coronal", "axial")
CONTEXT = 1.6  # The view's side over the structures'.
PALETTE = np.array([ImageColor.getrgb(CLASS_COLOURS[(k - 1) % len(CLASS_COLOURS)]) for k in range(256)], np.uint8)


class View(NamedTuple):
    caption: str
    source: str  # A data URI.


def outline(classes: np.ndarray, size: tuple[int, int], width: int) -> np.ndarray:
    """Enlarge class indices to ``size``, and keep only the inner edge of each class."""
    enlarged = np.asarray(Image.fromarray(classes).resize(size, Image.Resampling.NEAREST))
    is_inner = ndimage.minimum_filter(enlarged, 2 * width + 1) == ndimage.maximum_filter(enlarged, 2 * width + 1)
    return enlarged * ~is_inner


def draw(pixels: np.ndarray, size: tuple[int, int], mask: np.ndarray, truth: np.ndarray | None = None) -> str:
    """Draw ``[rows, columns, 1 or 3]`` with the mask in its classes' colours, over any truth in white."""
    known = pixels[np.isfinite(pixels)]
    low, high = np.percentile(known, [0.5, 99.5]) if known.size else (0, 1)
    low = max(low, -250) if -1100 < low < -800 or low < -2000 < 0 < high else low  # Air would flatten a CT's tissues.
    scaled = np.nan_to_num(255 * (pixels.astype(np.float32) - low) / (high - low or 1)).clip(0, 255).astype(np.uint8)
    shown = np.array(Image.fromarray(scaled.repeat(3 // scaled.shape[2], 2)).resize(size, Image.Resampling.BICUBIC))
    width = 2 if size[0] > 3 * mask.shape[1] and max(size) > 300 else 1
    if truth is not None:
        shown[outline(truth, size, width) > 0] = 255
    edge = outline(mask, size, width)
    shown[edge > 0] = PALETTE[edge[edge > 0]]
    buffer = io.BytesIO()
    Image.fromarray(shown).save(buffer, "JPEG", quality=88, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def chosen_slices(scan: Scan, marked: np.ndarray) -> list[tuple[int, int]]:
    """Choose an axis and an index for each view: three planes, or three thick slices, or the only one."""
    areas = [np.count_nonzero(marked, tuple({0, 1, 2} - {axis})) for axis in range(3)]
    if (axis := thick_axis(scan.spacing, np.equal(scan.shape, 1))) is None:
        return [(axis, int(each.argmax()) if each.any() else len(each) // 2) for axis, each in enumerate(areas)]
    filled = np.flatnonzero(areas[axis]) if marked.any() else np.arange(scan.shape[axis])
    return list(dict.fromkeys((axis, int(filled[int(part * len(filled))])) for part in (0.1, 0.5, 0.9)))


def outlined_views(scan: Scan, mask: np.ndarray, pixels: int, truth: np.ndarray | None = None) -> list[View]:
    """Draw class indices on the scan's own axes, in views about ``pixels`` wide. A lone view is twice that."""
    volumes = [scan.on_ras_axes(each) for each in (mask, truth) if each is not None]
    scan, marked = scan.to_ras(), np.logical_or.reduce([each > 0 for each in volumes])
    spans = [np.flatnonzero(marked.any(tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    low, high = np.array([(each[0], each[-1] + 1) if each.size else (0, n) for each, n in zip(spans, scan.shape)]).T
    slices, views = chosen_slices(scan, marked), []
    shown = {other for axis, _ in slices for other in range(3) if other != axis}
    side = CONTEXT * max(((high - low) * scan.spacing)[axis] for axis in shown)
    size = np.minimum(np.ceil(side / scan.spacing), scan.shape).astype(int)
    corner = np.clip((low + high - size) // 2, 0, scan.shape - size)
    colours = 3 if is_picture(scan.path) and len(scan.voxels) == 3 else 1
    for axis, index in slices:
        box = tuple(index if k == axis else slice(corner[k], corner[k] + size[k]) for k in range(3))
        rows = slice(None, None, 1 if is_picture(scan.path) else -1)  # Anterior and superior are up.
        planes = [np.ascontiguousarray(each[box].T[rows]) for each in volumes]
        extent = np.delete(size * scan.spacing, axis)
        width, height = np.maximum(extent * pixels * (2 if len(slices) == 1 else 1) / extent.max(), 1).astype(int)
        source = draw(scan.voxels[:colours, *box].T[rows], (int(width), int(height)), *planes)
        views.append(
            View("" if 1 in scan.shape else f"{PLANES[axis]}, slice {index + 1} of {scan.shape[axis]}", source)
        )
    return views
