"""Training patches, posed and corrupted."""

import numpy as np
import pytest
import torch
from helpers import blocks, read, refusal, relative_error, run
from monai.transforms import Compose, RandFlipd, RandGaussianNoised

from capsule_transforms import RandomArtifact, RandomPose
from capsule_transforms.augmentation.artifacts import ARTIFACTS
from capsule_transforms.augmentation.patches import Patches
from capsule_transforms.augmentation.prepared import CaseStore, foreground_fractions, soft_label
from capsule_transforms.preprocessing.resampling import resize

CPU = torch.device("cpu")
DEEP, FLAT = {"patch_size": [9, 12, 8]}, {"patch_size": [9, 12, 1], "slice_axis": 2, "slices": 3}
LABEL = torch.from_numpy(np.kron(blocks()[1], np.ones((2, 2, 2), np.uint8)))


def patches_of(tmp_path, sizes, *, soft=False, zoom=None, memory=1e9, batch_size=16, **options):
    """The image is the label, as a number."""
    case = CaseStore(CPU, tmp_path / "spill", memory).prepare(LABEL[None].float(), LABEL, soft, zoom)
    return Patches(cases=[case], classes=3, spacing=[1, 1.5, 2], batch_size=batch_size, **sizes, **options)


@pytest.mark.parametrize("sizes", [DEEP, FLAT])
@pytest.mark.parametrize("corner", [(2, 3, 4), (-3, 9, 0), (13, -11, 11)])
def test_a_cut_is_the_padded_volume_whether_or_not_it_is_oblique(sizes, corner):
    patches, volume = Patches(**sizes), torch.randn(2, 14, 16, 12)
    padded = np.pad(volume, [(0, 0), (20, 20), (20, 20), (0, 0)])
    padded = np.pad(padded, [(0, 0)] * 3 + [(20, 20)], "constant" if sizes is DEEP else "edge")
    x, y, z = np.add(corner, 20)
    expected = padded[:, x : x + 9, y : y + 12, slice(z, z + 8) if sizes is DEEP else slice(z - 1, z + 2)]
    for matrix in (None, np.eye(3)):
        assert patches.cut(volume, np.array(corner), patches.slices, matrix).numpy() == pytest.approx(
            expected, abs=1e-4
        )


def test_poses_are_rigid_in_millimetres_and_keep_a_lone_slice_in_its_plane():
    rng, spacing, pose = np.random.default_rng(0), np.array([1, 1.5, 4]), RandomPose(share=1, zoom=0)
    turn = pose.draw(rng, (9, 9, 9), spacing) * spacing[:, None] / spacing
    assert turn @ turn.T == pytest.approx(np.eye(3)) and not np.allclose(turn, np.eye(3))
    assert pose.draw(rng, (9, 1, 9), spacing)[1] == pytest.approx([0, 1, 0])
    assert RandomPose(share=1, axis=2, squeeze=0.1).draw(rng, (9, 9, 9), spacing)[2] == pytest.approx([0, 0, 1])


