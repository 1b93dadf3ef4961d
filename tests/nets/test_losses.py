import math

import pytest
import torch
from helpers import relative_error
from torch.nn.functional import avg_pool3d

from capsule_nets import CapsuleLoss, CapsuleOutput, PretextLoss, SS3DCapsNet, margin_loss, masked_reconstruction_loss
from capsule_transforms.augmentation.views import VIEWS, view_pairs


def test_margin_loss_is_equation_1_3():
    lengths, present = torch.tensor([[0.6, 0.4, 0.05], [0.95, 0.1, 0.1]]), torch.tensor([[1.0, 0, 0], [1, 0, 0]])
    assert margin_loss(lengths, present) == pytest.approx((0.3**2 + 0.5 * 0.3**2) / 2)


def test_reconstruction_counts_only_the_mask():
    image, mask = torch.tensor([[[1.0, 2, 50], [3, 4, 60]]]), torch.tensor([[[True, True, False]]])
    assert masked_reconstruction_loss(torch.zeros(1, 2, 3), image, mask) == pytest.approx(30 / 4)
    assert masked_reconstruction_loss(torch.zeros(1, 2, 3), image, torch.zeros_like(mask)) == 0


def test_terms_and_their_weights():
    label = torch.tensor([[[[0, 0], [0, 1]]]])
    logits = torch.tensor([0.0, math.log(3)]).view(1, 2, 1, 1).expand(1, 2, 2, 2)
    output = CapsuleOutput(
        logits, torch.full((1, 2, 1, 1), 0.5), torch.zeros(1, 1, 2, 2), torch.full((1, 1, 2, 2), 2.0)
    )
    loss = CapsuleLoss(cross_entropy=2, dice=3, margin=5, reconstruction=7, class_weights=[1, 9])
    expected = {
        "cross_entropy": (3 * math.log(4) + 9 * math.log(4 / 3)) / 12,
        "dice": 1 - 2 * 0.75 / (3 + 1),
        "margin": 0.4**2 + 0.5 * 0.4**2,  # The two classes' shares of the one cell add up to 1.
        "reconstruction": 4,
    }
    total = loss(output, label)
    assert {name: float(value) for name, value in loss.terms.items()} == pytest.approx(expected, rel=1e-4)
    assert total == pytest.approx(sum(w * value for w, value in zip((2, 3, 5, 7), expected.values())), rel=1e-4)
    loss(logits, label)
    assert set(loss.terms) == {"cross_entropy", "dice"}


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_the_seven_views_differ_and_leave_the_image_alone(channels):
    image = torch.randn(channels, 10, 12, 10)
    before, views = image.clone(), [view(image) for view in VIEWS]
    assert torch.equal(image, before)
    assert len({tuple(view.flatten().tolist()) for view in views}) == 7
    assert all(view.shape == image.shape and view.any() for view in views)
    assert bool(views[1][0].any()) == (channels == 1)


def smooth_volumes(count=2):
    volumes = avg_pool3d(torch.randn(count, 1, 14, 14, 14), 5, 1)
    return volumes / volumes.std()


def spread_after_pretraining(loss):
    torch.manual_seed(0)
    pretext = SS3DCapsNet(1, 2).pretext()
    optimizer = torch.optim.Adam(pretext.parameters(), 0.02)
    for _ in range(120):
        clean = smooth_volumes()
        optimizer.zero_grad()
        loss(pretext(view_pairs(clean)), clean).backward()
        optimizer.step()
    clean = smooth_volumes(8)
    features, redrawn = pretext(clean)
    return features.std((2, 3, 4)).mean().item(), relative_error(redrawn, clean)


def test_the_pretext_task_does_not_collapse_where_the_printed_loss_does():
    def as_printed(output, _):
        return torch.dist(*output[0].chunk(2))

    assert spread_after_pretraining(as_printed)[0] < 0.01
    spread, error = spread_after_pretraining(PretextLoss())
    assert spread > 0.2
    assert error < 0.6
