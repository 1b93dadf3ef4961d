"""Removing the stripes that a spike in k-space draws across a whole MRI scan."""

import math

import torch
from torch import Tensor

MOST_WAVES = 3
LEAST_SHARE = 0.05  # Of the scan's variance. Anatomy gives no fine wave nearly as much.
FEWEST_CYCLES = 4  # Across the scan. Coarser waves may be anatomy.


def strongest_wave(channel: Tensor) -> list[float] | None:
    """Its cycles across each axis, if it is too strong to be anatomy. A crop leaves them fractional."""
    spectrum = torch.fft.fftn(channel - channel.mean())
    power = spectrum.abs().square_()
    total = power.sum()
    near = [torch.arange(1 - FEWEST_CYCLES, FEWEST_CYCLES) % size for size in channel.shape]
    power[torch.meshgrid(near, indexing="ij")] = 0
    peak = [int(index) for index in torch.unravel_index(power.argmax(), power.shape)]
    if 2 * power[*peak] <= LEAST_SHARE * total:
        return None
    cycles = []
    for axis, (index, size) in enumerate(zip(peak, channel.shape)):
        below, at, above = (spectrum[*peak[:axis], (index + k) % size, *peak[axis + 1 :]] for k in (-1, 0, 1))
        # Jacobsen's estimate of where, between the neighbours, the peak lies.
        offset = ((below - above) / (2 * at - below - above)).real.nan_to_num(0, 0, 0).clamp(-0.5, 0.5)
        cycles.append(index + float(offset))
    return cycles


def remove_stripes(channel: Tensor) -> int:
    """In place: fit and subtract each plane wave that stands out, and tell how many did."""
    for found in range(MOST_WAVES):
        if (cycles := strongest_wave(channel)) is None:
            return found
        phase = torch.zeros(())
        for count, size in zip(cycles, channel.shape):
            phase = phase[..., None] + torch.arange(size) * (2 * math.pi * count / size)
        waves = torch.stack([phase.cos(), phase.sin()]).flatten(1)
        amplitudes = torch.linalg.pinv(waves @ waves.T, rtol=1e-4) @ (waves @ (channel - channel.mean()).flatten())
        channel -= (amplitudes @ waves).view_as(channel)
    return MOST_WAVES
