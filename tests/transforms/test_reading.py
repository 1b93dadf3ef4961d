import gzip
import logging

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from forms import FORMS, dicom
from helpers import AFFINE, SHARED, blocks, needs_shared, reoriented, save
from PIL import Image

from capsule_transforms import InputError
from capsule_transforms.io.images import read_image
from capsule_transforms.io.labels import discover_labels, read_classes
from capsule_transforms.io.reading import read_channels, read_scan
from capsule_transforms.preprocessing.intensity import z_score

IMAGE, LABEL = blocks()
LABELS = {0: "background", 1: "a", 2: "b"}


@pytest.mark.parametrize("write", FORMS.values(), ids=FORMS)
def test_every_form_reads_as_the_clean_file(tmp_path, write):
    scan = read_scan(write(tmp_path, IMAGE)).to_ras()
    assert np.array_equal(scan.voxels, IMAGE[None])
    assert scan.affine == pytest.approx(AFFINE, abs=1e-4)


@pytest.mark.parametrize("write", FORMS.values(), ids=FORMS)
def test_a_truncated_file_is_named(tmp_path, write):
    path = write(tmp_path, IMAGE)
    largest = max((each for each in tmp_path.rglob("[!.]*") if each.is_file()), key=lambda each: each.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="(?i)scan.* (truncated|missing)"):
        read_scan(path)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.png", "a.dcm", "a.txt"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>" * 40])
def test_a_file_that_is_no_scan_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_scan(tmp_path / name)


def test_a_flipped_bit_in_a_gzip_file_is_found(tmp_path):
    content = bytearray(gzip.compress(nib.Nifti1Image(IMAGE, AFFINE).to_bytes(), compresslevel=0))
    content[2000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match="a.nii.gz is truncated or damaged"):
        read_scan(tmp_path / "a.nii.gz")


def test_analyze_by_either_half_and_without_one(tmp_path):
    header = save(tmp_path / "a.hdr", IMAGE[..., None].astype(">i2"), np.diag([-1.0, 2, 3, 1]), nib.AnalyzeImage)
    for path in (header, tmp_path / "a.img"):
        assert np.array_equal(read_scan(path).voxels[0], IMAGE)
        assert read_scan(path).spacing.tolist() == [1, 2, 3]
    (tmp_path / "a.img").unlink()
    with pytest.raises(InputError, match="a.hdr lacks its .img"):
        read_scan(header)


def test_channels_on_the_fourth_or_fifth_axis_or_in_files(tmp_path):
    both = np.stack([IMAGE, 300 - IMAGE])
    paths = [save(tmp_path / "4.nii", np.moveaxis(both, 0, -1))]
    parts = [save(tmp_path / "a.nii", both[0]), save(tmp_path / "b.nii", both[1])]
    volumes = [sitk.ReadImage(str(part)) for part in parts]
    for name, join in (
        ("5.nii", sitk.Compose),
        ("v.nrrd", sitk.Compose),
        ("v.mha", sitk.Compose),
        ("4.mha", sitk.JoinSeries),
    ):
        sitk.WriteImage(join(volumes), str(tmp_path / name))
        paths.append(tmp_path / name)
    turned = save(tmp_path / "c.nii", *reoriented(both[1], "PIR"))
    for scan in (*map(read_scan, paths), read_channels([parts[0], turned])):
        assert np.array_equal(scan.voxels, both)
        assert scan.affine == pytest.approx(AFFINE)


@pytest.mark.parametrize("name", ["a.nii", "a.mha"])
def test_too_many_voxels_are_refused_from_the_header(tmp_path, name):
    header = nib.Nifti1Header()
    header.set_data_shape((20000, 20000, 20000))
    header["vox_offset"] = 352
    meta = b"NDims = 3\nDimSize = 20000 20000 20000\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    (tmp_path / name).write_bytes(header.binaryblock + bytes(4) if name == "a.nii" else meta)
    with pytest.raises(InputError, match="20000 x 20000 x 20000.* the limit is"):
        read_scan(tmp_path / name)


def test_dicom_that_is_not_one_whole_series(tmp_path):
    series = dicom(tmp_path, IMAGE)
    with pytest.raises(InputError, match="one slice of many"):
        read_scan(series / "IM3")
    (series / "IM3").unlink()
    with pytest.raises(InputError, match="missing, repeated or unevenly spaced"):
        read_scan(series)
    with pytest.raises(InputError, match="2 DICOM series"):
        read_scan(dicom(tmp_path, IMAGE, "OTHER"))


@pytest.mark.parametrize(("mode", "name"), [("L", "a.png"), ("RGBA", "a.png"), ("P", "a.png"), ("I;16", "a.TIF")])
def test_grey_pictures(tmp_path, mode, name):
    pixels = IMAGE[:, :, 3].astype(np.uint8)
    Image.fromarray(pixels.T).convert(mode).save(tmp_path / name)
    assert np.array_equal(read_scan(tmp_path / name).voxels[..., 0], pixels[None])


