"""The definition of routing by agreement. Every kernel is tested against this file."""

from typing import Literal

import torch
from torch import Tensor

Agreement = Literal["dot", "cosine"]

# Added to squared lengths, so that lengths have a gradient at 0.
EPSILON = 1e-12


def widened(tensor: Tensor) -> Tensor:
    """At least float32: squared lengths overflow in fp16, and sums drift in bf16."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def length(capsules: Tensor, dim: int = 2, keepdim: bool = False) -> Tensor:
    """Euclidean length along the atoms, in float32 or better."""
    return (widened(capsules).square().sum(dim, keepdim=keepdim) + EPSILON).sqrt()


def squash(capsules: Tensor, dim: int = 2) -> Tensor:
    """Keep the direction and map the length into [0, 1): ``s |s| / (1 + |s|²)`` (Eq. 1.2)."""
    norm = length(capsules, dim, keepdim=True)
    return (capsules * (norm / (1 + norm * norm))).to(capsules.dtype)


def route(votes: Tensor, bias: Tensor, iterations: int = 3, agreement: Agreement = "dot") -> Tensor:
    """Algorithm 1 of the chapter, at every position of a grid.

    Args:
        votes: ``[B, children, parents, atoms, *grid]``. The grid may have any number of axes, or none.
        bias: ``[parents, atoms]``, added to the weighted sum of the votes.
        iterations: rounds of routing. With one, every coupling is ``1 / parents``.
        agreement: ``"dot"`` is ``vote · squash(sum)``; ``"cosine"`` is the cosine of vote and sum.

    Returns:
        The parent capsules, ``[B, parents, atoms, *grid]``, in the votes' dtype.
    """
    return squash(agree(widened(votes), bias, iterations, agreement)[0]).to(votes.dtype)


def agree(votes: Tensor, bias: Tensor, iterations: int, agreement: Agreement) -> tuple[Tensor, Tensor]:
    """The parents before they are squashed, and the logits of the couplings that made them."""
    bias = bias.reshape(bias.shape + (1,) * (votes.ndim - 4))
    logits = torch.zeros_like(votes[:, :, :, :1])
    total = votes.sum(1) / votes.shape[2] + bias
    vote_length = length(votes, 3, keepdim=True) if agreement == "cosine" and iterations > 1 else 1.0
    for _ in range(iterations - 1):
        target = total / length(total, keepdim=True) if agreement == "cosine" else squash(total)
        logits = logits + (votes * target.unsqueeze(1)).sum(3, keepdim=True) / vote_length
        total = (logits.softmax(2) * votes).sum(1) + bias
    return total, logits[:, :, :, 0]
