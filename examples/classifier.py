"""The original capsule classifier (Sabour, Frosst and Hinton, 2017; section 1.2), on drawn bars.

Run it with ``python examples/classifier.py``.
"""

import torch
from torch import Tensor, nn

from capsule_nets import LinearCapsule, length, margin_loss, squash

SIZE, CLASSES = 12, 3


class CapsNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.Conv2d(16, 4 * 8, 4, stride=2))
        self.classes = LinearCapsule((4 * 3 * 3, 8), (CLASSES, 16))
        self.decoder = nn.Sequential(nn.Linear(CLASSES * 16, 128), nn.ReLU(), nn.Linear(128, SIZE**2), nn.Sigmoid())

    def forward(self, images: Tensor) -> Tensor:
        """One capsule a class; its length is the class's score."""
        primary = self.features(images).unflatten(1, (4, 8)).movedim(2, -1).flatten(1, 3)
        return self.classes(squash(primary))

    def redraw(self, capsules: Tensor, present: Tensor) -> Tensor:
        return self.decoder((capsules * present[..., None]).flatten(1)).view(-1, 1, SIZE, SIZE)


def draw_bars(count: int) -> tuple[Tensor, Tensor]:
    """A horizontal, vertical or diagonal bar at a random place, in noise."""
    y, x = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    labels = torch.randint(CLASSES, (count,))
    bars = torch.stack([y, x, x - y + SIZE // 2])[labels] == torch.randint(2, SIZE - 2, (count, 1, 1))
    return (bars + 0.1 * torch.randn(count, SIZE, SIZE))[:, None], labels


def train(steps: int = 500) -> tuple[float, float]:
    """The accuracy and the reconstruction's mean squared error on new images."""
    network = CapsNet()
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(steps):
        images, labels = draw_bars(32)
        capsules, present = network(images), torch.eye(CLASSES)[labels]
        error = (network.redraw(capsules, present) - images).square().sum((1, 2, 3)).mean()
        optimizer.zero_grad()
        (margin_loss(length(capsules), present) + 0.005 * error).backward()
        optimizer.step()
    images, labels = draw_bars(500)
    with torch.no_grad():
        capsules = network(images)
        predicted = length(capsules).argmax(1)
        error = (network.redraw(capsules, torch.eye(CLASSES)[predicted]) - images).square().mean()
    return float((predicted == labels).float().mean()), float(error)


if __name__ == "__main__":
    print("Accuracy {:.1%}, reconstruction error {:.3f}".format(*train()))
