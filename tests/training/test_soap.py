import io

import pytest
import torch
from torch import nn

from capsule_nets import Soap


def descend(optimizer, loss, steps):
    for _ in range(steps):
        optimizer.step(lambda: (optimizer.zero_grad(), loss().backward()))
    return loss().item()


@pytest.mark.parametrize("shape", [(5,), (), (1, 1, 1, 1, 1)])
def test_is_adamw_where_there_is_nothing_to_turn(shape):
    torch.manual_seed(0)
    start, target = torch.randn(2, *shape)
    ends = []
    for kind in (Soap, torch.optim.AdamW):
        weight = nn.Parameter(start.clone())
        optimizer = kind([weight, nn.Parameter(torch.ones(2))], 0.05, (0.9, 0.99), weight_decay=0.3)
        descend(optimizer, lambda weight=weight: (weight - target).square().sum(), 30)
        ends.append(weight)
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["outputs", "inputs", "taps"])
def test_undoes_correlations_that_stall_adamw(axis):
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(12, 12)).Q * torch.logspace(0, -2, 12)
    target, left = torch.randn(12, 12, 12), {}
    for kind in (Soap, torch.optim.AdamW):
        weight = nn.Parameter(torch.zeros_like(target))

        def regression(weight=weight):
            errors = (weight - target).movedim(axis, -1) @ mixing @ torch.randn(12, 16)
            return (errors + 0.01 * torch.randn_like(errors)).square().sum()

        optimizer = kind([weight], 0.1, (0.9, 0.99), weight_decay=0)
        for rate in (0.1, 0.05, 0.01):
            optimizer.param_groups[0]["lr"] = rate
            descend(optimizer, regression, 100)
        left[kind] = (weight - target).square().mean()
    assert left[Soap] < left[torch.optim.AdamW] / 10


def test_resumes_exactly():
    def start():
        torch.manual_seed(0)
        conv, image = nn.Conv3d(3, 4, 3).to(memory_format=torch.channels_last_3d), torch.randn(2, 3, 5, 5, 5)
        return conv, Soap(conv.parameters(), 0.01, refresh=3), lambda: conv(image).square().mean()

    conv, optimizer, loss = start()
    descend(optimizer, loss, 4)
    torch.save([conv.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    *parts, resumed_loss = start()
    for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        part.load_state_dict(state)
    assert descend(parts[1], resumed_loss, 6) == descend(optimizer, loss, 6)


def test_leaves_divergence_for_the_training_to_report():
    weight = nn.Parameter(torch.ones(6, 6))
    descend(Soap([weight], 0.1), lambda: (weight * torch.nan).sum(), 2)
    assert weight.isnan().all()
