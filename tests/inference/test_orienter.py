"""Segmenting at any orientation."""

import shutil

import numpy as np
import pytest
import torch
from helpers import BUNDLES, SHARED, dice, needs_shared, read, run, save, two_folders, voxels_of
from scipy.spatial.transform import Rotation

from capsule_nets.inference.orienter import Orienter, Turn
from capsule_nets.workflows import Run, Segmenter, evaluate, train
from capsule_transforms import InputError
from capsule_transforms.augmentation.corruptions import Condition, rotate
from capsule_transforms.io.images import read_image
from capsule_transforms.io.scans import Scan


def head(seed):
    """Two like balls, which only a nose and a crest tell apart as left and right."""
    rng, places = np.random.default_rng(seed), np.moveaxis(np.indices((24, 24, 24)), 0, -1) - 11.5

    def ball(centre, radius):
        return np.linalg.norm(places - centre - rng.uniform(-0.5, 0.5, 3), axis=-1) < radius

    label = np.uint8(ball((-6, 0, 0), 3.5) + 2 * ball((6, 0, 0), 3.5))
    image = 100 + 60 * (label > 0) + 150 * ball((0, 7, 0), 4) - 80 * ball((0, 0, 7), 4)
    return np.float32(image + rng.normal(0, 5, image.shape)), label


@pytest.fixture(scope="module")
def oriented(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    two_folders(root, {f"s{k}": head(k) for k in range(9)}, np.eye(4), ["left", "right"])
    options = {"max_steps": 70, "patch_size": [24] * 3, "fold": "all", "orient": True, "batch_size": 1}
    return train("ucaps_3d", dataset_dir=root, output_dir=root / "run", **options)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (0, 180, 0), (0, 0, 180), (90, 0, 90), (50, -70, 130)])
def test_left_and_right_are_never_swapped(oriented, degrees):
    image, label = head(20)
    scan, truth = rotate(Scan(oriented.path, image[None], np.eye(4)), label, np.array(degrees))
    assert dice(Segmenter.load(oriented)(scan), truth) > 0.7


def test_the_evaluator_and_the_capsule_page_use_the_frame(oriented, tmp_path):
    image, label = (np.rot90(each, 2, (0, 1)) for each in head(21))
    scan = save(tmp_path / "scan.nii.gz", image, np.eye(4))
    run(oriented.path, "inference", dataset_dir=scan, output_dir=tmp_path / "masks", run_id="run_evaluator")
    assert dice(voxels_of(tmp_path / "masks/scan_seg.nii.gz"), label) > 0.7
    run(oriented.path, "capsules", dataset_dir=scan, output_dir=tmp_path / "pages", atoms=[])
    assert "turned into this frame" in (tmp_path / "pages/scan_capsules.html").read_text()


def test_fine_tuning_keeps_the_frame_and_learns_in_it(oriented, tmp_path):
    cases = {f"new{k}": [np.rot90(each, 2, (0, 1)) for each in head(30 + k)] for k in range(3)}
    image, label = cases.pop("new2")
    options = {"dataset_dir": two_folders(tmp_path, cases, np.eye(4), ["left", "right"]), "fold": "all"}
    tuned = train("ucaps_3d", start_from=oriented.path, output_dir=tmp_path / "run", max_steps=20, **options)
    assert (tuned.path / "models/frame.pt").read_bytes() == (oriented.path / "models/frame.pt").read_bytes()
    assert dice(Segmenter.load(tuned)(image, affine=np.eye(4)), label) > 0.7


def test_scores_are_not_reused_for_another_frame(oriented, tmp_path):
    model = shutil.copytree(oriented.path, tmp_path / "model")
    data = two_folders(tmp_path / "data", {"stranger": head(40)}, np.eye(4), ["left", "right"])
    evaluate(model, dataset_dir=data, output_dir=tmp_path / "scores")
    frame = model / "models/frame.pt"
    torch.save({name: 2 * tensor for name, tensor in torch.load(frame).items()}, frame)
    with pytest.raises(InputError, match="other scans, labels or weights"):
        evaluate(model, dataset_dir=data, output_dir=tmp_path / "scores")


