"""Using a finished run."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from forms import FORMS, PATIENT
from helpers import AFFINE, blocks, decathlon, metrics_of, refusal, run, run_in_shell, save, voxels_of
from PIL import Image

from capsule_nets.workflows import Segmenter
from capsule_transforms import InputError
from capsule_transforms.scans import read_scan

IMAGE, LABEL = blocks(99)


def predict(trained, source, output, action=run, **overrides):
    return action(trained, trained / "configs/inference.json", dataset_dir=source, output_dir=output, **overrides)


@pytest.fixture(scope="module")
def clean_mask(trained, tmp_path_factory):
    mask = Segmenter.load(trained)(save(tmp_path_factory.mktemp("clean") / "a.nii", IMAGE))
    assert (mask == LABEL).mean() > 0.98
    return mask


def test_every_form_gives_the_clean_mask_on_its_own_grid(trained, clean_mask, tmp_path):
    paths = {}
    for name, write in FORMS.items():
        (tmp_path / "in" / name).mkdir(parents=True)
        paths[name] = write(tmp_path / "in" / name, IMAGE)
    predict(trained, tmp_path / "in", tmp_path / "out")
    for name, path in paths.items():
        (written,) = (tmp_path / "out" / name).iterdir()
        mask, scan = read_scan(written), read_scan(path)
        assert written.name.endswith("_seg.nii.gz") and mask.voxels.dtype == np.uint8
        assert mask.affine == pytest.approx(scan.affine, abs=1e-4), name
        assert np.array_equal(mask.upright().voxels[0], clean_mask), name
        assert PATIENT.encode() not in gzip.decompress(written.read_bytes())


def test_oblique_grids_and_both_transforms_are_kept(trained, clean_mask, tmp_path):
    oblique = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.1, 0.2)) @ AFFINE
    image = nib.Nifti1Image(IMAGE, oblique)
    image.set_qform(np.diag([-1, 1, 1, 1]) @ AFFINE, 1)
    image.set_sform(oblique, 4)
    nib.save(image, tmp_path / "a.nii")
    predict(trained, tmp_path / "a.nii", tmp_path)
    mask = nib.load(tmp_path / "a_seg.nii.gz")
    assert np.array_equal(mask.dataobj, clean_mask)
    for form in ("get_qform", "get_sform"):
        (ours, our_code), (theirs, their_code) = (getattr(each, form)(coded=True) for each in (mask, image))
        assert ours == pytest.approx(theirs, abs=1e-5) and our_code == their_code


@pytest.mark.parametrize("voxels", [IMAGE[:, :, 3:4], IMAGE[:, :, 3], IMAGE[:3, :5, :4]])
def test_one_slice_and_tiny_volumes(trained, tmp_path, voxels):
    predict(trained, save(tmp_path / "a.nii", voxels), tmp_path)
    assert voxels_of(tmp_path / "a_seg.nii.gz").shape == np.atleast_3d(voxels).shape


def test_bad_files_are_listed_after_the_good_ones_are_done(trained, clean_mask, tmp_path):
    save(tmp_path / "in/a.nii", np.ones((5, 5, 5), np.float32))
    save(tmp_path / "in/b.nii", IMAGE)
    save(tmp_path / "in/c.nii", np.stack([IMAGE, IMAGE], -1))
    result = predict(trained, tmp_path / "in", tmp_path / "out", run_in_shell)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "a.nii has a channel that is constant" in result.stderr and "c.nii has 2 channel" in result.stderr
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["b_seg.nii.gz"]
    assert np.array_equal(voxels_of(tmp_path / "out/b_seg.nii.gz"), clean_mask)


def test_no_input_and_no_model_are_errors(trained, tmp_path):
    assert "holds no scans" in predict(trained, tmp_path, tmp_path / "out", refusal)
    assert "does not exist" in predict(trained, tmp_path / "a.nii", tmp_path / "out", refusal)
    assert "holds no trained model" in refusal("ucaps_3d", "inference", bundle_root=tmp_path, dataset_dir=tmp_path)
    assert "has no folds" in predict(trained, tmp_path, tmp_path / "out", refusal, ensemble="true")


def test_only_our_own_unchanged_masks_are_replaced(trained, tmp_path):
    scan = save(tmp_path / "a.nii", IMAGE)
    for _ in range(2):
        predict(trained, tmp_path, tmp_path, probabilities="false")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.nii", "a_seg.nii.gz"]
    corrected = save(tmp_path / "a_seg.nii.gz", LABEL).read_bytes()
    assert "a_seg.nii.gz is not an unchanged output" in predict(trained, scan, tmp_path, refusal)
    assert (tmp_path / "a_seg.nii.gz").read_bytes() == corrected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: {k: v for k, v in weights.items() if k != "head.bias"}, "does not fit the network"),
        (lambda weights: weights | {"head.bias": torch.zeros(5)}, "does not fit the network"),
        (lambda weights: weights | {"head.bias": torch.full((3,), torch.nan)}, "NaN"),
        (lambda weights: {"weights": range(3)}, "holds more than tensors"),
    ],
)
def test_weights_that_do_not_fit(trained, tmp_path, spoil, message):
    path = shutil.copytree(trained, tmp_path / "run") / "models/model.pt"
    torch.save(spoil(torch.load(path)), path)
    with pytest.raises(InputError, match=f"model.pt.*{message}"):
        Segmenter.load(tmp_path / "run")


def test_a_later_format_is_refused(trained, tmp_path):
    (shutil.copytree(trained, tmp_path / "run") / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade capsule-nets"):
        Segmenter.load(tmp_path / "run")


def test_evaluate_leaves_out_what_the_model_was_trained_on(trained, data, tmp_path):
    run(trained, trained / "configs/evaluate.yaml", dataset_dir=data, output_dir=tmp_path / "a")
    assert metrics_of(tmp_path / "a")["dice"] == metrics_of(trained)["dice"]
    run(
        "ucaps_3d",
        "train",
        "evaluate",
        bundle_root=trained,
        dataset_dir=data,
        output_dir=tmp_path / "b",
        include_seen="true",
    )
    assert (metrics_of(tmp_path / "b")["cases"], len(metrics_of(tmp_path / "b")["seen"])) == (8, 6)
    assert "6 of them were seen in training" in (tmp_path / "b/report.html").read_text("utf-8")
    assert "holds a run of train" in refusal(
        trained, trained / "configs/evaluate.yaml", dataset_dir=data, output_dir=trained
    )


def test_evaluate_refuses_labels_that_mean_something_else(trained, tmp_path):
    swapped = decathlon(tmp_path / "data", 1, labels={"0": "background", "1": "cube", "2": "box"})
    assert "Renumber" in refusal(
        trained, trained / "configs/evaluate.yaml", dataset_dir=swapped, output_dir=tmp_path / "a"
    )


def test_a_picture_does_not_suit_a_model_of_scans(trained, tmp_path):
    Image.fromarray(IMAGE[:, :, 3].astype(np.uint8)).save(tmp_path / "a.png")
    assert "a.png does not suit" in predict(trained, tmp_path, tmp_path / "out", refusal)


def test_one_of_monais_inferers_can_take_our_place(trained, clean_mask, tmp_path):
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 16]}
    predict(trained, save(tmp_path / "a.nii", IMAGE), tmp_path, inferer=inferer)
    assert np.array_equal(voxels_of(tmp_path / "a_seg.nii.gz"), clean_mask)