def test_missing_voxels_are_counted_and_leave_the_rest_alone(tmp_path, caplog):
    holed = np.pad(IMAGE, [(0, 1), (0, 0), (0, 0)], constant_values=np.nan)
    holed[-1, 0, :2] = np.inf, -np.inf
    with caplog.at_level(logging.WARNING):
        voxels = read_image([save(tmp_path / "a.nii", holed)]).voxels[0].copy()
    z_score(voxels)
    assert "a.nii: 192 NaN or infinite voxels" in caplog.text
    assert voxels[:-1] == pytest.approx((IMAGE - IMAGE.mean()) / IMAGE.std(ddof=1), abs=1e-5)
    assert not voxels[-1].any()


@pytest.mark.parametrize(
    ("voxels", "message"),
    [
        (np.full((4, 5, 6), 7.3), "constant"),
        (np.full((4, 5, 6), np.nan), "constant or empty"),
        (np.stack([IMAGE, IMAGE]), r"12 channel\(s\), but 1"),
        (IMAGE.astype(np.complex64), "real-valued"),
    ],
)
def test_unusable_images(tmp_path, voxels, message):
    with pytest.raises(InputError, match=f"a.nii .*{message}"):
        read_image([save(tmp_path / "a.nii", voxels)], 1)


def classes_from(tmp_path, voxels, affine=AFFINE, labels=LABELS, aliases=None):
    image = read_scan(save(tmp_path / "image.nii", IMAGE))
    return read_classes(save(tmp_path / "label.nii", voxels, affine), image, labels, aliases or {})


@pytest.mark.parametrize(
    "stored",
    [
        reoriented(LABEL, "PIR"),
        (LABEL, AFFINE @ np.diag([1 + 1e-5] * 3 + [1])),
        (LABEL[..., None],),
        (np.array([0, 0.9882, 2.0235], np.float32)[LABEL],),
        (np.array([np.nan, 1, 2], np.float32)[LABEL],),
        (np.array([0, 4, 300], np.int16)[LABEL], AFFINE, {0: "", 4: "a", 300: "b"}),
        (LABEL, AFFINE, {0: "", 10: "a", 150: "b"}, {1: 10, 2: 150}),
    ],
    ids=["other axes", "rounded header", "trailing axis", "floats", "nan outside", "gaps", "aliases"],
)
def test_labels_as_they_are_stored(tmp_path, stored):
    assert np.array_equal(classes_from(tmp_path, *stored), LABEL)


def test_255_stands_for_the_only_class(tmp_path):
    binary = np.minimum(LABEL, 1)
    assert np.array_equal(classes_from(tmp_path, 255 * binary, labels={0: "", 1: "a"}), binary)
    assert list(discover_labels([{0, 1}, {0, 255}], tmp_path)) == [0, 1]
    assert list(discover_labels([{0, 1, 255}], tmp_path)) == [0, 1, 255]
    with pytest.raises(InputError, match="smoothed masks"):
        discover_labels([set(range(200))], tmp_path)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ((LABEL, AFFINE + np.outer([1, 0, 0, 0], [0, 0, 0, 0.5])), "not on the grid of .*image.nii"),
        ((LABEL, np.eye(4)), "not on the grid"),
        ((LABEL, np.diag([-1, -1, 1, 1]) @ AFFINE), "not on the grid"),
        ((LABEL[..., :-1],), r"its size is \(14, 16, 11\)"),
        ((LABEL * 2,), r"holds the value 4, but the labels are \[0, 1, 2\]"),
        ((np.minimum(LABEL, 1) * 255,), "holds the value 255"),
        ((LABEL * np.float32(0.7),), "fractions"),
        ((LABEL.astype(np.int16) - 1,), "from -1"),
        ((np.stack([LABEL, LABEL], -1),), "2 channels"),
    ],
)
def test_wrong_labels(tmp_path, stored, message):
    with pytest.raises(InputError, match=f"label.nii.*{message}"):
        classes_from(tmp_path, *stored)


@needs_shared
def test_public_samples_agree_across_formats():
    folder = SHARED / "data/formats"
    first, *others = (
        read_scan(folder / "derived" / name)
        for name in ("oblique_nifti_pair.hdr", "oblique.mha", "oblique.mhd", "oblique.nrrd")
    )
    assert all(np.allclose(scan.on_grid_of(first).voxels, first.voxels, rtol=1e-5) for scan in others)
    big, little = (read_scan(folder / "derived" / f"analyze_4d_{order}.hdr") for order in ("be", "le"))
    assert np.array_equal(big.voxels, little.voxels)
    balls = [read_scan(path).voxels for path in (folder / "pynrrd").glob("Ball*") if path.suffix != ".raw"]
    assert len(balls) == 4 and all(np.array_equal(ball, balls[0]) for ball in balls)
    for path in (folder / "nibabel").glob("*.nii*"):
        expected = nib.load(path).get_fdata()
        assert np.allclose(np.moveaxis(read_scan(path).voxels, 0, -1).reshape(expected.shape), expected, equal_nan=True)
