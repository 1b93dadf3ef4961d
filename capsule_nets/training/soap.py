"""SOAP (Vyas et al., 2024): Adam, in the eigenbasis of the gradient's covariance along each axis of a weight.

Torch has none, and pytorch-optimizer's takes twice as long a step on these kernels.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer


def as_block(weight: Tensor) -> Tensor:
    """``[outputs, taps, inputs]``. Vectors stay as they are."""
    return weight if weight.ndim < 2 else weight.movedim(1, -1).reshape(len(weight), -1, weight.shape[1])


def from_block(block: Tensor, shape: torch.Size) -> Tensor:
    return block if len(shape) < 2 else block.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def turned(block: Tensor, bases: Iterable[Tensor]) -> Tensor:
    """Each product takes the first axis and puts it last, so that nothing is copied between them."""
    for basis in bases:
        block = (block.flatten(1).T @ basis).view(*block.shape[1:], -1)
    return block


class Soap(Optimizer):
    """Takes AdamW's place. A step costs more, but heavily augmented trainings need far fewer.

    Args:
        betas: the decay of the mean gradient; and that of its square and its covariances.
        weight_decay: decoupled, as in AdamW.
        refresh: the steps between eigendecompositions.
    """

    def __init__(
        self,
        params: Iterable,
        lr: float,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.01,
        refresh: int = 10,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "weight_decay": weight_decay, "refresh": refresh})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.update(weight, as_block(weight.grad), group)
        return loss

    @torch.no_grad()
    def update(self, weight: Tensor, gradient: Tensor, group: dict) -> None:
        if not (state := self.state[weight]):
            sizes = gradient.shape if weight.ndim > 1 else ()
            state |= {
                "step": 0,
                "mean": gradient.new_zeros(gradient.shape),
                "square": gradient.new_zeros(gradient.shape),
            }
            state["covariances"] = [gradient.new_zeros(size, size) for size in sizes]
            state["bases"] = [gradient.new_ones(size).diag() for size in sizes]
        step = state["step"] = state["step"] + 1
        (fast, slow), bases = group["betas"], state["bases"]
        for axis, covariance in enumerate(state["covariances"]):
            rows = gradient.movedim(axis, 0).flatten(1)
            covariance.addmm_(rows, rows.T, beta=slow, alpha=1 - slow)
            if step < group["refresh"] or step % group["refresh"] == 0:
                # Sorted by variance, so the squares keep their places. NaN is for the training to report.
                exact = covariance.nan_to_num().to("cpu" if covariance.is_mps else None).double()  # MPS has no float64.
                bases[axis] = torch.linalg.eigh(exact).eigenvectors.to(covariance)
        mean = turned(state["mean"].lerp_(gradient, 1 - fast), bases)
        square = state["square"].lerp_(turned(gradient, bases).square(), 1 - slow)
        change = from_block(turned(mean / square.sqrt().add_(1e-8), (basis.T for basis in bases)), weight.shape)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(change, alpha=group["lr"] * (1 - slow**step) ** 0.5 / (1 - fast**step))
