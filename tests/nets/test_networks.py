"""The contract that every network keeps, and what is particular to each."""

import json
import os
import runpy
from argparse import Namespace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import BUNDLES, ROOT, SHARED, needs_shared, relative_error
from monai.bundle import ConfigParser
from monai.inferers import SlidingWindowInferer
from monai.networks.blocks import Convolution

import capsule_nets
from capsule_nets import CapsuleLoss, ConvCapsule, EMSegCaps2D, SegCaps2D, SegCaps3D, SS3DCapsNet, UCaps3D, length
from capsule_nets.nets.blocks import InstanceNorm
from capsule_nets.nets.reference import AUTHORS
from capsule_nets.ops.convolution import convolve_densely

NETWORKS = {
    "ucaps": (UCaps3D, 3),
    "ucaps with the authors' blocks": (partial(UCaps3D, norm="instance", act="prelu", shared=False, vote_bias=True), 3),
    "ucaps 2d": (partial(UCaps3D, spatial_dims=2), 2),
    "ss": (SS3DCapsNet, 3),
    "segcaps 3d": (SegCaps3D, 3),
    "multi-segcaps": (SegCaps2D, 2),
    "binary segcaps": (partial(SegCaps2D, background_capsule=False), 2),
    "em-segcaps": (EMSegCaps2D, 2),
}


@pytest.mark.parametrize(("make", "dims"), NETWORKS.values(), ids=NETWORKS)
class TestContract:
    @pytest.mark.parametrize("grid", [(16, 16, 16), (13, 7, 18), (1, 9, 1), (1, 1, 1)])
    def test_any_size_gives_one_tensor_of_logits(self, make, dims, grid):
        logits = make(in_channels=2, out_channels=4).eval()(torch.randn(2, 2, *grid[:dims]))
        assert logits.shape == (2, 4, *grid[:dims])
        assert logits.isfinite().all()

    def test_items_of_a_batch_do_not_mix(self, make, dims):
        network, images = make(1, 3).eval(), torch.randn(3, 1, *[10] * dims)
        assert relative_error(network(images)[1:2], network(images[1:2])) < 1e-4

    @pytest.mark.parametrize("bf16", [False, True])
    def test_every_weight_gets_a_gradient_from_the_three_losses(self, make, dims, bf16):
        network, loss = make(2, 3), CapsuleLoss()
        label = torch.randint(3, (2, 1, *[9] * dims))
        with torch.autocast("cpu", enabled=bf16):
            output = network(torch.randn(2, 2, *[9] * dims), label)
        loss(output, label).backward()
        assert set(loss.terms) == {"cross_entropy", "margin", "reconstruction"}
        assert [name for name, p in network.named_parameters() if not 0 < p.grad.abs().sum() < torch.inf] == []

    def test_nothing_is_made_on_another_device_than_the_input(self, make, dims):
        """The meta device refuses to meet a CPU tensor, as a card does."""
        network, loss = make(1, 3).to("meta"), CapsuleLoss(dice=1, class_weights=[1, 2, 3]).to("meta")
        image, label = torch.empty(2, 1, *[8] * dims, device="meta"), torch.empty(2, 1, *[8] * dims, device="meta")
        loss(network(image, label), label).backward()
        capsule_nets.Soap(network.parameters(), lr=0.1).step()
        assert all(weight.grad.is_meta for weight in network.parameters())

    def test_a_blank_patch_gives_finite_gradients(self, make, dims):
        network, label = make(1, 3), torch.zeros(2, 1, *[8] * dims)
        CapsuleLoss(dice=1)(network(label, label), label).backward()
        assert all(p.grad.isfinite().all() for p in network.parameters())

    def test_save_and_load(self, make, dims, tmp_path):
        first, second, image = make(1, 2).eval(), make(1, 2).eval(), torch.randn(1, 1, *[8] * dims)
        torch.save(first.state_dict(), tmp_path / "weights.pt")
        second.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
        assert torch.equal(first(image), second(image))

    def test_compiles_as_one_graph(self, make, dims):
        network, image = make(1, 2).eval(), torch.randn(1, 1, *[8] * dims)
        torch.compiler.reset()
        assert relative_error(torch.compile(network, fullgraph=True, backend="eager")(image), network(image)) < 1e-5

    @pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
    def test_a_trace_holds_at_another_size_without_the_kernel(self, make, dims):
        network, image = make(1, 2).eval(), torch.randn(2, 1, *(11, 17, 14)[:dims])
        traced = torch.jit.trace(network, torch.randn(1, 1, *[8] * dims), check_trace=False)
        assert "capsule_nets::" not in str(traced.inlined_graph)
        assert "PythonOp" not in str(traced.inlined_graph)
        assert relative_error(traced(image), network(image)) < 1e-4

    def test_works_with_monais_inferer(self, make, dims):
        network, image = make(1, 2).eval(), torch.randn(1, 1, *[8] * (dims - 1), 16)
        halves = torch.cat([network(half) for half in image.chunk(2, -1)], -1)
        assert relative_error(SlidingWindowInferer([8] * dims, overlap=0)(image, network), halves) < 1e-4

    @pytest.mark.gpu
    def test_cuda_agrees_with_the_cpu(self, make, dims):
        network, image = make(1, 3).eval(), torch.randn(2, 1, *[12] * dims)
        label, results = torch.randint(3, image.shape), []
        for device in ("cpu", "cuda"):
            inputs = image.to(device).requires_grad_()
            output = network.to(device)(inputs, label.to(device))
            results.append((*output[:3], *torch.autograd.grad(CapsuleLoss()(output, label.to(device)), inputs)))
        assert all(relative_error(*pair) < 1e-3 for pair in zip(*results))