@pytest.mark.parametrize(("sizes", "axis"), [(DEEP, None), (FLAT, None), (FLAT, 2)])
def test_labels_follow_their_images_at_both_scales(tmp_path, sizes, axis):
    pose = RandomPose(share=0.8, axis=axis, squeeze=0.1)
    options = {"mirror_axes": [0, 2], "foreground_share": 1, "locator_share": 0.3, "pose": pose}
    batch = patches_of(tmp_path, sizes, soft=True, zoom=[0.5, 0.5, 1], **options)(0)
    expected = batch["label"][:, 1] + 2 * batch["label"][:, 2]
    assert expected.mean() > 0.1 and relative_error(batch["image"][:, sizes.get("slices", 1) // 2], expected) < 0.01


def test_a_soft_label_keeps_the_fractions():
    fractions = resize(torch.stack([LABEL == 1, LABEL == 2]).float(), [11, 13, 7])
    assert (foreground_fractions(soft_label(LABEL, [11, 13, 7]), 3) - fractions).abs().max() < 0.01


@pytest.mark.parametrize("sizes", [{"patch_size": [3, 3, 3]}, {"patch_size": [40, 4, 12]}, FLAT])
def test_foreground_patches_hold_foreground_where_the_image_shows_it(tmp_path, sizes):
    batch = patches_of(tmp_path, sizes, foreground_share=1)(0)
    assert batch["label"].flatten(1).any(1).all()
    assert torch.equal(batch["image"][:, batch["image"].shape[1] // 2], batch["label"][:, 0].float())


def test_a_located_structures_tip_and_the_slices_past_it_are_drawn_like_the_rest(tmp_path):
    label = torch.zeros(12, 12, 12, dtype=torch.uint8)
    label[2:10, 2:10, 1], label[3:9, 3:9, 2:5], label[5:7, 5:7, 5] = 1, 1, 1
    case = CaseStore(CPU, tmp_path / "spill", 1e9).prepare(label[None].float(), label, True, [0.5, 0.5, 1])
    patches, rng = Patches(**FLAT, foreground_share=1), np.random.default_rng(0)
    drawn = np.bincount([patches.draw_corner(case, np.array(label.shape), rng)[2] for _ in range(800)])
    assert drawn == pytest.approx([100] * 8, abs=30)


def test_a_batch_depends_on_seed_and_step_alone_even_from_disk(tmp_path):
    def make(name, **options):
        augmentation = Compose([RandFlipd(["image", "label"], 0.5), RandGaussianNoised("image", 1)])
        return patches_of(tmp_path / name, DEEP, augmentation=augmentation, **options)

    in_memory, on_disk = make("a"), make("b", memory=0)
    batches = [in_memory(step) for step in range(6)]
    assert len(list((tmp_path / "b/spill").iterdir())) == 2
    assert all(torch.equal(batches[step][key], on_disk(step)[key]) for step in (5, 2) for key in ("image", "label"))
    assert not torch.equal(batches[0]["image"], make("c", seed=1)(0)["image"])


@pytest.mark.parametrize("sizes", [DEEP, FLAT])
def test_patches_are_made_on_the_training_device(tmp_path, sizes):
    """The meta device refuses to meet a CPU tensor, as a card does."""
    augmentation = RandomArtifact(shares=dict.fromkeys(ARTIFACTS.keys() - {"noise"}, 0.2))
    options = {"device": torch.device("meta"), "pose": RandomPose(), "augmentation": augmentation}
    assert all(each.is_meta for each in patches_of(tmp_path, sizes, soft=True, **options)(0).values())


@pytest.mark.parametrize("grid", [(12, 10, 9), (16, 11), (12, 10, 1)])
@pytest.mark.parametrize("name", ARTIFACTS)
def test_each_artifact_changes_the_patch_but_not_its_statistics(name, grid):
    image, transform = 2 * torch.randn(2, *grid) + 1, RandomArtifact(shares={name: 1}, contrast=0)
    results = [transform.set_random_state(seed)({"image": image})["image"] for seed in (0, 0, 1, 2, 3)]
    assert torch.equal(results[0], results[1])
    assert max(relative_error(each, image) for each in results) > 0.05
    assert torch.allclose(torch.stack(torch.std_mean(results[0][1])), torch.stack(torch.std_mean(image[1])), atol=1e-3)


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
    two, four = (set(read(tmp_path / f"{count}/run.json")["seen"]) for count in (2, 4))
    assert (len(two), len(four)) == (2, 4) and two < four
    assert torch.load(tmp_path / "2/models/model.pt")["stem.0.1.num_batches_tracked"] == 2
    assert "6 training cases" in refusal("ucaps_3d", "train", output_dir=tmp_path / "x", labelled_cases=7, **settings)
