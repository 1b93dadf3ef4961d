"""Posed and corrupted training patches, and the pre- and post-processing of best.yaml."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import AFFINE, blocks, refusal, relative_error, run

from capsule_nets.workflows import WindowInferer
from capsule_transforms import RandomArtifact, RandomPose
from capsule_transforms.artifacts import ARTIFACTS
from capsule_transforms.inputs import Layout
from capsule_transforms.patches import Patches, Prepared
from capsule_transforms.plan import Plan
from capsule_transforms.preprocess import keep_largest_component, prepare_image
from capsule_transforms.scans import Scan

CPU = torch.device("cpu")
PLAN = Plan(["MRI"], {0: "background", 1: "a", 2: "b"}, {}, Layout(), None, [1, 1.5, 2], [9, 12, 8], None, 1, [None])
FLAT = replace(PLAN, patch_size=[9, 12, 1], slice_axis=2, slices=3)


@pytest.mark.parametrize("plan", [PLAN, FLAT])
@pytest.mark.parametrize("corner", [(2, 3, 4), (-3, 9, 1)])
def test_an_oblique_cut_without_a_turn_is_the_plain_cut(plan, corner):
    patches, volume = Patches([], plan, 1, CPU), torch.randn(2, 14, 16, 12)
    plain, oblique = (patches.cut(volume, np.array(corner), plan.slices, m, "bilinear") for m in (None, np.eye(3)))
    assert relative_error(oblique, plain) < 1e-5


def test_poses_are_rigid_in_millimetres_and_keep_a_lone_slice_in_its_plane():
    rng, spacing, pose = np.random.default_rng(0), np.array([1, 1.5, 4]), RandomPose(share=1, zoom=0)
    turn = pose.draw(rng, (9, 9, 9), spacing) * spacing[:, None] / spacing
    assert turn @ turn.T == pytest.approx(np.eye(3)) and not np.allclose(turn, np.eye(3))
    assert pose.draw(rng, (9, 1, 9), spacing)[1] == pytest.approx([0, 1, 0])


@pytest.mark.parametrize("plan", [PLAN, FLAT])
def test_labels_follow_their_images(plan):
    label = torch.from_numpy(np.kron(blocks()[1], np.ones((2, 2, 2), np.uint8)))[None]
    case = Prepared((label == 1).float(), label, [np.argwhere(label[0].numpy() == 1)[:500]])
    patches = Patches([case], replace(plan, mirror_axes=[0, 2]), 32, CPU, 0, 1.0, pose=RandomPose())
    batch = patches(0)
    drawn, marked = batch["image"][:, plan.slices // 2] > 0.5, batch["label"][:, 0] == 1
    assert (drawn & marked).sum() / (drawn | marked).sum() > 0.95
    assert torch.equal(batch["image"], patches(0)["image"])


@pytest.mark.parametrize("grid", [(12, 10, 9), (16, 11), (12, 10, 1)])
@pytest.mark.parametrize("name", ARTIFACTS)
def test_each_artifact_changes_the_patch_but_not_its_statistics(name, grid):
    image, transform = 2 * torch.randn(2, *grid) + 1, RandomArtifact(shares={name: 1}, contrast=0)
    results = [transform.set_random_state(seed)({"image": image})["image"] for seed in (0, 0, 1, 2, 3)]
    assert torch.equal(results[0], results[1])
    assert max(relative_error(each, image) for each in results) > 0.05
    assert torch.allclose(torch.stack(torch.std_mean(results[0][1])), torch.stack(torch.std_mean(image[1])), atol=1e-3)


def prepared(voxels, **choices):
    return prepare_image(Scan(Path("a.nii"), voxels[None], AFFINE), replace(PLAN, **choices))[0]


def test_air_around_a_scan_changes_nothing_inside_it():
    image, label = blocks()
    assert torch.allclose(prepared(np.pad(image, 4), ignore_zeros=True)[4:-4, 4:-4, 4:-4], prepared(image), atol=1e-5)
    assert torch.equal(prepared(1.0 * (label > 0), ignore_zeros=True), prepared(1.0 * (label > 0)))


@pytest.mark.parametrize("cycles", [(5, 3, 2), (9.4, -6.3, 0.5), (14, 0, 0)])
def test_stripes_are_removed_and_a_clean_scan_is_left_alone(cycles):
    image = blocks()[0].repeat(2, 0).repeat(2, 1).repeat(2, 2)
    phase = 2 * np.pi * np.moveaxis(np.indices(image.shape), 0, -1) @ np.divide(cycles, image.shape)
    assert torch.equal(prepared(image, remove_stripes=True), prepared(image))
    assert relative_error(prepared(image + 150 * np.cos(phase + 1), remove_stripes=True), prepared(image)) < 0.1


def test_only_the_largest_piece_is_kept_whatever_its_classes():
    classes = np.zeros((9, 4, 4), np.uint8)
    classes[:2], classes[2:4], classes[6:] = 1, 2, 1
    keep_largest_component(classes)
    assert classes[:, 0, 0].tolist() == [1, 1, 2, 2, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("slice_axis", [None, 0, 2])
def test_mirrored_inference_commutes_with_mirroring(slice_axis):
    slices, image = 1 if slice_axis is None else 3, torch.randn(1, 2, 8, 8, 8)
    network = (torch.nn.Conv3d if slice_axis is None else torch.nn.Conv2d)(2 * slices, 2, 3, padding=1)
    for axes, commutes in (([0, 1], True), ([], False)):
        inferer = WindowInferer([8, 8, 8], slice_axis, slices, mirror_axes=axes)
        with torch.no_grad():
            assert (relative_error(inferer(image.flip(2), network).flip(2), inferer(image, network)) < 1e-5) == commutes


def test_few_labels_and_frozen_statistics(data, tmp_path):
    settings = {"dataset_dir": data, "max_steps": 4, "patch_size": [16, 16, 16]}
    for count in (2, 4):
        run(
            "ucaps_3d",
            "train",
            "augment",
            output_dir=tmp_path / str(count),
            labelled_cases=count,
            frozen_norm_share=0.5,
            **settings,
        )
    two, four = (set(json.loads((tmp_path / f"{count}/run.json").read_text())["seen"]) for count in (2, 4))
    assert (len(two), len(four)) == (2, 4) and two < four
    assert torch.load(tmp_path / "2/models/model.pt")["stem.0.1.num_batches_tracked"] == 2
    assert "6 training cases" in refusal("ucaps_3d", "train", output_dir=tmp_path / "x", labelled_cases=7, **settings)
