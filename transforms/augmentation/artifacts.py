"""Intensity augmentation: quick likenesses of MRI artifacts, on a normalised patch ``[channels, *grid]``.

The robustness study tests with MONAI's and TorchIO's artifacts. Those need the whole scan before it is normalised,
and one of them takes as long as a training step.
"""

import math
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np
import torch
from monai.transforms import Randomizable
from torch import Tensor
from torch.fft import fftfreq, irfft, irfftn, rfft, rfftfreq, rfftn

Random = np.random.RandomState


def spread_over_grid(lines: list[Tensor]) -> Tensor:
    """The sum of one line of values for each axis."""
    return reduce(lambda total, line: total[..., None] + line, lines)


def brightness(rng: Random) -> float:
    """A guess at the scan's mean over its deviation, which normalising has removed."""
    return rng.uniform(2, 4.5)


def filter_along(image: Tensor, axis: int, gains: Tensor) -> Tensor:
    return irfft(rfft(image.movedim(axis, -1)) * gains, image.shape[axis]).movedim(-1, axis)


def gibbs(image: Tensor, rng: Random) -> Tensor:
    """k-space is cut off outside a ball."""
    *others, last = grid = image.shape[1:]
    lines = [*(fftfreq(n, device=image.device) for n in others), rfftfreq(last, device=image.device)]
    kept = spread_over_grid([line.square() for line in lines]) < rng.uniform(0.25, 0.6) ** 2
    return irfftn(rfftn(image, grid) * kept, grid)


def motion(image: Tensor, rng: Random) -> Tensor:
    """The outer k-space along one axis comes from the patient in other places."""
    axes = tuple(range(1, image.ndim))
    axis = axes[-1] if rng.rand() < 0.6 else axes[rng.randint(len(axes))]
    moved = sum(image.roll(rng.randint(-10, 11, len(axes)).tolist(), axes) for _ in range(2)) / 2
    outer = rfftfreq(image.shape[axis], device=image.device) > rng.uniform(0.07, 0.28)
    return image + filter_along(moved - image, axis, outer)


def ghosting(image: Tensor, rng: Random) -> Tensor:
    """Every n-th plane of k-space is weakened, apart from the centre."""
    axis, period = rng.randint(1, image.ndim), rng.randint(3, 9)
    gains = torch.ones(image.shape[axis] // 2 + 1, device=image.device)
    gains[rng.randint(1, period + 1) :: period] = rng.uniform(0, 0.7)
    return filter_along(image, axis, gains)


def spike(image: Tensor, rng: Random) -> Tensor:
    """One bright point in k-space is a plane wave, here up to three times as strong as the scan's mean.

    A scanner shows the magnitude of their sum.
    """
    phases = [torch.arange(n, device=image.device) * rng.uniform(-math.pi, math.pi) for n in image.shape[1:]]
    mean = brightness(rng)
    return (image + mean + mean * rng.uniform(0.2, 3) * (spread_over_grid(phases) + rng.uniform(0, 7)).cos()).abs()


def shading(image: Tensor, rng: Random) -> Tensor:
    """The brightness is multiplied by the exponential of a random cubic."""
    places = [torch.linspace(-0.8, 0.8, n, device=image.device) + rng.uniform(-0.2, 0.2) for n in image.shape[1:]]
    orders = np.indices([4] * len(places)).sum(0)
    field = image.new_tensor(rng.uniform(-0.6, 0.6, orders.shape) * (orders <= 3))
    for line in places:
        field = torch.tensordot(field, torch.linalg.vander(line, N=4), ([0], [1]))
    return (image + brightness(rng)) * field.exp()


def noise(image: Tensor, rng: Random) -> Tensor:
    generator = torch.Generator(image.device).manual_seed(rng.randint(2**31))
    return image + rng.uniform(0, 0.4) * torch.empty_like(image).normal_(generator=generator)


ARTIFACTS: dict[str, Callable[[Tensor, Random], Tensor]] = {
    each.__name__: each for each in (gibbs, motion, ghosting, spike, shading, noise)
}


class RandomArtifact(Randomizable):
    """Gives a patch at most one artifact, and changes its contrast and brightness a little.

    Args:
        shares: of the patches that get each of gibbs, motion, ghosting, spike, shading and noise.
        contrast: the most by which contrast (as a logarithm) and brightness (in deviations) change.
    """

    def __init__(self, *, shares: Mapping[str, float], contrast: float = 0.15) -> None:
        if shares.keys() - ARTIFACTS.keys() or min(shares.values(), default=0) < 0 or sum(shares.values()) > 1 + 1e-9:
            raise ValueError(f"shares must name some of {', '.join(ARTIFACTS)}, and add up to at most 1")
        self.artifacts = [ARTIFACTS[name] for name in sorted(shares)]
        self.limits, self.contrast = np.cumsum([shares[name] for name in sorted(shares)]), contrast

    def __call__(self, patch: dict[str, Tensor]) -> dict[str, Tensor]:
        image = patch["image"].as_subclass(Tensor)
        if (index := np.searchsorted(self.limits, self.R.rand(), "right")) < len(self.artifacts):
            # A corrupted scan is normalised afterwards, which gives it a clean one's mean and deviation.
            axes = list(range(1, image.ndim))
            deviation, mean = torch.std_mean(image, axes, keepdim=True)
            image = self.artifacts[index](image, self.R)
            new_deviation, new_mean = torch.std_mean(image, axes, keepdim=True)
            image = (image - new_mean) * (deviation / (new_deviation + 1e-6)) + mean
        gain, offset = self.R.uniform(-self.contrast, self.contrast, 2).tolist()
        return patch | {"image": image * math.exp(gain) + offset}
