"""Resampling, windows and patches put every voxel in the right place."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import AFFINE, blocks, decathlon, relative_error, reoriented
from monai.transforms import Compose, RandFlipd, RandGaussianNoised
from torch.nn.functional import interpolate

from capsule_nets.workflows import Segmenter, WindowInferer, inferer
from capsule_nets.workflows.hardware import Hardware
from capsule_nets.workflows.segmenter import Model
from capsule_transforms import InputError, preprocess
from capsule_transforms.datasets import find_data_set
from capsule_transforms.inputs import Layout
from capsule_transforms.patches import Patches, prepare_cases
from capsule_transforms.plan import Plan, fit_patch
from capsule_transforms.scans import Scan

CPU = torch.device("cpu")
PLAN = Plan(["MRI"], {0: "", 1: "a", 2: "b"}, {}, Layout(), None, [1, 1.5, 2], [8, 8, 8], None, 1, [None])


@pytest.mark.parametrize("seed", range(12))
def test_streamed_resampling_is_trilinear(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(preprocess, "VALUES_AT_ONCE", int(rng.integers(1, 2000)))
    volume, shape = torch.randn(2, *rng.integers(1, 30, 3).tolist()), rng.integers(1, 30, 3).tolist()
    shape[0] = volume.shape[1] if seed < 3 else shape[0]
    parts = preprocess.resample_rows(iter(volume.split(int(rng.integers(1, 9)), 1)), volume.shape[1], shape, 2)
    assert relative_error(torch.cat(list(parts), 1), interpolate(volume[None], shape, mode="trilinear")[0]) < 1e-5


@pytest.mark.parametrize("overlap", [0, 0.25, 0.9])
@pytest.mark.parametrize("shape", [(30, 9, 17), (3, 1, 40), (8, 8, 8), (11, 12, 13)])
def test_windows_cover_every_voxel_with_weights_that_add_to_one(shape, overlap):
    image = torch.randn(2, 2, *shape)
    assert relative_error(WindowInferer([8, 8, 8], overlap=overlap)(image, lambda x: 2 * x), 2 * image) < 1e-5


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_2d_network_sees_each_slice_between_its_neighbours(axis, monkeypatch):
    monkeypatch.setitem(inferer.PIXELS_AT_ONCE, "cpu", 200)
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
    plan = replace(PLAN, spacing=spacing, slice_axis=axis, patch_size=patch, windows=[[0, 300, 50, 80]])
    (image, affine), (label, _) = (reoriented(voxels, codes) for voxels in blocks())
    segmenter = Segmenter([Model(Thresholds(), plan, WindowInferer(patch, axis), Hardware(CPU, False))])
    classes, probabilities = segmenter.segment(Scan(Path("a"), image[None], affine), keep_probabilities=True)
    assert np.array_equal(classes, label)
    assert np.array_equal(probabilities.argmax(-1), label)


def test_a_spacing_in_the_wrong_unit_is_refused():
    with pytest.raises(InputError, match=r"a\.nii has voxels of .* unit"):
        preprocess.prepare_image(Scan(Path("a.nii"), blocks()[0][None], AFFINE * [1e-3, 1e-3, 1e-3, 1]), PLAN)


@pytest.mark.parametrize(
    ("shape", "spacing", "axis", "patch"),
    [
        ((35, 50, 36), (1, 1, 1), None, [32, 48, 32]),
        ((320, 320, 115), (1.25, 1.25, 1.37), None, [64, 64, 64]),
        ((320, 320, 20), (0.6, 0.6, 4), None, [128, 128, 16]),
        ((512, 512, 90), (0.7, 0.7, 5), 2, [128, 128, 1]),
        ((9, 12, 1), (1, 1, 1), None, [16, 32, 16]),
    ],
)
def test_the_patch_fits_the_data(shape, spacing, axis, patch):
    assert fit_patch(np.array(shape), np.array(spacing), axis) == patch


def patches_of(tmp_path, plan, memory=1e9, **options):
    cases = find_data_set(decathlon(tmp_path / "data", 3), Layout()).labelled
    plan = replace(plan, windows=[[0, 300, 50, 80]])
    return Patches(prepare_cases(cases, plan, CPU, tmp_path / "spill", memory), plan, 4, CPU, **options)


@pytest.mark.parametrize(
    "changes",
    [{"patch_size": [3, 3, 3]}, {"patch_size": [20, 4, 12]}, {"patch_size": [4, 1, 16], "slice_axis": 1, "slices": 5}],
)
def test_foreground_patches_hold_foreground_where_the_image_shows_it(tmp_path, changes):
    patches = patches_of(tmp_path, replace(PLAN, **changes), foreground_share=1)
    for batch in map(patches, range(10)):
        assert batch["label"].flatten(1).any(1).all()
        assert torch.equal(batch["image"][:, batch["image"].shape[1] // 2].round(), batch["label"][:, 0].float())


def test_a_batch_depends_on_seed_and_step_alone_even_from_disk(tmp_path):
    def make(name, **options):
        augmentation = Compose([RandFlipd(["image", "label"], 0.5), RandGaussianNoised("image", 1)])
        return patches_of(tmp_path / name, PLAN, augmentation=augmentation, **options)

    in_memory, on_disk = make("a"), make("b", memory=0)
    batches = [in_memory(step) for step in range(6)]
    assert len(list((tmp_path / "b/spill").iterdir())) == 6
    assert all(torch.equal(batches[step][key], on_disk(step)[key]) for step in (5, 2) for key in ("image", "label"))
    assert not torch.equal(batches[0]["image"], make("c", seed=1)(0)["image"])
