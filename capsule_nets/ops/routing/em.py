"""EM routing of matrix capsules (Hinton, Sabour and Frosst, 2018)."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from capsule_nets.ops.routing.reference import widened

# With a much lower floor, densities in 16 dimensions make every assignment all or nothing, and training stalls.
VARIANCE_FLOOR = 0.2
FINAL_SHARPNESS = 0.25
MASS_FLOOR = 1e-6


def em_route(
    votes: Tensor, activations: Tensor, beta_a: Tensor, beta_u: Tensor, iterations: int = 3
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit one Gaussian a parent to the children's votes.

    M step: with ``r = R · a_child``, each parent takes the r-weighted mean and variance of its votes, and the
    activation ``a = logistic(λ (β_a − Σr · Σ_h (β_u + ½ ln σ²_h)))``; λ rises with each iteration. ``Σr`` is divided
    by the children per parent (Gritzman, 2019), so that the cost does not grow with the layer.
    E step: ``R = softmax over parents (ln a + log-density of the vote)``.

    Args:
        votes: ``[B, children, parents, atoms, *grid]``.
        activations: the children's, in [0, 1]: ``[B, children, *grid]``.
        beta_a: ``[parents]``.
        beta_u: ``[parents]``.

    Returns:
        The poses ``[B, parents, atoms, *grid]``, the logits of their activations ``[B, parents, *grid]``, and the
        last assignments ``[B, children, parents, *grid]``.
    """
    votes = widened(votes)
    children, parents = votes.shape[1:3]
    beta_a, beta_u = (beta.reshape((parents,) + (1,) * (votes.ndim - 3)) for beta in (beta_a, beta_u))
    activations = activations[:, :, None, None]
    assignments = torch.full_like(activations, 1 / parents)
    for step in range(1, iterations + 1):
        weights = assignments * activations
        mass = weights.sum(1, keepdim=True)
        weights = weights / (mass + MASS_FLOOR)
        mean = (weights * votes).sum(1, keepdim=True)
        deviations = (votes - mean).square()
        variance = (weights * deviations).sum(1, keepdim=True) + VARIANCE_FLOOR
        log_spread = 0.5 * variance.log().sum(3, keepdim=True)
        cost = mass * (parents / children) * (votes.shape[3] * beta_u + log_spread)
        logits = FINAL_SHARPNESS * step / iterations * (beta_a - cost)
        if step < iterations:
            distances = (deviations * (0.5 / variance)).sum(3, keepdim=True)
            assignments = (logsigmoid(logits) - log_spread - distances).softmax(2)
    return mean[:, 0], logits[:, 0, :, 0], assignments[:, :, :, 0].expand_as(votes[:, :, :, 0])


def vote(children: Tensor, weight: Tensor) -> Tensor:
    """Poses are stored transposed, so that Wᵀ·Mᵀ leaves the votes in the order that routing reads."""
    votes = weight.flatten(1, 2) @ children[:, :, :16].unflatten(2, (4, 4)).flatten(3)
    return votes.reshape(children.shape[:2] + (-1, 16) + children.shape[3:])


def vote_and_route(children: Tensor, weight: Tensor, beta_a: Tensor, beta_u: Tensor, iterations: int) -> Tensor:
    """``[B, children, 17, *grid]``, each a pose and an activation, to ``[B, parents, 17, *grid]``, with its logit."""
    pose, logits, _ = em_route(vote(children, weight), children[:, :, 16], beta_a, beta_u, iterations)
    return torch.cat([pose, logits.unsqueeze(2)], 2)