def test_too_few_cases_learn_no_frame(data, tmp_path):
    run("ucaps_3d", "train", "best", dataset_dir=data, output_dir=tmp_path, max_steps=1)
    assert "takes 8 cases" in Run(tmp_path).plan.reasons["frame_side"]
    assert read(tmp_path / "configs/inference.json")["inferer"]["orienter"] is None


@pytest.mark.parametrize("seed", range(4))
def test_turning_there_and_back_restores_a_smooth_volume(seed, monkeypatch):
    monkeypatch.setattr("capsule_nets.inference.orienter.VALUES_AT_ONCE", 2000)
    volume = 1 + torch.from_numpy(np.indices((14, 20, 9))).float()
    turn = Turn.of(volume, Rotation.random(rng=seed).as_matrix(), (1, 0.7, 1.6))
    restored = torch.cat(list(turn.back(turn.upright(volume), volume.shape[1:])), 1)
    assert torch.allclose(restored[:, 3:-3, 4:-4, 3:-3], volume[:, 3:-3, 4:-4, 3:-3], atol=1e-3)


@pytest.mark.parametrize("agreement", [0.2, 0.9])
def test_an_unclear_or_a_wrong_frame_leaves_the_scan_as_it_is(agreement, monkeypatch):
    image, half_turn = torch.randn(1, 8, 8, 8), np.diag([-1.0, -1, 1])
    monkeypatch.setattr(Orienter, "frame", lambda *_: (half_turn, agreement))

    def segment(given):  # It is sure only of the scan as it lies.
        yield torch.cat([-given, given]) * (100 if torch.equal(given, image) else 0.1)

    orienter = Orienter(network=None, side=8, spacing=(1, 1, 1), bundle_root=None)
    assert torch.equal(torch.cat(list(orienter.rows(image, segment)), 1), next(segment(image)))


def test_a_mask_that_is_hardly_surer_does_not_overrule_the_frame(monkeypatch):
    image = torch.randn(1, 8, 8, 8)
    monkeypatch.setattr(Orienter, "frame", lambda *_: (np.diag([-1.0, -1, 1]), 1.0))

    def segment(given):
        yield torch.cat([-given, given]) * (0.55 if torch.equal(given, image) else 0.5)

    orienter = Orienter(network=None, side=8, spacing=(1, 1, 1), bundle_root=None)
    assert torch.allclose(torch.cat(list(orienter.rows(image, segment)), 1)[1], 0.5 * image[0], atol=1e-4)


@pytest.mark.parametrize(("degrees", "lead", "is_turned"), [(35, 1.02, False), (35, 0.98, True), (60, 1.02, True)])
def test_after_a_slight_turn_the_surer_mask_wins(degrees, lead, is_turned, monkeypatch):
    image, frame = torch.randn(1, 8, 8, 8), Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    monkeypatch.setattr(Orienter, "frame", lambda *_: (frame, 1.0))

    def segment(given):  # Both masks are sure.
        yield torch.cat([0 * given, 0 * given + 4 * (lead if given is image else 1)])

    orienter = Orienter(network=None, side=8, spacing=(1, 0.7, 1.6), bundle_root=None)
    logits = torch.cat(list(orienter.rows(image, segment)), 1)
    assert float(logits[1, 4, 4, 4]) == pytest.approx(4 if is_turned else 4 * lead)


@needs_shared
@pytest.mark.parametrize("condition", [Condition("rotation_random", 1), Condition("spike", 1)], ids=str)
def test_the_shipped_model_takes_turned_and_striped_scans(condition):
    root, name = SHARED / "data/Task04_Hippocampus", "hippocampus_001.nii.gz"
    scan, truth = read_image([root / "imagesTr" / name]), np.uint8(voxels_of(root / "labelsTr" / name))
    scan, truth = condition.apply(scan, truth, 0, name)
    assert dice(Segmenter.load(BUNDLES / "ucaps_3d")(scan), truth) > 0.8
