"""The architectures.

Each maps ``[B, in_channels, *grid]`` to logits ``[B, out_channels, *grid]``, in training as in evaluation. Called
with the ``label`` too, it returns a :class:`CapsuleOutput`, with what the margin and reconstruction losses need.
"""

from typing import NamedTuple

from torch import Tensor


class CapsuleOutput(NamedTuple):
    logits: Tensor  # [B, classes, *grid]
    lengths: Tensor  # [B, classes, *any grid], in [0, 1]; the background's capsule may be left out
    reconstruction: Tensor  # [B, channels, *grid], 0 where the label is background
    image: Tensor