def count(network):
    return sum(parameter.numel() for parameter in network.parameters())


def from_overlays(bundle, *overlays, channels=1, classes=3):
    files = [str(BUNDLES / bundle / "configs" / f"{name}.yaml") for name in ("train", *overlays)]
    config = ConfigParser.load_config_files(files) | {"in_channels": channels, "out_channels": classes}
    return ConfigParser(config).get_parsed_content("network_def")


def test_published_sizes():
    assert count(UCaps3D(1, 3, **AUTHORS)) == 6_548_632
    assert count(UCaps3D(2, 4, **AUTHORS | {"shared": True})) == 3_368_362
    assert count(from_overlays("segcaps_2d", "paper", "binary_paper", classes=2)) == pytest.approx(1.43e6, rel=0.01)
    assert count(from_overlays("segcaps_3d", "paper")) == pytest.approx(7.0e6, rel=0.02)
    assert count(from_overlays("unet_3d", "paper")) == pytest.approx(5.7e6, rel=0.01)


@pytest.mark.parametrize("overlays", [(), ("paper",)])
def test_ss_3dcapsnet_is_ucaps(overlays):
    ours, theirs = (from_overlays(bundle, *overlays) for bundle in ("ss_3dcapsnet", "ucaps_3d"))
    ours.load_state_dict(theirs.state_dict())
    image = torch.randn(1, 1, 8, 8, 8)
    assert torch.equal(ours.eval()(image), theirs.eval()(image))


def test_the_original_segcaps_thresholds_one_capsule_at_a_half():
    network, image = SegCaps2D(1, 2, background_capsule=False), torch.randn(4, 1, 16, 16)
    output = network(image, torch.ones(4, 1, 16, 16))
    assert output.lengths.shape[1] == 1
    assert 0 < (output.lengths > 0.5).float().mean() < 1
    assert torch.equal(output.logits.argmax(1) == 1, output.lengths[:, 0] > 0.5)


def oracle_checkpoint(name, path, **more):
    def tensor(entry):
        noise = np.random.RandomState(entry["seed"]).standard_normal(entry["shape"])
        return torch.tensor(entry["mean"] + entry["std"] * noise, dtype=torch.float32)

    entries = json.loads((SHARED / "oracle" / f"{name}.json").read_text())
    torch.save({"state_dict": {entry["key"]: tensor(entry) for entry in entries}} | more, path)
    return path


@needs_shared
@pytest.mark.parametrize("name", ["ucaps_hippocampus", "ucaps_iseg"])
def test_reference_checkpoint_reproduces_the_authors_network(name, tmp_path):
    path = oracle_checkpoint(name, tmp_path / "model.ckpt", hyper_parameters=Namespace(lr=1), epoch=3)
    oracle = {key: torch.tensor(value) for key, value in np.load(SHARED / "oracle" / f"{name}.npz").items()}
    image = oracle["image"].float().requires_grad_()
    logits = capsule_nets.load_reference_checkpoint(path)(image)
    logits.square().sum().backward()
    assert relative_error(logits, oracle["logits"]) < 1e-5
    assert relative_error(image.grad, oracle["image_grad"]) < 1e-4


