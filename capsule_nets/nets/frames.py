"""A capsule whose pose is the anatomy's frame: which way its R, A and S point in a scan."""

import torch
from torch import Tensor, nn

from capsule_nets.ops.convolution import CONVOLUTIONS, channels_last


class FrameCapsule(nn.Module):
    """Each place of a coarse view ``[B, channels, n, n, n]`` votes for a frame, and says how present the anatomy is.

    The pose ``[B, 3, 3]`` is the votes' mean by presence, with the anatomy's axes as columns. It is trained towards
    the true rotation, and stays short along any axis that the votes disagree on.
    """

    def __init__(self, in_channels: int, width: int = 16) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for times, stride in ((1, 2), (2, 1), (4, 2), (4, 1), (6, 2), (6, 1)):
            convolution = CONVOLUTIONS[3](in_channels, in_channels := times * width, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm3d(in_channels), nn.ReLU(inplace=True)]
        self.features, self.vote = nn.Sequential(*layers), nn.Linear(in_channels, 10)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, views: Tensor) -> Tensor:
        votes = self.vote(self.features(channels_last(views)).movedim(1, -1).flatten(1, 3)).float()
        return (votes[..., :1].softmax(1) * votes[..., 1:]).sum(1).unflatten(1, (3, 3))
