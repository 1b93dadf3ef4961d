"""Windows and the locator put every voxel in the right place."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blocks, dice, hidden_ball, metrics_of, read, relative_error, reoriented, run, save
from monai.bundle import ConfigParser
from torch.nn.functional import avg_pool3d

from capsule_nets.hardware import Hardware
from capsule_nets.inference import windows
from capsule_nets.inference.model import Model
from capsule_nets.runs.components import shared_pipeline
from capsule_nets.runs.plan import Plan
from capsule_nets.workflows import Locator, Segmenter, WindowInferer
from capsule_transforms.datasets.cases import Layout
from capsule_transforms.io.scans import Scan


@pytest.mark.parametrize("overlap", [0, 0.25, 0.9])
@pytest.mark.parametrize("shape", [(30, 9, 17), (3, 1, 40), (8, 8, 8), (11, 12, 13)])
def test_windows_cover_every_voxel_with_weights_that_add_to_one(shape, overlap):
    image = torch.randn(2, 2, *shape)
    assert relative_error(WindowInferer([8, 8, 8], overlap=overlap)(image, lambda x: 2 * x), 2 * image) < 1e-5


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_2d_network_sees_each_slice_between_its_neighbours(axis, monkeypatch):
    monkeypatch.setitem(windows.PIXELS_AT_ONCE, "cpu", 200)
    image, patch = torch.randn(1, 2, 19, 14, 20), [1 if k == axis else 8 for k in range(3)]
    seen = WindowInferer(patch, axis, 3)(image, lambda x: x.clone() if x.ndim == 4 else None)
    places = torch.arange(image.shape[2 + axis])
    expected = [image.index_select(2 + axis, (places + shift).clamp(0, places[-1])) for shift in (-1, 0, 1)]
    assert relative_error(seen, torch.cat(expected, 1)) < 1e-5


class Thresholds(torch.nn.Module):
    """Reads the classes of ``blocks`` off the brightness, which a fixed window has scaled to 0, 1 and 2."""

    def forward(self, image):
        return -20 * (image - torch.arange(3.0).view(3, *[1] * (image.ndim - 2))).abs()


@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIR", "SLA", "IAR"])
@pytest.mark.parametrize(("spacing", "axis"), [([1, 1.5, 2], None), ([1 / 3, 0.5, 2 / 3], None), ([9, 0.5, 2], 0)])
def test_the_mask_comes_back_on_the_scans_own_voxels(codes, spacing, axis):
    patch = [1 if k == axis else 8 for k in range(3)]
    labels, window = {0: "", 1: "a", 2: "b"}, [[0, 300, 50, 80]]
    plan = Plan(["MRI"], labels, {}, Layout(), None, spacing, patch, axis, 1, window, keep_axis=axis)
    (image, affine), (label, _) = (reoriented(voxels, codes) for voxels in blocks())
    parser = ConfigParser(shared_pipeline() | {"plan": plan.for_config(), "overlap": 0.25, "bundle_root": None})
    segmenter = Segmenter([Model.around(Thresholds(), plan, parser, Hardware.choose("cpu", "fp32"))])
    found = segmenter.segment(Scan(Path("a"), image[None], affine), probabilities=True)
    assert np.array_equal(found.classes, label)
    assert np.array_equal(found.probabilities.argmax(-1), label)


@pytest.mark.parametrize("slice_axis", [None, 0, 2])
def test_mirrored_inference_commutes_with_mirroring(slice_axis):
    slices, image = 1 if slice_axis is None else 3, torch.randn(1, 2, 8, 8, 8)
    network = (torch.nn.Conv3d if slice_axis is None else torch.nn.Conv2d)(2 * slices, 2, 3, padding=1)
    for axes, commutes in (([0, 1], True), ([], False)):
        inferer = WindowInferer([8, 8, 8], slice_axis, slices, mirror_axes=axes)
        with torch.no_grad():
            assert (relative_error(inferer(image.flip(2), network).flip(2), inferer(image, network)) < 1e-5) == commutes


def located(image, least_voxels=()):
    """Returns the mask, and the share of the scan that was looked at. Bright voxels are foreground."""
    seen = []

    def network(windows):
        seen.append(windows.numel())
        return torch.cat([torch.zeros_like(windows), 20 * (windows - 0.5)], 1)

    locator = Locator(zoom=[0.25] * 3, margin=[2] * 3, least_voxels=least_voxels)
    return WindowInferer([16] * 3, locator=locator)(image[None, None], network)[0].argmax(0), sum(seen) / image.numel()


def test_every_place_is_refined_and_the_rest_is_not_looked_at():
    image = torch.zeros(96, 96, 64)
    image[:9, 5:15, 20:30], image[60:70, 80:, 40:52] = 1, 1
    mask, share = located(image)
    assert torch.equal(mask, image.long()) and share < 0.1


def test_a_box_grows_along_what_the_coarse_look_missed():
    image = torch.zeros(96, 96, 64)
    image[40:50, 40:50, 20:30], image[50:62, 44, 24] = 1, 1
    assert avg_pool3d(image[None], 4)[0, 13:].max() < 0.1
    mask, share = located(image)
    assert torch.equal(mask, image.long()) and share < 0.2


@pytest.mark.parametrize("has_decoy", [False, True])
def test_a_locator_that_misses_does_not_cost_the_mask(has_decoy):
    image = torch.zeros(96, 96, 64)
    image[8:88, 8:88, 30], image[:6, :6, :6] = 1, has_decoy
    assert torch.equal(located(image, least_voxels=[6000])[0], image.long())


def test_a_trained_network_locates_and_refines_in_every_command(located_run, balls, tmp_path):
    image, label = hidden_ball(50)
    assert read(located_run / "configs/inference.json")["inferer"]["locator"]["zoom"][0] < 0.7
    assert metrics_of(located_run)["mean_dice"] > 0.85
    assert dice(Segmenter.load(located_run, located_run)(image, affine=np.eye(4)), label) > 0.85
    quick = {"axes": ["z"], "angles": [30], "artifacts": [], "sensitivity": False, "max_cases": 1}
    run(located_run, located_run / "configs/robustness.yaml", dataset_dir=balls, output_dir=tmp_path / "study", **quick)
    assert metrics_of(tmp_path / "study")["scores"][1]["mean_dice"] > 0.8
    scan = save(tmp_path / "a.nii", image, np.eye(4))
    run(located_run, located_run / "configs/capsules.yaml", dataset_dir=scan, output_dir=tmp_path, atoms=[])
    assert (tmp_path / "a_capsules.html").read_text("utf-8").count("<img") == 8
