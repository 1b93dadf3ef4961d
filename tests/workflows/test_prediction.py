"""Using a finished run."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
import torch
from forms import FORMS, PATIENT
from helpers import AFFINE, blocks, dice, read, refusal, rows_of, run, run_in_shell, save, voxels_of
from monai.data import MetaTensor
from PIL import Image

from capsule_nets.workflows import Segmenter, prediction
from capsule_transforms import InputError
from capsule_transforms.io.reading import read_scan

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
        assert np.array_equal(mask.to_ras().voxels[0], clean_mask), name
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
    predict(trained, save(tmp_path / "a.nii", voxels), tmp_path, allow_unlike=True)
    assert voxels_of(tmp_path / "a_seg.nii.gz").shape == np.atleast_3d(voxels).shape


def test_bad_files_are_listed_after_the_good_ones_are_done(trained, clean_mask, tmp_path):
    save(tmp_path / "in/a.nii", np.ones((5, 5, 5), np.float32))
    save(tmp_path / "in/b.nii", IMAGE)
    save(tmp_path / "in/c.nii", np.stack([IMAGE, IMAGE], -1))
    result = predict(trained, tmp_path / "in", tmp_path / "out", run_in_shell)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "a.nii has a channel that is constant" in result.stderr and "c.nii has 2 channel" in result.stderr
    assert [path.name for path in (tmp_path / "out").glob("*.gz")] == ["b_seg.nii.gz"]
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
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.nii", "a_seg.nii.gz", "scans.csv", "scans.html"]
    corrected = save(tmp_path / "a_seg.nii.gz", LABEL[::-1]).read_bytes()  # The model may find LABEL exactly.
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


def test_a_picture_does_not_suit_a_model_of_scans(trained, tmp_path):
    Image.fromarray(IMAGE[:, :, 3].astype(np.uint8)).save(tmp_path / "a.png")
    assert "a.png does not suit" in predict(trained, tmp_path, tmp_path / "out", refusal)


def test_one_of_monais_inferers_can_take_our_place(trained, clean_mask, tmp_path):
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 16]}
    predict(trained, save(tmp_path / "a.nii", IMAGE), tmp_path, inferer=inferer)
    assert np.array_equal(voxels_of(tmp_path / "a_seg.nii.gz"), clean_mask)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"handlers::0::load_path": "nowhere.pt"}, "handlers is changed"),
        ({"evaluator::amp": True}, "evaluator is changed"),
        ({"spacing": [2, 2, 2]}, "no setting --spacing"),
        ({"inferer::overlp": 0}, "unexpected keyword argument 'overlp'"),
        ({"postprocessing::transforms": []}, "must hold RestoreClassesd"),
        ({"preprocessing::transforms::2::axcodes": "LPS"}, "crops, pads or turns"),
    ],
)
def test_a_change_that_would_be_ignored_or_misplace_the_mask_is_refused(trained, tmp_path, overrides, message):
    assert message in predict(trained, save(tmp_path / "a.nii", IMAGE), tmp_path / "out", refusal, **overrides)


def test_an_edit_of_the_pipeline_takes_effect_and_one_of_the_plan_is_refused(trained, clean_mask, tmp_path):
    model, scan = shutil.copytree(trained, tmp_path / "run"), save(tmp_path / "a.nii", IMAGE)
    config = read(model / "configs/inference.json")
    config["postprocessing"]["transforms"].insert(
        1, {"_target_": "LabelFilterd", "keys": "pred", "applied_labels": [2]}
    )
    config["postprocessing"]["transforms"].insert(0, {"_target_": "GaussianSmoothd", "keys": "pred", "sigma": 0.01})
    (model / "configs/inference.json").write_text(json.dumps(config))
    for name in ("run", "run_evaluator"):
        predict(model, scan, tmp_path / f"{name}_masks", run_id=name)
        assert np.array_equal(voxels_of(tmp_path / f"{name}_masks/a_seg.nii.gz"), clean_mask * (clean_mask == 2))
    assert Segmenter.load(model)(scan).max(initial=0, where=clean_mask == 1) == 0
    (model / "configs/plan.json").write_text(json.dumps(read(model / "configs/plan.json") | {"mirror_axes": [1]}))
    assert "changing it changes nothing" in predict(model, scan, tmp_path / "out", refusal)


@pytest.mark.parametrize(
    ("voxels", "scale", "message"),
    [(np.tile(IMAGE, (6, 1, 1)), [1, 1, 1], "its extent is 84 × 24 × 24 mm"), (IMAGE, [1, 1, 0.01], "its spacing is")],
)
def test_a_scan_unlike_the_training_scans_is_refused_unless_asked_for(trained, tmp_path, voxels, scale, message):
    scan = save(tmp_path / "a.nii", voxels, AFFINE * [*scale, 1])
    assert message in predict(trained, scan, tmp_path / "out", refusal)
    assert not list(tmp_path.glob("out/*.gz"))
    predict(trained, scan, tmp_path / "out", allow_unlike=True)
    assert voxels_of(tmp_path / "out/a_seg.nii.gz").shape == voxels.shape


@pytest.mark.parametrize("factor", [30, 1000, -1000])
def test_a_hot_voxel_leaves_the_mask(trained, clean_mask, factor):
    image = IMAGE.copy()
    image[13, 0, 11] = factor * IMAGE.max()
    assert dice(Segmenter.load(trained)(image, affine=AFFINE), clean_mask) > 0.97


def test_images_in_memory(trained, clean_mask):
    segmenter = Segmenter.load(trained)
    turned = nib.Nifti1Image(IMAGE, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    found = segmenter.segment(turned, probabilities=True)
    assert np.array_equal(nib.as_closest_canonical(nib.Nifti1Image(found.mask, found.affine)).dataobj, clean_mask)
    assert np.array_equal(found.probabilities.argmax(-1), found.mask)
    assert np.array_equal(segmenter(MetaTensor(IMAGE[None], affine=AFFINE)), clean_mask)
    assert np.array_equal(segmenter(IMAGE, affine=AFFINE), clean_mask) and np.array_equal(IMAGE, blocks(99)[0])
    with pytest.raises(InputError, match="Give its 4 × 4 affine"):
        segmenter(IMAGE)


def test_volumes_doubt_and_warnings(trained, clean_mask, tmp_path, caplog):
    save(tmp_path / "in/=clean.nii", IMAGE)
    save(tmp_path / "in/<noisy>.nii", IMAGE + np.random.default_rng(0).normal(0, 150, IMAGE.shape))
    save(tmp_path / "in/part.nii", IMAGE[:, :, :6])
    predict(trained, tmp_path / "in", tmp_path / "out")
    rows = {(row["scan"], row["class"]): row for row in rows_of(tmp_path / "out/scans.csv")}
    assert float(rows["'=clean", "cube"]["volume_ml"]) == pytest.approx((clean_mask == 2).sum() * 3 / 1000)
    assert float(rows["<noisy>", "box"]["doubt"]) > 2 * float(rows["'=clean", "box"]["doubt"])
    assert not rows["'=clean", "box"]["warning"] and "Check part:" in caplog.text
    page = (tmp_path / "out/scans.html").read_text("utf-8")
    assert 0 < page.index("&lt;noisy&gt;") < page.index("=clean")


def test_another_persons_scan_of_the_same_name_replaces_nothing(trained, tmp_path):
    first, second = (save(tmp_path / person / "t1.nii", blocks(k)[0]) for k, person in enumerate("ab"))
    predict(trained, first, tmp_path / "out", probabilities=True)
    before = {path: path.read_bytes() for path in tmp_path.glob("out/t1*")}
    assert "made from another scan" in predict(trained, second, tmp_path / "out", refusal)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("out/t1*")}
    predict(trained, save(first, blocks(2)[0]), tmp_path / "out")
    assert [path.name for path in tmp_path.glob("out/t1*")] == ["t1_seg.nii.gz"]


def test_a_second_command_segments_only_what_is_missing_or_changed(trained, tmp_path, capsys):
    for k in range(4):
        save(tmp_path / f"in/{k}.nii", blocks(k)[0])
    predict(trained, tmp_path / "in", tmp_path / "out")
    (tmp_path / "out/0_seg.nii.gz").unlink()
    save(tmp_path / "in/1.nii", IMAGE)
    predict(trained, tmp_path / "in", tmp_path / "out")
    assert "Wrote 2 masks" in capsys.readouterr().out.splitlines()[-1]
    assert dice(voxels_of(tmp_path / "out/1_seg.nii.gz"), LABEL) > 0.9 and len(rows_of(tmp_path / "out/scans.csv")) == 8


def test_links_long_names_and_memory_cost_one_scan_each(trained, tmp_path, monkeypatch):
    root, segment = tmp_path / "in", Segmenter.segment
    for name in ("a/good.nii", "b/huge.nii", "out/inside.nii", "x" * 249 + ".nii"):
        save(root / name, IMAGE)
    for link, target in {"a/to_b": "../b", "b/to_a": "../a", "loop.nii": "loop.nii", "dead.nii.gz": "gone"}.items():
        (root / link).symlink_to(target)

    def hungry(self, scan, **options):
        return np.empty(2**60, np.uint8) if "huge" in scan.path.name else segment(self, scan, **options)

    monkeypatch.setattr(Segmenter, "segment", hungry)
    message = predict(trained, root, root / "out", refusal)
    assert all(
        text in message
        for text in ("4 problems", "loop.nii is missing", "dead.nii.gz is missing", "more memory", "too long")
    )
    assert sorted(path.name for path in root.glob("out/*/*.gz")) == ["good_seg.nii.gz", "inside_seg.nii.gz"]


def test_two_commands_share_one_folder(tmp_path):
    def write(text):
        folder = prediction.OutputFolder(tmp_path)
        for k in range(30):
            folder.write({"both": f"{text}{k}", f"{text}{k}": "a"})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    assert len(list(tmp_path.glob("[!.]*"))) == 61
