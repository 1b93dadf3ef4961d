"""The chapter's losses. Labels are class indices ``[B, 1, *grid]``, or fractions ``[B, classes, *grid]``."""

from collections.abc import Sequence

import torch
from monai.losses import DiceLoss
from torch import Tensor, nn
from torch.nn import functional

from capsule_nets.nets import CapsuleOutput
from capsule_nets.ops.routing.reference import EPSILON, widened


def margin_loss(
    lengths: Tensor, present: Tensor, *, upper: float = 0.9, lower: float = 0.1, absent_weight: float = 0.5
) -> Tensor:
    """Eq. 1.3: ``y max(0, upper − |v|)² + λ (1 − y) max(0, |v| − lower)²``, summed over the classes (axis 1)."""
    too_short, too_long = (upper - lengths).relu(), (lengths - lower).relu()
    return (present * too_short.square() + absent_weight * (1 - present) * too_long.square()).sum(1).mean()


def masked_reconstruction_loss(reconstruction: Tensor, image: Tensor, mask: Tensor) -> Tensor:
    """Eq. 1.14: the mean squared error where ``mask`` is set, and 0 for an empty mask."""
    errors = (widened(reconstruction) - image).square() * mask
    return errors.sum() / (mask.sum() * image.shape[1]).clamp(min=1)


def calibrated_dice_loss(probabilities: Tensor, label: Tensor) -> Tensor:
    """``Σ(p − y)² / Σ(p² + y²)`` over the batch, by foreground class: the Dice loss with squares.

    No gradient goes through the divisor, so the best ``p`` is the mean of ``y``. The plain loss is best at a slightly
    larger mask, and a network that learns from its own masks would grow them round after round.
    """
    axes, found, wanted = (0, *range(2, label.ndim)), probabilities[:, 1:], label[:, 1:]
    sizes = (found.detach().square() + wanted.square()).sum(axes)
    return ((found - wanted).square().sum(axes) / (sizes + 1)).mean()


class WeightedTerms(nn.Module):
    """A weighted sum of losses. ``terms`` keeps the last call's, unweighted, for the log."""

    def __init__(self, **weights: float) -> None:
        super().__init__()
        self.weights = weights
        self.terms: dict[str, Tensor] = {}

    def total(self, terms: dict[str, Tensor]) -> Tensor:
        self.terms = {name: value.detach() for name, value in terms.items()}
        return torch.stack([self.weights[name] * value for name, value in terms.items()]).sum()


class CapsuleLoss(WeightedTerms):
    """Eq. 1.16: margin, class-weighted cross-entropy and masked reconstruction, and optionally Dice.

    Given plain logits in place of a :class:`CapsuleOutput`, it has only cross-entropy and Dice.

    Args:
        cross_entropy: the weight of that term, as are ``dice``, ``margin`` and ``reconstruction``.
        class_weights: for the cross-entropy, with the background first.
        margins: the lengths that present and absent capsules should pass.
        calibrated: take :func:`calibrated_dice_loss` for the Dice term.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        *,
        cross_entropy: float = 1.0,
        dice: float = 0.0,
        margin: float = 1.0,
        reconstruction: float = 0.1,
        class_weights: Sequence[float] | None = None,
        margins: Sequence[float] = (0.9, 0.1),
        calibrated: bool = False,
    ) -> None:
        super().__init__(cross_entropy=cross_entropy, dice=dice, margin=margin, reconstruction=reconstruction)
        self.register_buffer("class_weights", None if class_weights is None else torch.tensor(class_weights).float())
        self.upper, self.lower = margins
        self.dice = calibrated_dice_loss if calibrated else DiceLoss(include_background=False, batch=True)

    def forward(self, output: CapsuleOutput | Tensor, label: Tensor) -> Tensor:
        logits = widened(output.logits if isinstance(output, CapsuleOutput) else output).contiguous()
        log_probabilities = logits.log_softmax(1)
        one_hot = label if label.shape[1] > 1 else torch.zeros_like(logits).scatter_(1, label.long(), 1)
        by_class = (one_hot * log_probabilities).flatten(2).sum((0, 2)), one_hot.flatten(2).sum((0, 2))
        total, count = (
            each.sum() if self.class_weights is None else (each * self.class_weights).sum() for each in by_class
        )
        terms = {"cross_entropy": -total / count}
        if self.weights["dice"]:
            terms["dice"] = self.dice(log_probabilities.exp(), one_hot)
        if isinstance(output, CapsuleOutput):
            lengths = output.lengths
            # On a coarser grid, a class is present by the share of each cell that it fills.
            present = functional.interpolate(one_hot[:, -lengths.shape[1] :], lengths.shape[2:], mode="area")
            terms["margin"] = margin_loss(lengths, present, upper=self.upper, lower=self.lower)
            terms["reconstruction"] = masked_reconstruction_loss(
                output.reconstruction, output.image, one_hot[:, :1] < 0.5
            )
        return self.total(terms)


class FrameLoss(nn.Module):
    """The distance between poses ``[B, 3, 3]`` and rotations. Near 0 it is smooth, since no scan lies quite upright."""

    def forward(self, poses: Tensor, rotations: Tensor) -> Tensor:
        return ((poses - rotations).square().sum((1, 2)) + 0.05).sqrt().mean()


class PretextLoss(WeightedTerms):
    """Eq. 1.26, ``‖V_i − V_j‖₂``, kept from collapsing.

    Constant features minimise the distance alone. So it is measured against the features' spread over space,
    which leaves nothing to gain from shrinking them, and each view's features must also redraw the clean scan.
    """

    def __init__(self, *, consistency: float = 0.1, reconstruction: float = 1.0) -> None:
        super().__init__(consistency=consistency, reconstruction=reconstruction)

    def forward(self, output: tuple[Tensor, Tensor], clean: Tensor) -> Tensor:
        features, redrawn = (widened(tensor) for tensor in output)
        first, second = features.chunk(2)
        spread = (features - features.mean(list(range(2, features.ndim)), keepdim=True)).square().mean()
        distance = (((first - second).square().mean() + EPSILON) / (spread + EPSILON)).sqrt()
        error = functional.mse_loss(redrawn, torch.cat([clean, clean]))
        return self.total({"consistency": distance, "reconstruction": error})
