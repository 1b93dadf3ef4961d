"""The plan follows from the training cases, on synthetic anatomy of several kinds."""

from pathlib import Path

import numpy as np
import pytest
from helpers import two_folders

from capsule_nets.hardware import Hardware
from capsule_nets.training.data import TrainingData
from capsule_nets.training.planner import locator_share
from capsule_nets.training.recipe import Recipe
from capsule_nets.workflows.config import from_bundle
from capsule_nets.workflows.training import training_settings


def ball(shape, centre, radius):
    return sum((line - middle) ** 2 for line, middle in zip(np.ogrid[tuple(map(slice, shape))], centre)) < radius**2


def plan_of(root, draw, voxel=(1, 1, 1), cases=8, recipe=(), intensity=lambda image: image, **options):
    """``draw`` takes a random generator, and gives a label."""
    volumes = {}
    for k in range(cases):
        label = draw(rng := np.random.default_rng(k)).astype(np.uint8)
        volumes[f"c{k}"] = intensity((50 + 60 * label + rng.integers(0, 20, label.shape)).astype(np.int16)), label
    options["dataset_dir"] = Path(two_folders(root, volumes, np.diag([*voxel, 1])))
    data = TrainingData.check(training_settings(from_bundle("ucaps_3d", "train.yaml", recipe, options)))
    return Recipe.planned(data, data.labelled, Hardware.choose("cpu"), None).plan


HEAD = (110, 110, 90)


def small_pair(rng):
    """Two small classes that differ only in their side, in a head that may lie anywhere."""
    centre = np.array(HEAD) / 2 + rng.uniform(-15, 15, 3)
    return ball(HEAD, centre - [12, 0, 0], 5) + 2 * ball(HEAD, centre + [12, 0, 0], 5)


def test_small_left_and_right_classes_are_located_at_full_resolution_and_never_mirrored(tmp_path):
    plan = plan_of(tmp_path, small_pair)
    assert plan.spacing == [1, 1, 1] and plan.locator_zoom and plan.largest_component == [1, 2]
    assert 0 not in plan.mirror_axes and "label 1 lies to one side of label 2" in plan.reasons["mirror_axes"]


def test_one_organ_on_one_side_is_not_mirrored_and_a_thick_one_is_coarsened(tmp_path):
    plan = plan_of(tmp_path, lambda rng: ball((60, 50, 50), [20, 24.5, 24.5] + rng.uniform(-1, 1, 3), 15))
    assert plan.mirror_axes == [1, 2] and plan.spacing[0] > 1.3 and not plan.locator_zoom


def test_scattered_lesions_are_neither_located_nor_cleaned_up(tmp_path):
    def lesions(rng):
        return np.any([ball(HEAD, rng.uniform(35, 60, 3), 3) for _ in range(rng.integers(1, 5))], 0)

    plan = plan_of(tmp_path, lesions)
    assert not plan.locator_zoom and not plan.largest_component and "pieces varies" in plan.reasons["locator_zoom"]


def test_a_slender_class_keeps_its_pieces_and_few_cases_prove_little(tmp_path):
    tube = np.zeros((80, 20, 20))
    tube[2:78, 8:12, 8:12] = 1
    assert plan_of(tmp_path / "a", lambda _: tube).largest_component == []
    organ = plan_of(tmp_path / "b", lambda _: ball((20,) * 3, [9.5] * 3, 5), cases=3)
    assert (organ.mirror_axes, organ.largest_component) == ([], [1])
    lesion = plan_of(tmp_path / "c", lambda rng: ball((40,) * 3, rng.uniform(5, 35, 3), 4), cases=4)
    assert lesion.largest_component == []


@pytest.mark.parametrize("axis", [0, 2])
def test_thick_slices_get_a_2d_network_and_turn_in_their_plane(tmp_path, axis):
    plan = plan_of(tmp_path, lambda _: ball((30,) * 3, [12] * 3, 6), np.where(np.arange(3) == axis, 6, 1), cases=2)
    assert (plan.slice_axis, plan.keep_axis, plan.turn_axis, plan.patch_size[axis]) == (axis, axis, axis, 1)


def test_thick_slices_are_zoomed_further_and_more_often_than_thin_ones(tmp_path):
    thin, thick = (plan_of(tmp_path / str(k), lambda _: ball((20,) * 3, [9] * 3, 5), (1, 1, k), 12) for k in (1, 6))
    assert thick.zoom > thin.zoom and thick.turn_share > thin.turn_share


def test_more_effort_goes_to_the_fine_patches(tmp_path):
    steps = np.array([plan_of(tmp_path / str(k), small_pair, cases=2, effort=k).max_steps for k in (1, 3)])
    coarse = steps * [locator_share(each) for each in steps]
    assert coarse[1] == pytest.approx(coarse[0]) and 2.4 < steps[1] / steps[0] < 2.8
    assert locator_share(10) == 0.2


@pytest.mark.parametrize("padding", [-1024, -3024, -32768])
def test_an_undeclared_ct_gets_a_window_whatever_its_padding(tmp_path, padding):
    def as_ct(image):
        image[:4] = padding
        return image

    plan = plan_of(tmp_path, lambda _: ball((20,) * 3, [12] * 3, 5), cases=2, intensity=as_ct)
    assert plan.modality == "CT" and -100 < plan.windows[0][0] < 110 < plan.windows[0][1] < 300
    assert list(plan.artifact_shares) == ["noise"]


def test_options_overlays_and_nnunets_names(tmp_path):
    def make(name, **options):
        return plan_of(tmp_path / name, lambda _: ball((40,) * 3, [19.5] * 3, 16), **options)

    default, paper = make("a"), make("b", recipe=["paper"], channels=["noNorm"])
    assert make("c", recipe=["best"]).max_steps > 2 * default.max_steps and default.mirror_axes == [0, 1, 2]
    assert (paper.spacing, paper.mirror_axes, paper.largest_component, paper.degrees) == ([1, 1, 1], [], [], 0)
    assert paper.windows[0] and not default.windows[0]
    options = {"spacing": [2, 2, 3], "mirror_axes": [1], "largest_component": False, "depth": 2, "width": 8}
    overridden = make("d", **options)
    assert {key: getattr(overridden, key) for key in options} == options
