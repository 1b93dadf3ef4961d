"""Removing the stripes that spikes in k-space draw across a whole MRI scan.

Each spike adds a plane wave, and the scanner shows the magnitude ``y = |x + w|`` of the sum. That folds the
intensities over where the waves are negative, so they cannot be subtracted. But ``y² = (x + Re w)² + (Im w)²``. Taking
the sharp peaks out of its spectrum leaves ``(x + Re w)²``, and neighbours tell which of the two roots a voxel is.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement, product

import numpy as np
import torch
from scipy import ndimage, optimize
from torch import Tensor

MOST_PEAKS = 12  # Three spikes give as many, with their sums and differences.
LEAST_SHARE, LEAST_FURTHER_SHARE = 0.05, 0.03  # Of the variance. Anatomy gives no fine wave nearly as much.
FEWEST_CYCLES = 5  # Across the scan. Coarser waves may be anatomy.
GLANCE = 64  # Voxels along each axis of the part that is looked at first.


def strongest_wave(values: Tensor, least_share: float, known: Sequence[Sequence[float]] = ()) -> list[float] | None:
    """Return its cycles across each axis, if it is too strong to be anatomy. A crop leaves them fractional."""
    power = torch.fft.fftn(values - values.mean()).abs().square_()
    total = power.sum()
    # Coarse anatomy lies around the centre of the spectrum and, in a squared magnitude, around each wave.
    for centre in np.round([[0] * values.ndim, *known, *np.negative(known)]).astype(int):
        near = [torch.arange(at + 1 - FEWEST_CYCLES, at + FEWEST_CYCLES) % n for at, n in zip(centre, values.shape)]
        power[torch.meshgrid(near, indexing="ij")] = 0
    peak = [int(index) for index in torch.unravel_index(power.argmax(), power.shape)]
    if 2 * power[*peak] <= least_share * total:
        return None
    return refined(values - values.mean(), list(map(float, peak)))


def refined(values: Tensor, cycles: list[float]) -> list[float]:
    """Move a whole frequency to where the spectrum peaks between its neighbours, one axis at a time."""
    values, offsets = values.to(torch.complex64), torch.linspace(-0.6, 0.6, 601)
    turns = [torch.arange(size) * (-2j * math.pi / size) for size in values.shape]
    for axis in [axis for axis, size in enumerate(values.shape) if size > 1] * 2:
        line = values.movedim(axis, 0)
        for other in reversed([other for other in range(values.ndim) if other != axis]):
            line = line @ (cycles[other] * turns[other]).exp()
        cycles[axis] += float(offsets[(((cycles[axis] + offsets[:, None]) * turns[axis]).exp() @ line).abs().argmax()])
    return cycles


def wave_pair(cycles: Sequence[float] | np.ndarray, shape: Sequence[int]) -> Tensor:
    phase = torch.zeros(())
    for count, size in zip(cycles, shape):
        phase = phase[..., None] + torch.arange(size) * (2 * math.pi * count / size)
    return torch.stack([phase.cos(), phase.sin()]).flatten(1)


def subtract(values: Tensor, waves: Tensor) -> None:
    values -= (torch.linalg.pinv(waves @ waves.T, rtol=1e-4) @ (waves @ values.flatten()) @ waves).view_as(values)


def without_peaks(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return what is left of the values without their mean and their strong waves, and those waves' flat forms."""
    rest, waves = values - values.mean(), values.new_zeros(0, values.numel())
    known: list[list[float]] = []
    while len(known) < MOST_PEAKS and (cycles := strongest_wave(rest, LEAST_FURTHER_SHARE, known)):
        known.append(cycles)
        subtract(rest, waves := torch.cat([waves, wave_pair(cycles, values.shape)]))
    # Squaring also makes sums and differences, which may lie among the coarse anatomy.
    for (first, second), sign in product(combinations_with_replacement(np.array(known[:3]), 2), (1, -1)):
        subtract(rest, wave_pair(first + sign * second, values.shape))
    return rest, waves


def blurred(values: Tensor, sigma: float = 0.8) -> Tensor:
    return torch.from_numpy(ndimage.gaussian_filter(values.numpy(), sigma))


def carrier(rest: Tensor, waves: Tensor) -> Tensor:
    """Find the sum of ``waves`` that the anatomy in ``rest`` is multiplied by. Multiplying again makes it smooth."""
    smooth = torch.stack([blurred(rest * wave.view_as(rest), 1.5).flatten() for wave in waves])
    return (torch.linalg.eigh(smooth @ smooth.T).eigenvectors[:, -1] @ waves).view_as(rest)


def unfolded(rest: Tensor, level: Tensor) -> Tensor:
    """Solve ``(d + level)² = rest + level² + var(d)`` for the anatomy's deviation ``d`` from its mean."""
    weight = level.square()
    total = blurred(weight) + 1e-9
    found = blurred(rest * level / 2) / total
    for _ in range(3):
        guess = blurred(found * weight) / total
        root = (rest + weight + found.var()).relu().sqrt()
        trust = root.square() / (root.square() + 0.25 * found.var() + 1e-9)
        found = torch.lerp(guess, torch.copysign(root, guess + level) - level, trust)
    return found


def remove_stripes(channel: Tensor) -> bool:
    """In place, if some plane wave stands out; tell whether one did."""
    middle = channel[tuple(slice(max(size - GLANCE, 0) // 2, (size + GLANCE) // 2) for size in channel.shape)]
    if not all(strongest_wave((part - part.min()).square(), LEAST_SHARE) for part in (middle, channel)):
        return False
    squared = (channel - channel.min()).square()
    rest, waves = without_peaks(squared)
    shape = carrier(rest, waves)
    beat = shape * (squared * shape).mean() / shape.square().mean()  # Twice the anatomy's mean times Re w.

    def misfit(mean: float) -> float:
        level = mean + beat / (2 * mean)
        smooth = blurred(rest * level / 2, 1.5) / (blurred(level.square(), 1.5) + 1e-9)
        return float((rest - 2 * level * smooth - smooth.square()).var())

    most = float(squared.mean().sqrt())
    mean = optimize.minimize_scalar(misfit, bounds=(0.1 * most, most), options={"xatol": 0.01 * most}).x
    channel.copy_(unfolded(rest, mean + beat / (2 * mean)))
    return True
