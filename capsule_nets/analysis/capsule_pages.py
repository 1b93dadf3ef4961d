"""A page for each scan, that shows its capsules' lengths and couplings, and what their atoms draw (Fig. 1.5)."""

from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn.functional import interpolate

from capsule_nets.analysis.drawing import Plane, embedded, new_figure
from capsule_nets.analysis.pages import legend_of
from capsule_nets.inference.model import prepare
from capsule_nets.inference.segmenter import Segmenter
from capsule_nets.inspection import LayerMaps, capsule_maps, vary_atoms
from capsule_transforms.augmentation.patches import Patches
from capsule_transforms.io.scans import Scan

MOST_SHOWN = 16  # Types, each way.
FRAME_COLOURS = ("#ff3030", "#30e030", "#30d0ff")


def draw_grid(
    figure: Any, plane: Plane, volumes: np.ndarray, rows: list[str], columns: list[str], **style: Any
) -> None:
    """``volumes`` is ``[rows, columns, R, A, S]``."""
    panels = figure.subplots(len(rows), len(columns), squeeze=False)
    for (row, column), axes in np.ndenumerate(panels):
        picture = plane.show(axes, volumes[row, column], **style)
        axes.set_title(columns[column] if row == 0 else "", fontsize=8)
        if column == 0:
            axes.text(-0.05, 0.5, rows[row], transform=axes.transAxes, ha="right", va="center", fontsize=8)
    figure.colorbar(picture, ax=panels, shrink=min(1.5 / len(rows), 0.9), aspect=12).ax.tick_params(labelsize=7)


def draw_layer(plane: Plane, lengths: np.ndarray, couplings: np.ndarray) -> str:
    """A column for each parent type: its length, then its coupling to each child type."""
    volumes = np.concatenate([lengths[None], couplings])[: 1 + MOST_SHOWN, :MOST_SHOWN]
    rows = ["length", *(f"from\ntype {k}" for k in range(len(volumes) - 1))]
    figure = new_figure(1.5 + 1.2 * volumes.shape[1], 0.3 + 0.9 * len(rows))
    draw_grid(figure, plane, volumes, rows, [f"type {k}" for k in range(volumes.shape[1])], vmin=0, vmax=1)
    return embedded(figure)


def draw_variations(plane: Plane, drawn: np.ndarray, plain: np.ndarray, atoms: list, nudges: list) -> str:
    figure = new_figure(3 + 1.8 * len(nudges), 0.5 + 0.75 * len(atoms))
    names = [f"atom {atom}" for atom in atoms], [f"{nudge:+g}" for nudge in nudges]
    change = drawn - plain
    reach = float(np.abs(change.take(plane.index, 2 + plane.axis)).max()) or 1.0
    left, right = figure.subfigures(1, 2)
    left.suptitle("Reconstruction")
    draw_grid(left, plane, drawn, *names, cmap="gray", vmin=drawn.min(), vmax=drawn.max())
    right.suptitle("Its change")
    draw_grid(right, plane, change, *names, cmap="RdBu_r", vmin=-reach, vmax=reach)
    return embedded(figure)


def draw_frame(scan: Scan, classes: np.ndarray, frame: np.ndarray) -> str:
    """Draw the anatomy's axes from the middle of the foreground, as each of the scan's three planes sees them."""
    figure, marked = new_figure(8, 3.4), classes > 0
    middle = (np.argwhere(marked).mean(0) + 0.5 if marked.any() else np.divide(scan.shape, 2)) * scan.spacing
    reach = 0.3 * np.median(scan.spacing * scan.shape)
    for axis, axes in enumerate(figure.subplots(1, 3)):
        Plane.through(scan, marked, axis).draw(axes, classes)
        axes.set_title("The header's {} → and {} ↑".format(*np.delete(list("RAS"), axis)), fontsize=9)
        for name, direction, colour in zip("RAS", frame.T, FRAME_COLOURS):
            start, step = np.delete(middle, axis), reach * np.delete(direction, axis)
            axes.annotate(
                "",
                start + step,
                start,
                arrowprops={"color": colour, "width": 1, "headwidth": 6, "headlength": 6},
                annotation_clip=False,
            )
            axes.text(*(start + 1.2 * step), name, color=colour, weight="bold", ha="center", va="center")
    return embedded(figure)


def page_values(segmenter: Segmenter, scan: Scan, atoms: list[int], nudges: list[float]) -> dict:
    """Draw one patch, around the middle of the predicted foreground."""
    model, plan, axis = segmenter.models[0], segmenter.plan, segmenter.plan.slice_axis
    mask = torch.from_numpy(scan.on_ras_axes(segmenter.segment(scan).classes).copy())
    image = prepare(model.preprocessing, scan)["image"]
    classes = interpolate(mask[None, None], image.shape[1:], mode="nearest-exact")[0]
    frame = None
    if orienter := getattr(model.inferer, "orienter", None):
        rotation, agreement = orienter.frame(image)
        axes_picture = draw_frame(
            Scan(scan.path, image.numpy(), np.diag([*plan.spacing, 1])), classes[0].numpy(), rotation
        )
        degrees, turn = np.degrees(Rotation.from_matrix(rotation).magnitude()), orienter.turn(image)
        frame = {"picture": axes_picture, "degrees": degrees, "agreement": agreement, "is_turned": bool(turn)}
        if turn:
            image, classes = turn.upright(image), turn.upright(classes, "nearest")
    marked = np.argwhere(classes[0].numpy()) if classes.any() else np.array([image.shape[1:]]) // 2
    middle = marked[np.square(marked - marked.mean(0)).sum(1).argmin()]
    size, room = np.array(plan.patch_size), np.array(image.shape[1:]) - plan.patch_size
    corner = np.clip(middle - size // 2, np.minimum(room, 0), np.maximum(room, 0))
    patches = Patches(patch_size=plan.patch_size, slice_axis=axis, device=model.hardware.device)
    window, picture, label = (
        patches.cut(volume, corner, slices) for volume, slices in ((image, plan.slices), (image, 1), (classes, 1))
    )
    inputs, target = patches.as_input(window)[None], patches.as_input(label)[None]

    def on_ras_axes(maps: torch.Tensor) -> np.ndarray:
        return (maps if axis is None else maps.unsqueeze(axis - 3)).float().cpu().numpy()

    def draw_maps(maps: LayerMaps) -> str:
        return draw_layer(plane, on_ras_axes(maps.lengths[0]), on_ras_axes(maps.couplings[0]))

    shown = Scan(scan.path, picture.cpu().numpy(), np.diag([*plan.spacing, 1]))
    plane, figure = Plane.through(shown, label[0].cpu().numpy() > 0, 0), new_figure(5, 2.2)
    for axes, overlay in zip(figure.subplots(1, 2), (None, label[0].cpu().numpy())):
        plane.draw(axes, overlay)
    channel = plan.slices // 2 * len(plan.channels)
    atoms = [atom for atom in atoms if atom < model.network.class_atoms]  # type: ignore[operator]
    variations = None
    if atoms and nudges:
        drawn = on_ras_axes(vary_atoms(model.network, inputs, target, atoms, [0, *nudges])[:, :, 0, channel])
        variations = draw_variations(plane, drawn[:, 1:], drawn[:, :1], atoms, nudges)
    layers = capsule_maps(model.network, inputs)
    return {
        "overview": embedded(figure),
        "legend": legend_of(list(plan.labels.values())[1:]),
        "layers": [
            (name, " × ".join(map(str, maps.lengths.shape[2:])), draw_maps(maps)) for name, maps in layers.items()
        ],
        "variations": variations,
        "frame": frame,
    }
