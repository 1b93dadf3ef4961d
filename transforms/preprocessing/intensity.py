"""Bringing every scan's intensities to one scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.transforms import Transform

from capsule_transforms.preprocessing.stripes import remove_stripes

AIR_HU = -1024.0  # Anything lower is a scanner's padding.
SAMPLES = 50_000
LEAST_PADDING = 0.1  # Of the voxels. No one value of tissue is as common.
HOT_SPANS = 4  # A voxel is hot when it lies so many times the span of nearly all others beyond them.


def sample_of(channel: np.ndarray) -> np.ndarray:
    """Return the finite voxels on a regular lattice, which is dense enough for percentiles."""
    step = max(int((channel.size / SAMPLES) ** (1 / max(sum(n > 1 for n in channel.shape), 1))), 1)
    values = channel[tuple(slice(None, None, step) for _ in channel.shape)].astype(np.float32).ravel()
    values = values[np.isfinite(values)]
    return values if values.size else channel[np.isfinite(channel)].astype(np.float32)


def is_more_than_a_mask(channel: np.ndarray, padding: float = 0.0) -> bool:
    """Tell whether the voxels other than the padding differ. If they do not, it is part of the picture."""
    values = channel[np.isfinite(channel) & (channel != padding)]
    return values.size > 0 and values.min() < values.max()


def padding_value(channel: np.ndarray, sample: np.ndarray) -> float:
    """Return the value that fills most corners and much of the scan, as after a resampling; or else zero."""
    corners = channel[tuple(slice(None, None, max(size - 1, 1)) for size in channel.shape)]
    values, counts = np.unique(corners, return_counts=True)
    value = float(values[counts.argmax()])
    return value if 2 * counts.max() >= corners.size and (sample == value).mean() > LEAST_PADDING else 0.0


def z_score(channel: np.ndarray, ignore_zeros: bool = False, air: float = 0.0) -> None:
    """Standardise a channel in place, by its own mean and deviation. A missing voxel takes the mean."""
    missing, sample = ~np.isfinite(channel), sample_of(channel)
    if ignore_zeros and is_more_than_a_mask(channel, padding := padding_value(channel, sample)):
        missing |= channel == padding
        sample = sample[sample != padding] if (sample != padding).any() else sample
    lowest, low, high, highest = np.percentile(sample, [0.1, 1, 99, 99.9]).tolist()
    counted = ~missing
    if low < high:
        reach = HOT_SPANS * (highest - lowest)
        counted &= (channel > lowest - reach) & (channel < highest + reach)
        channel.clip(lowest - reach, highest + reach, out=channel)
        if air and (sample[sample > low + air * (high - low)] < high).any():
            counted &= channel > low + air * (high - low)
    deviation, mean = torch.std_mean(torch.from_numpy(channel if counted.all() else channel[counted]))
    channel -= float(mean)
    channel /= float(deviation) or 1.0
    channel[missing] = 0


def apply_window(channel: np.ndarray, window: Sequence[float]) -> None:
    low, high, mean, deviation = window
    missing = ~np.isfinite(channel)
    channel.clip(low, high, out=channel)
    channel -= mean
    channel /= deviation
    channel[missing] = 0


@dataclass(kw_only=True)
class Normalised(Transform):
    """Z-scores each channel of ``image`` in place, or scales it the same way in all scans.

    Unlike MONAI's ``NormalizeIntensityd``, it leaves NaN and hot voxels out of the statistics.

    Args:
        windows: for each channel, None for a z-score; or the low and high clip, the mean and the deviation.
        ignore_zeros: treat zeros, or another value that pads the scan, as outside it. They become the mean.
        air: leave voxels in this lowest fraction of the intensity range out of the statistics, so that the amount
            of air in view does not matter.
    """

    windows: Sequence[Sequence[float] | None]
    ignore_zeros: bool = False
    air: float = 0.0

    def __call__(self, data: dict) -> dict:
        image = data["image"].contiguous()
        for channel, window in zip(image.as_tensor().numpy(), self.windows, strict=True):
            if window is None:
                z_score(channel, self.ignore_zeros, self.air)
            else:
                apply_window(channel, window)
        return data | {"image": image}


@dataclass(kw_only=True)
class RemoveStripesd(Transform):
    """Removes the stripes of k-space spikes from the z-scored channels of ``image``: those without a window."""

    windows: Sequence[Sequence[float] | None]

    def __call__(self, data: dict) -> dict:
        for channel, window in zip(data["image"].as_tensor(), self.windows, strict=True):
            if window is None and remove_stripes(channel):
                z_score(channel.numpy())
        return data
