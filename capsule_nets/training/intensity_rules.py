"""How each channel is normalised."""

from collections.abc import Sequence

import numpy as np

from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.preprocessing.intensity import AIR_HU

__all__ = ["AIR_HU", "is_ct", "window"]

# nnU-Net's channel names. The first two keep intensities comparable between scans, and the others scale each scan.
ONE_SCALE, OWN_SCALE = ("nonorm", "rgb_to_0_1"), ("zscore", "rescale_to_0_1")


def is_ct(cases: Sequence[Fingerprint], channel: int, name: str) -> bool:
    """Tell whether a channel is named CT, or holds air and tissue at their Hounsfield units."""
    name = name.strip().lower()
    if name == "ct" or name in ONE_SCALE + OWN_SCALE:
        return name == "ct"
    low, high = np.array([each.percentiles[channel] for each in cases]).T
    is_air = (low < -800) & ((low > -1100) | (low == low.round()))  # Below air lies only a scanner's padding.
    # A signed MRI, such as a phase image, reaches as far above zero as below.
    return bool(np.mean(is_air & (high > -300) & (high < 0.9 * np.abs(low))) > 0.5)


def window(cases: Sequence[Fingerprint], channel: int, name: str, is_ct: bool) -> list[float] | None:
    """Return the clip, mean and deviation that all scans share, from the foreground; or None for z-scores."""
    if not is_ct and name.strip().lower() not in ONE_SCALE:
        return None
    with_foreground = [each for each in cases if len(each.counts) > 1]
    samples = np.concatenate([each.intensities[channel] for each in with_foreground or cases]).astype(float)
    samples = samples[np.isfinite(samples)]
    low, high = np.percentile(samples, [0.5, 99.5]).tolist()
    if not is_ct:
        ends = np.array([each.percentiles[channel] for each in cases])
        low, high = min(low, float(ends.min())), max(high, float(ends.max()))
    # Room beyond the foreground's range keeps its edge visible, even where it is all of one density.
    room = max(0.5 * (high - low), 50.0 if is_ct else 1e-6)
    lowest = max(low - room, AIR_HU) if is_ct and low > AIR_HU - 100 else low - room
    return [lowest, high + room, float(samples.mean()), max(float(samples.clip(low, high).std()), room / 2)]
