"""From a scan to a network's input, and from classes to a mask."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import AFFINE, blocks, relative_error
from PIL import Image
from torch.nn.functional import interpolate

from capsule_transforms import CheckScand, InputError, KeepLargestd, LoadScand, Normalised, RemoveStripesd, Resampled
from capsule_transforms.io.scans import Scan
from capsule_transforms.preprocessing import resampling


@pytest.mark.parametrize("seed", range(12))
def test_streamed_resampling_is_trilinear(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(resampling, "VALUES_AT_ONCE", int(rng.integers(1, 2000)))
    volume, shape = torch.randn(2, *rng.integers(1, 30, 3).tolist()), rng.integers(1, 30, 3).tolist()
    shape[0] = volume.shape[1] if seed < 3 else shape[0]
    parts = resampling.resample_rows(iter(volume.split(int(rng.integers(1, 9)), 1)), volume.shape[1], shape, 2)
    assert relative_error(torch.cat(list(parts), 1), interpolate(volume[None], shape, mode="trilinear")[0]) < 1e-5


@pytest.mark.parametrize("size", [(7, 9), (45, 13)])
def test_a_picture_is_resampled_as_pillow_does(size):
    volume = torch.rand(1, 30, 40, 1)
    expected = Image.fromarray(volume[0, :, :, 0].numpy()).resize(size[::-1], Image.Resampling.BILINEAR)
    assert resampling.resize(volume, [*size, 1])[0, :, :, 0].numpy() == pytest.approx(np.asarray(expected), abs=1e-5)


def loaded(voxels, affine=AFFINE):
    return LoadScand(channels=1)({"image": Scan(Path("a.nii"), voxels[None], affine)})


def prepared(voxels, remove_stripes=False, **options):
    data = Normalised(windows=[None], **options)(loaded(voxels))
    return (RemoveStripesd(windows=[None])(data) if remove_stripes else data)["image"].as_tensor()[0]


def test_a_spacing_in_the_wrong_unit_is_refused():
    with pytest.raises(InputError, match=r"a\.nii has voxels of .* unit"):
        Resampled(spacing=[1, 1.5, 2])(loaded(blocks()[0], AFFINE * [1e-3, 1e-3, 1e-3, 1]))


def test_air_around_a_scan_changes_nothing_inside_it():
    image, label = blocks()
    assert torch.allclose(prepared(np.pad(image, 4), ignore_zeros=True)[4:-4, 4:-4, 4:-4], prepared(image), atol=1e-5)
    assert torch.equal(prepared(1.0 * (label > 0), ignore_zeros=True), prepared(1.0 * (label > 0)))


@pytest.mark.parametrize("waves", [[(5, 3, 2)], [(9.4, -6.3, 0.5)], [(12, 0, 0)], [(7, -9, 3), (2, 6, -10)]], ids=str)
@pytest.mark.parametrize("shown", [np.real, np.abs, lambda z: np.abs(z.real)], ids=["signed", "magnitude", "folded"])
def test_stripes_are_removed_and_a_clean_scan_is_left_alone(waves, shown):
    image = blocks()[0].repeat(2, 0).repeat(2, 1).repeat(2, 2)
    phases = 2 * np.pi * np.moveaxis(np.indices(image.shape), 0, -1) @ np.divide(waves, image.shape).T
    striped = shown(image + 120 * np.exp(1j * (phases + 1)).sum(-1))
    assert torch.equal(prepared(image, remove_stripes=True), prepared(image))
    assert relative_error(prepared(striped), prepared(image)) > 0.7
    assert relative_error(prepared(striped, remove_stripes=True), prepared(image)) < 0.5


@pytest.mark.parametrize("padding", [0, -1, 73.5])
def test_padding_of_any_value_does_not_matter(padding):
    image = blocks()[0]
    padded = prepared(np.pad(image, 4, constant_values=padding), ignore_zeros=True)
    assert relative_error(padded, torch.nn.functional.pad(prepared(image, ignore_zeros=True), [4] * 6)) < 1e-4


def test_the_amount_of_air_in_view_does_not_matter():
    image = np.pad(blocks()[0] + 100, 1, constant_values=3)
    wider = prepared(np.pad(image, 6, constant_values=3), air=0.1)[6:-6, 6:-6, 6:-6]
    assert relative_error(wider, prepared(image, air=0.1)) < 1e-4


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [(lambda x: x + 1024, True), (lambda x: (x + 1000) / 2000, True), (lambda x: x + 60, False)],
)
def test_a_ct_in_other_units_is_refused(change, is_refused):
    check, image = CheckScand(hounsfield=[[[-1000, 100], [-990, 250]]]), np.pad(blocks()[0], 2, constant_values=-1000)
    assert (check.difference(loaded(change(image))) or "").startswith("its CT range") == is_refused


@pytest.mark.parametrize(
    ("classes", "expected"), [(True, [1, 1, 2, 2, 0, 0, 0, 0, 0, 0]), ([1], [0, 0, 2, 2, 0, 2, 0, 1, 1, 1])]
)
def test_only_the_largest_piece_is_kept(classes, expected):
    mask = torch.tensor([1, 1, 2, 2, 0, 2, 0, 1, 1, 1], dtype=torch.uint8).view(1, -1, 1, 1)
    assert KeepLargestd(classes=classes)({"pred": mask})["pred"].flatten().tolist() == expected


def test_touching_classes_outweigh_a_larger_piece_of_one():
    mask = torch.tensor([1, 1, 2, 2, 0, 1, 1, 1, 1, 1], dtype=torch.uint8).view(1, -1, 1, 1)
    cleaned = KeepLargestd(classes=[1, 2], together=True)({"pred": mask})["pred"]
    assert cleaned.flatten().tolist() == [1, 1, 2, 2, 0, 0, 0, 0, 0, 0]