@pytest.mark.parametrize("zipped", [True, False])
def test_reference_checkpoint_runs_no_code(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "extra": MakesAFolder()}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match="a.ckpt"):
        capsule_nets.load_reference_checkpoint(tmp_path / "a.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dims", [2, 3])
def test_each_child_type_votes_through_its_own_window(dims, transposed, shared):
    layer = ConvCapsule(
        dims, (3, 4), (2, 5), kernel_size=3 + transposed, stride=2, transposed=transposed, shared=shared
    )
    children = torch.randn(2, 3, 4, *(5, 6, 4)[:dims])
    convolve = getattr(torch, f"conv{'_transpose' if transposed else ''}{dims}d")
    kernels = [layer.conv.weight] * 3 if shared else layer.conv.weight.chunk(3)
    votes = torch.stack([convolve(children[:, i], kernels[i], None, 2, 1) for i in range(3)], 1).unflatten(2, (2, 5))
    assert votes.shape[4:] == ((10, 12, 8) if transposed else (3, 3, 2))[:dims]
    assert relative_error(layer(children), capsule_nets.ops.routing.reference.route(votes, layer.bias)) < 1e-5


@pytest.mark.parametrize("dims", [2, 3])
def test_the_dense_form_of_separate_kernels_is_the_same_convolution(dims):
    layer = ConvCapsule(dims, (3, 4), (2, 5), stride=2, shared=False, vote_bias=True)
    features = torch.randn(2, 12, *[5] * dims)
    assert relative_error(convolve_densely(layer.conv, features), layer.conv(features)) < 1e-5


def test_matrix_capsules_vote_by_matrix_product():
    layer, children = capsule_nets.MatrixCapsule(1, 2, kernel_size=1), torch.randn(1, 1, 17, 1, 1)
    expected = layer.weight[0] @ children[0, 0, :16, 0, 0].view(4, 4)
    assert relative_error(layer(children)[0, :, :16, 0, 0], expected.flatten(1)) < 1e-4


def test_capsules_neither_vanish_nor_saturate_at_the_start():
    lengths = []
    for network in (UCaps3D(1, 3), SegCaps3D(1, 3), from_overlays("segcaps_3d", "paper")):
        for layer in (each for each in network.modules() if isinstance(each, ConvCapsule)):
            layer.register_forward_hook(lambda _, __, output: lengths.append(length(output).mean().item()))
        network(torch.randn(2, 1, 16, 16, 16))
    assert min(lengths) > 0.15 and max(lengths) < 0.9


def test_instance_norm_is_torchs():
    features, grad = (3 + torch.randn(2, 3, 4, 5, 6)).requires_grad_(), torch.randn(2, 3, 4, 5, 6)
    outputs = InstanceNorm()(features), torch.nn.functional.instance_norm(features)
    assert relative_error(*outputs) < 1e-5
    assert relative_error(*(torch.autograd.grad(output, features, grad)[0] for output in outputs)) < 1e-5


def test_reconstruction_under_a_mask_equals_the_masked_reconstruction():
    layer, features = capsule_nets.Reconstruction(4, (5, 6), 2), torch.randn(2, 4, 3, 5)
    mask = torch.rand(2, 1, 3, 5) < 0.4
    assert relative_error(layer(features, mask), layer(features) * mask) < 1e-6


def test_layers_and_squash_are_known_to_monai():
    config = {"_target_": "capsule_nets.ConvCapsule", "spatial_dims": 2, "children": [1, 4], "parents": [2, 3]}
    assert ConfigParser({"layer": config}).layer(torch.randn(1, 1, 4, 5, 5)).shape == (1, 2, 3, 5, 5)
    block, image = Convolution(2, 1, 4, act="squash", norm=None), torch.randn(1, 1, 5, 5)
    before = block.conv(image).norm(dim=1)
    assert relative_error(block(image).norm(dim=1), before**2 / (1 + before**2)) < 1e-5


def test_the_classifier_example_learns():
    accuracy, error = runpy.run_path(str(ROOT / "examples/classifier.py"))["train"]()
    assert accuracy > 0.95
    assert error < 0.06  # Drawing nothing gives about 0.09.
