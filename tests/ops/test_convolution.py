"""Each faster or leaner form of a layer against the plain one."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from helpers import relative_error
from monai.networks.nets import BasicUNet
from torch import nn

from capsule_nets import ConvCapsule
from capsule_nets.hardware import Hardware
from capsule_nets.ops import slabs, spectral, winograd
from capsule_nets.ops.convolution import convolve, make_safe


def with_gradients(function, module, inputs):
    output = function(inputs.requires_grad_())
    torch.manual_seed(1)
    return output, *torch.autograd.grad(output, (inputs, *module.parameters()), torch.randn(output.shape))


@pytest.mark.parametrize("values_at_once", [1, 2**24])
@pytest.mark.parametrize(
    ("shape", "kernel", "dilation"),
    [((2, 8, 8, 8), 5, 1), ((1, 13, 9, 37), 5, 3), ((2, 41, 32, 33), 3, 2), ((3, 70, 5), 5, 1), ((1, 2, 3), 7, 1)],
)
def test_spectral_convolution(monkeypatch, shape, kernel, dilation, values_at_once):
    monkeypatch.setattr(spectral, "is_faster", lambda *_: True)
    monkeypatch.setattr(spectral, "VALUES_AT_ONCE", values_at_once)
    conv = (nn.Conv2d if len(shape) == 3 else nn.Conv3d)(3, 4, kernel, 1, kernel // 2 * dilation, dilation)
    features = torch.randn(shape[0], 3, *shape[1:])
    results = (with_gradients(function, conv, features) for function in (lambda x: convolve(conv, x), conv))
    assert max(relative_error(*pair) for pair in zip(*results)) < 1e-5


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((2, 8, 5, 9, 7), 16), ((1, 24, 53, 4, 6), 32), ((3, 16, 1, 2, 3), 16), ((5, 8, 17, 22), 48), ((1, 40, 3, 1), 16)],
)
def test_winograd_convolution(monkeypatch, request, shape, outputs, threads):
    monkeypatch.setattr(winograd, "FEWEST_TILES", 0)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    conv, features = (nn.Conv2d if len(shape) == 4 else nn.Conv3d)(shape[1], outputs, 3, 1, 1), torch.randn(shape)
    ours, plain = (with_gradients(function, conv, features) for function in (lambda x: convolve(conv, x), conv))
    assert "Winograd" in ours[0].grad_fn.next_functions[0][0].name()
    assert max(relative_error(*pair) for pair in zip(ours, plain)) < 1e-5


def test_winograd_keeps_a_nan_to_its_own_scan():
    conv, features = nn.Conv3d(8, 16, 3, 1, 1), torch.randn(2, 8, 4, 16, 16)
    features[0] = torch.nan
    assert winograd.is_faster(features, conv.weight, 1)
    assert relative_error(convolve(conv, features)[1], conv(features)[1]) < 1e-5


def test_the_baseline_gets_the_same_convolutions():
    plain, image = BasicUNet(2, 1, 2, (16,) * 6, norm="batch"), torch.randn(2, 1, 32, 48)
    placed = Hardware.choose("cpu", "fp32").place(deepcopy(plain))
    assert "Winograd" in placed.conv_0.conv_1.conv(torch.randn(2, 16, 32, 48)).grad_fn.next_functions[0][0].name()
    assert relative_error(placed(image), plain(image)) < 1e-4


def test_the_published_stem_is_spectral_in_both_precisions():
    conv, features = nn.Conv3d(32, 64, 5, 1, 4, 2, bias=False), torch.randn(1, 32, 16, 16, 16)
    with torch.autocast("cpu"):
        if not spectral.is_faster(features, conv.weight, 2):
            pytest.skip("this CPU has matrix units")
        rounded = with_gradients(lambda x: convolve(conv, x), conv, features.bfloat16())
    exact = with_gradients(lambda x: convolve(conv, x), conv, features)
    assert "Spectral" in exact[0].grad_fn.name() and rounded[0].dtype == torch.bfloat16
    assert max(relative_error(*pair) for pair in zip(rounded, exact)) < 1e-2


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_the_forms_for_one_small_scan(kernel, stride):
    conv, features = nn.Conv3d(3, 4, kernel, stride, kernel // 2), torch.randn(1, 3, 5, 6, 7)
    results = (with_gradients(function, conv, features) for function in (lambda x: convolve(conv, x), conv))
    assert max(relative_error(*pair) for pair in zip(*results)) < 1e-5


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("grid", "kernel", "stride"), [((7, 4, 5), 3, 2), ((6, 4, 5), 5, 1), ((8, 9), 1, 2)])
def test_slabs_give_what_whole_votes_give(monkeypatch, grid, kernel, stride, shared, bf16):
    layer = ConvCapsule(len(grid), (3, 4), (2, 5), kernel_size=kernel, stride=stride, shared=shared, vote_bias=True)
    children = torch.randn(2, 3, 4, *grid)

    def forward(inputs):
        with torch.autocast("cpu", enabled=bf16):
            return layer(inputs)

    whole = with_gradients(forward, layer, children)
    monkeypatch.setattr(slabs, "MOST_VOTES_WHOLE", 0)
    monkeypatch.setattr(slabs, "VOTES_IN_A_SLAB", 1100)
    in_slabs = with_gradients(forward, layer, children)
    assert "InSlabs" in in_slabs[0].grad_fn.name()
    assert max(relative_error(*pair) for pair in zip(in_slabs, whole)) < (2e-2 if bf16 else 1e-5)


@pytest.mark.parametrize(("grid", "stride"), [((2, 2, 2), 1), ((2, 6, 8), 1), ((2, 4, 1), 2), ((3, 3, 3), 2)])
def test_bf16_gradients_hold_on_a_grid_smaller_than_the_kernel(grid, stride):
    conv = torch.nn.Conv3d(16, 32, 3, stride, 1).to(memory_format=torch.channels_last_3d)
    features = torch.randn(8, 16, *grid).contiguous(memory_format=torch.channels_last_3d)
    (expected,) = torch.autograd.grad(conv(features).square().sum(), conv.weight)
    with torch.autocast("cpu"):
        ours = convolve(conv, features)
        make_safe(conv)
        outputs = ours, conv(features)
    for output in outputs:
        assert relative_error(torch.autograd.grad(output.float().square().sum(), conv.weight)[0], expected) < 0.02
