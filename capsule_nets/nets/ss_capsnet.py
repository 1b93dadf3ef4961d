"""SS-3DCapsNet (section 1.4.4): 3D-UCaps with a stem that first learns from unlabelled scans."""

from torch import Tensor, nn

from capsule_nets.nets.ucaps import UCaps3D
from capsule_nets.ops.convolution import CONVOLUTIONS, channels_last


class Pretext(nn.Module):
    """A stem, and a head that redraws the clean scan from its features. The head is dropped after pre-training."""

    def __init__(self, stem: nn.Module, features: int, channels: int, spatial_dims: int) -> None:
        super().__init__()
        self.stem, self.head = stem, CONVOLUTIONS[spatial_dims](features, channels, 1)

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Features and redrawn scans, for a batch of all first views followed by all second views."""
        features = self.stem(channels_last(views))
        return features, self.head(features)


class SS3DCapsNet(UCaps3D):
    """Takes the arguments of :class:`UCaps3D`, and has the same weights."""

    def pretext(self) -> Pretext:
        """The network for the pretext task. It shares this network's stem, so training it trains that."""
        return Pretext(self.stem, self.stem_channels, self.in_channels, self.spatial_dims)
