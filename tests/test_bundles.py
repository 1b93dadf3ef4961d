"""Every bundle, with its recipes and every data set overlay, on tiny files."""

import json

import nibabel as nib
import numpy as np
import pytest
from helpers import BUNDLES, blocks, decathlon, metrics_of, run, save, voxels_of
from PIL import Image

RECIPES = [
    *((bundle.parent.name, *overlay) for bundle in sorted(BUNDLES.glob("*/configs")) for overlay in ((), ("paper",))),
    ("ucaps_3d", "best"),
    ("ss_3dcapsnet", "augment"),
    ("segcaps_2d", "augment", "binary"),
    ("segcaps_2d", "em"),
    ("segcaps_2d", "paper", "binary_paper"),
    ("segcaps_2d", "paper", "em_paper"),
]
OVERLAYS = sorted(path.stem for path in BUNDLES.glob("datasets/*.yaml"))
# The full-size networks are slow, so they meet only the data set that is least like the others.
PAIRINGS = [(recipe, name) for recipe in RECIPES for name in OVERLAYS if "paper" not in recipe or name == "iseg"]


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
    run(bundle, "inference", bundle_root=tmp_path, dataset_dir=scan, output_dir=tmp_path / "masks")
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
    )
    run(
        tmp_path / "run",
        tmp_path / "run/configs/inference.json",
        dataset_dir=tmp_path / "data/images",
        output_dir=tmp_path / "out",
    )
    assert (np.asarray(Image.open(tmp_path / "out/3_seg.png")) == 255 * label).mean() > 0.97
