"""Learning from unlabelled scans."""

import numpy as np
import pytest
import torch
from helpers import blocks, metrics_of, read, refusal, run, save
from ignite.engine import Events

from capsule_nets.losses import calibrated_dice_loss
from capsule_nets.training.teacher import Teacher
from capsule_nets.workflows import Run

SETTINGS = {"patch_size": [16, 16, 16], "pretrain_steps": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def partly_labelled(tmp_path_factory):
    """Each of four people has two scans with a label and one without. Three more have only the latter."""
    root = tmp_path_factory.mktemp("partly_labelled")
    for k in range(8):
        for folder, voxels in zip(("imagesTr", "labelsTr"), blocks(k)):
            save(root / folder / f"sub-{k // 2}_scan{k}.nii", voxels)
    for k in range(6):
        save(root / "imagesTs" / f"sub-{k}_new.nii", blocks(10 + k)[0])
    save(root / "imagesTs/sub-6_head.nii", np.tile(blocks()[0], (6, 6, 6)))
    return root


class Stop:
    has_stopped = False

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED(once=44), self.stop)

    def stop(self):
        if not Stop.has_stopped:
            Stop.has_stopped = True
            raise KeyboardInterrupt


def test_it_teaches_right_masks_of_no_scored_person_and_resumes_exactly(partly_labelled, tmp_path, monkeypatch, caplog):
    lessons, cases_of_round = [], Teacher.cases_of_round

    def spy(teacher):
        cases = cases_of_round(teacher)
        lessons.append([each for each in cases if not any(each is own for own in teacher.labelled.cases)])
        assert len(teacher.scans) == 9
        return cases

    monkeypatch.setattr(Teacher, "cases_of_round", spy)
    settings = SETTINGS | {"dataset_dir": partly_labelled, "max_steps": 72, "labelled_people": 1, "augment": False}
    run("ss_3dcapsnet", "train", output_dir=tmp_path / "whole", **settings)
    assert "sub-6_head.nii, which is unlike" in caplog.text
    assert metrics_of(tmp_path / "whole")["run"]["unlabelled scans"] == 10
    assert lessons[-1]
    for case in lessons[-1]:  # The boxes are brighter than the background, and the cube is brightest.
        means = [float(case.image[0][case.label[0] == index].mean()) for index in range(3)]
        assert means == sorted(means)
    whole = Run(tmp_path / "whole")
    assert [len(whole.seen(with_labels=each)[0]) for each in (False, True)] == [12, 2]
    assert metrics_of(whole.path)["cases"] == 2 and metrics_of(whole.path)["mean_dice"] > 0.7

    settings |= {"output_dir": tmp_path / "broken", "train::handlers": [{"_target_": Stop}]}
    with pytest.raises(SystemExit, match="130"):
        run("ss_3dcapsnet", "train", **settings)
    run("ss_3dcapsnet", "train", **settings)
    assert whole.weights.read_bytes() == Run(tmp_path / "broken").weights.read_bytes()


def test_other_bundles_take_unlabelled_scans_only_when_asked(partly_labelled, tmp_path):
    settings = SETTINGS | {"dataset_dir": partly_labelled, "max_steps": 2, "patch_size": [32, 16, 16]}
    for share, seen in ((0, 6), (0.5, 12)):
        run("unet_3d", "train", output_dir=tmp_path / str(share), unlabelled_share=share, **settings)
        assert len(read(tmp_path / f"{share}/run.json")["seen"]) == seen
    assert "3 training people" in refusal("unet_3d", "train", output_dir=tmp_path / "x", labelled_people=4, **settings)


def test_the_calibrated_dice_loss_is_best_at_the_mean_label():
    inside = (torch.arange(10) < 3).float().view(10, 1, 1).expand(10, 1, 50)
    guess = torch.tensor(0.3, requires_grad=True)
    probabilities = torch.stack([1 - guess, guess]).view(1, 2, 1).expand(10, 2, 50)
    calibrated_dice_loss(probabilities, torch.cat([1 - inside, inside], 1)).backward()
    assert guess.grad.abs() < 1e-6
