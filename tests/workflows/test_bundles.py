"""Every bundle, with its recipes and every data set overlay, on tiny files."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import BUNDLES, blocks, decathlon, metrics_of, rows_of, run, save, two_folders, voxels_of
from PIL import Image

from capsule_nets.workflows import train

RECIPES = [
    *((bundle.parent.name, *overlay) for bundle in sorted(BUNDLES.glob("*/configs")) for overlay in ((), ("paper",))),
    ("ucaps_3d", "best"),
    ("ss_3dcapsnet", "augment"),
    ("segcaps_2d", "augment", "binary"),
    ("segcaps_2d", "em"),
    ("segcaps_2d", "paper", "binary_paper"),
    ("segcaps_2d", "paper", "em_paper"),
]
# Every recipe meets iSeg's form, which is least like the others. The other overlays read one and the same form.
PAIRINGS = [(recipe, "iseg") for recipe in RECIPES]
PAIRINGS += [(("ucaps_3d",), path.stem) for path in sorted(BUNDLES.glob("datasets/*.yaml")) if path.stem != "iseg"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for subject in (1, 2, 9, 11):
        image, label = blocks(subject)
        volumes = {"T1": image.astype(np.int16), "T2": (400 - image).astype(np.int16)}
        volumes |= {"label": np.array([0, 10, 250], np.uint8)[label]} if subject < 11 else {}
        for name, voxels in volumes.items():
            save(
                root / f"iseg/subject-{subject}-{name}.hdr",
                voxels[..., None],
                np.diag([-1.0, 1, 1, 1]),
                nib.AnalyzeImage,
            )
    decathlon(root / "hippocampus", 4)
    decathlon(root / "cardiac", 4)
    decathlon(root / "phantom", 4)
    return root


@pytest.mark.parametrize(("recipe", "overlay"), PAIRINGS, ids=["-".join([*recipe, name]) for recipe, name in PAIRINGS])
def test_trains_and_predicts(folders, tmp_path, recipe, overlay):
    bundle, *recipe = recipe
    settings = {"max_steps": 1, "batch_size": 2, "patch_size": [32, 16, 16] if bundle == "unet_3d" else [16, 16, 16]}
    settings |= {"pretrain_steps": 1} if bundle == "ss_3dcapsnet" else {}
    run(bundle, "train", *recipe, overlay, dataset_dir=folders / overlay, output_dir=tmp_path, **settings)
    assert metrics_of(tmp_path)["cases"] == 1
    (name,) = json.loads((tmp_path / "folds.json").read_text())[0]
    scan = folders / overlay / (f"{name}-T1.hdr" if overlay == "iseg" else f"imagesTr/{name}.nii.gz")
    run(bundle, "inference", bundle_root=tmp_path, dataset_dir=scan, output_dir=tmp_path / "masks", probabilities=True)
    assert np.ptp(voxels_of(tmp_path / f"masks/{name}_prob.nii.gz")[..., 1]) > 0
    assert np.array_equal(*(voxels_of(tmp_path / f"{folder}/{name}_seg.nii.gz") for folder in ("masks", "predictions")))


def test_cross_validation_takes_recipes_without_naming_train_yaml(folders, tmp_path):
    settings = {"dataset_dir": folders / "phantom", "output_dir": tmp_path, "max_steps": 1, "fold": 1}
    run("segcaps_2d", "cross_validate", "paper", "em_paper", **settings)
    assert metrics_of(tmp_path / "fold_1")["run"]["network"] == "EMSegCaps2D"


def test_iseg_holds_out_subject_9_and_answers_in_the_challenges_form(folders, tmp_path):
    run(
        "ucaps_3d",
        "cross_validate",
        "iseg",
        dataset_dir=folders / "iseg",
        output_dir=tmp_path,
        augment=False,
        max_steps=40,
        patch_size=[16, 16, 16],
    )
    assert json.loads((tmp_path / "folds.json").read_text()) == [["subject-9"]]
    run(tmp_path, tmp_path / "configs/inference.json", dataset_dir=folders / "iseg", output_dir=tmp_path / "masks")
    result, scan = nib.load(tmp_path / "masks/subject-11-label.hdr"), nib.load(folders / "iseg/subject-11-T1.hdr")
    assert not isinstance(result, nib.Nifti1Pair)
    assert (result.shape, result.get_data_dtype()) == (scan.shape, np.uint8)
    assert np.array_equal(result.affine, scan.affine)
    assert (np.asarray(result.dataobj)[..., 0] == np.array([0, 10, 250])[blocks(11)[1]]).mean() > 0.95


@pytest.mark.parametrize(("ending", "colour"), [("png", True), ("tif", False)])
def test_plain_pictures(tmp_path, ending, colour):
    for k in range(4):
        image, label = (voxels[:, :, 3].astype(np.uint8) for voxels in blocks(k))
        pictures = {"images": np.stack([image, 0 * image, image], -1) if colour else image, "masks": 255 * label}
        for folder, pixels in pictures.items():
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "data" / folder / f"{k}.{ending}")
    run(
        "segcaps_2d",
        "train",
        "binary",
        dataset_dir=tmp_path / "data",
        output_dir=tmp_path / "run",
        max_steps=40,
        batch_size=4,
        augment=False,
    )
    run(
        tmp_path / "run",
        tmp_path / "run/configs/inference.json",
        dataset_dir=tmp_path / "data/images",
        output_dir=tmp_path / "out",
    )
    assert (np.asarray(Image.open(tmp_path / "out/3_seg.png")) == 255 * label).mean() > 0.97
    assert np.asarray(Image.open(tmp_path / "out/3_seg.png").convert("L")).max() > 100
    assert float(rows_of(tmp_path / "out/scans.csv")[-1]["area_pixels"]) == pytest.approx((label > 0).sum(), rel=0.2)


@pytest.mark.parametrize("bundle", sorted(path.parent.name for path in BUNDLES.glob("*/configs")))
def test_every_model_takes_thick_slices_one_at_a_time(tmp_path, bundle):
    root = two_folders(tmp_path / "data", {f"c{k}": blocks(k) for k in range(4)}, np.diag([1, 8, 1, 1]))
    found = train(
        bundle, dataset_dir=root, output_dir=tmp_path / "run", max_steps=1, pretrain_steps=int("ss" in bundle)
    )
    assert (found.plan.slice_axis, found.plan.turn_axis) == (1, 1)
    assert max(tensor.ndim for tensor in torch.load(found.weights).values()) == 4
