"""Refusing a scan that is grossly unlike those that a model was trained on, since its mask could look believable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from monai.transforms import Transform

from capsule_transforms.errors import InputError
from capsule_transforms.io.files import is_picture
from capsule_transforms.preprocessing.intensity import AIR_HU, sample_of
from capsule_transforms.preprocessing.loading import scan_grid

LONGER, SHORTER = 1.5, 4  # Times the longest diagonal, which leaves room for any turn; and the shortest scan.
COARSER_OR_FINER = 6
HU_SHIFT, HU_NARROWER = 500, 4


@dataclass(kw_only=True)
class CheckScand(Transform):
    """Compares ``image`` with the training scans. Setting ``allow_unlike`` in the data skips the comparison.

    Args:
        extent: the least and the most millimetres along R, A and S, as two rows.
        spacing: the same for the voxels.
        hounsfield: for each CT channel, the same for its 1st and 95th percentiles. None for other channels.
    """

    extent: Sequence[Sequence[float]] | None = None
    spacing: Sequence[Sequence[float]] | None = None
    hounsfield: Sequence[Sequence[Sequence[float]] | None] = ()

    def __call__(self, data: dict) -> dict:
        if not data.get("allow_unlike") and (difference := self.difference(data)):
            raise InputError(
                f"{data['image_files'][0]} is unlike the model's training scans: {difference}. "
                "If you want a mask all the same, set --allow_unlike true."
            )
        return data

    def difference(self, data: dict) -> str | None:
        grid = scan_grid(data).to_ras()
        unit, is_deep = "pixels" if is_picture(grid.path) else "mm", np.array(grid.shape) > 1
        if self.spacing:
            finest, coarsest = np.array(self.spacing)
            is_unlike = (grid.spacing * COARSER_OR_FINER < finest) | (grid.spacing > coarsest * COARSER_OR_FINER)
            if (is_unlike & is_deep).any():
                return f"its spacing is {sizes(grid.spacing)} mm, against {span(self.spacing)}. Check its header"
        if self.extent:
            (least, most), extent = np.array(self.extent), grid.spacing * grid.shape
            if not least.max() / SHORTER <= extent.max() <= LONGER * np.linalg.norm(most):
                remedy = "Crop it" if extent.max() > most.max() else "Give as much of it"
                return f"its extent is {sizes(extent)} {unit}, against {span(self.extent)}. {remedy} as they were"
        for channel, known in zip(data["image"].as_tensor().numpy(), self.hounsfield):
            if known:
                low, high = np.percentile(sample_of(channel), [1, 95]).clip(AIR_HU)
                (_, least_high), (most_low, most_high) = known
                is_shifted = not least_high - HU_SHIFT < high < most_high + HU_SHIFT
                is_rescaled = low >= 0 and (high - low) * HU_NARROWER < least_high - most_low
                if is_shifted or is_rescaled:
                    return (
                        f"its CT range is {low:.0f} to {high:.0f}, against about {most_low:.0f} to {most_high:.0f}. "
                        "Export it in Hounsfield units"
                    )
        return None


def sizes(values: Sequence[float] | np.ndarray) -> str:
    return " × ".join(f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in values)


def span(rows: Sequence[Sequence[float]]) -> str:
    return " to ".join(dict.fromkeys(map(sizes, rows)))
