"""DICOM, 3D Slicer's files and pictures, in the forms in which programs really save them."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from forms import dicom
from helpers import AFFINE, blocks, save, two_folders
from PIL import Image
from pydicom import Dataset, uid

from capsule_transforms import InputError
from capsule_transforms.datasets.cases import Layout, find_inputs
from capsule_transforms.datasets.fingerprint import check_labels, fingerprint_all
from capsule_transforms.datasets.layouts import find_data_set
from capsule_transforms.errors import Problems
from capsule_transforms.io.itk_formats import write_volume
from capsule_transforms.io.labels import read_classes, read_label
from capsule_transforms.io.masks import nifti_bytes
from capsule_transforms.io.reading import read_scan
from capsule_transforms.io.segments import named_labels

IMAGE, LABEL = blocks()
LABELS = {0: "background", 1: "box", 2: "cube"}
PIXELS, DRAWN = IMAGE[:, :, 3].astype(np.uint8), LABEL[:, :, 6] + LABEL[:, :, 3] * (LABEL[:, :, 6] == 0)


def item(**fields):
    made = Dataset()
    made.update(fields)
    return made


def enhanced(folder, order):
    """One file of the slices in ``order``, each frame with its own position and scaling."""
    series = dicom(folder, IMAGE)
    slices = sorted(map(pydicom.dcmread, series.iterdir()), key=lambda each: each.ImagePositionPatient[2])
    frames, data = [slices[k] for k in order], pydicom.dcmread(series / "IM0")
    data.SOPClassUID = data.file_meta.MediaStorageSOPClassUID = uid.EnhancedMRImageStorage
    data.NumberOfFrames, data.PixelData = len(frames), b"".join(each.PixelData for each in frames)
    plane = item(ImageOrientationPatient=data.ImageOrientationPatient)
    shared = item(PlaneOrientationSequence=[plane], PixelMeasuresSequence=[item(PixelSpacing=data.PixelSpacing)])
    data.SharedFunctionalGroupsSequence = [shared]
    data.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=each.ImagePositionPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=each.RescaleSlope, RescaleIntercept=-100)],
        )
        for each in frames
    ]
    del data.ImagePositionPatient, data.ImageOrientationPatient, data.RescaleSlope, data.RescaleIntercept
    (folder / "frames").mkdir()
    data.save_as(folder / "frames/IM_0001")
    return folder / "frames"


def test_shuffled_frames_with_their_own_scaling(tmp_path):
    scan = read_scan(enhanced(tmp_path, np.random.default_rng(0).permutation(12))).to_ras()
    assert np.array_equal(scan.voxels[0], IMAGE) and scan.affine == pytest.approx(AFFINE)


@pytest.mark.parametrize(("order", "message"), [([*range(12)] * 2, "holds 2 volumes"), ([0, 1, 2, 5, 6], "missing")])
def test_frames_that_are_not_one_volume(tmp_path, order, message):
    with pytest.raises(InputError, match=message):
        read_scan(enhanced(tmp_path, order))


def test_reports_and_localisers_are_passed_over_and_each_series_is_a_scan(tmp_path):
    series = dicom(tmp_path, IMAGE)
    extra = pydicom.dcmread(series / "IM0")
    extra.ImageType, extra.ImageOrientationPatient = ["ORIGINAL", "PRIMARY", "LOCALIZER"], [0, 1, 0, 0, 0, 1]
    extra.save_as(series / "A_scout")
    del extra.PixelData, extra.Rows, extra.ImageType
    extra.SOPClassUID, extra.Modality = uid.RTStructureSetStorage, "RTSTRUCT"
    extra.save_as(series / "A_contours.dcm")
    assert np.array_equal(read_scan(series).to_ras().voxels[0], IMAGE)
    dicom(tmp_path, IMAGE + 1, "OTHER")
    scans = [read_scan(case.images[0]).to_ras() for case in find_inputs(tmp_path, Layout(), Problems())]
    assert np.array_equal([scan.voxels[0] for scan in scans], [IMAGE, IMAGE + 1])
    (series / "IM99").symlink_to("absent")
    with pytest.raises(InputError, match="IM99 is missing"):
        read_scan(find_inputs(tmp_path, Layout(), Problems())[0].images[0])


def test_a_tilted_gantrys_mask_has_no_qform_to_contradict_its_sform(tmp_path):
    for path in (series := dicom(tmp_path, IMAGE)).iterdir():
        data = pydicom.dcmread(path)
        data.ImagePositionPatient[1] -= 0.25 * data.ImagePositionPatient[2]
        data.save_as(path)
    mask = nib.Nifti1Image.from_bytes(nifti_bytes(LABEL, read_scan(series), zipped=False))
    assert mask.affine[:3, 2] == pytest.approx([0, 0.5, 2]) and mask.header["qform_code"] == 0


def test_freesurfers_mgz(tmp_path):
    nib.save(nib.MGHImage(IMAGE, AFFINE), tmp_path / "orig.mgz")
    scan = read_scan(find_inputs(tmp_path, Layout(), Problems())[0].images[0])
    assert np.array_equal(scan.voxels[0], IMAGE) and scan.affine == pytest.approx(AFFINE)


def test_slicers_segments_go_by_name_and_may_be_cropped(tmp_path):
    image, path = read_scan(save(tmp_path / "a.nii", IMAGE)), tmp_path / "a.seg.nrrd"
    moved = AFFINE @ nib.affines.from_matvec(np.eye(3), [1, 2, 1])
    write_volume(path, np.uint8([0, 2, 1])[LABEL][1:13, 2:15, 1:11], moved, {"Cube": 1, "box": 2, "unused": 3})
    assert np.array_equal(read_classes(path, image, LABELS, {}), LABEL)
    with pytest.raises(InputError, match="has Cube, which is none of"):
        read_classes(path, image, {0: "background", 1: "box", 2: "ball"}, {})


def test_overlapping_layers_and_files_give_the_smaller_structure(tmp_path):
    image, masks = read_scan(save(tmp_path / "a.nii", IMAGE)), {"cube": LABEL == 2, "box": LABEL > 0}
    paths = [save(tmp_path / f"structures/{name}.nii", np.uint8(mask)) for name, mask in masks.items()]
    layers = sitk.Compose([sitk.ReadImage(str(path)) for path in paths])
    for k, name in enumerate(masks):
        for field, value in {"Name": name, "LabelValue": "1", "Layer": str(k)}.items():
            layers.SetMetaData(f"Segment{k}_{field}", value)
    sitk.WriteImage(layers, str(tmp_path / "a.seg.nrrd"))
    for path in (tmp_path / "a.seg.nrrd", tmp_path / "structures"):
        assert named_labels([path], None) == LABELS
        assert np.array_equal(read_label(path, image, LABELS), LABEL)


@pytest.mark.parametrize("codes", [(1, 2), (0, 0)])
def test_a_label_that_itk_wrote_fits_a_header_that_itk_reads_otherwise(tmp_path, codes):
    image = nib.Nifti1Image(IMAGE, None)
    image.set_qform(AFFINE @ nib.affines.from_matvec(np.diag([-1, 1, 1]), [13, 0, 0]), codes[0])
    image.set_sform(AFFINE, codes[1])
    nib.save(image, tmp_path / "a.nii")
    drawn = sitk.GetImageFromArray(LABEL.T)
    drawn.CopyInformation(sitk.ReadImage(str(tmp_path / "a.nii")))
    sitk.WriteImage(drawn, str(tmp_path / "label.nii"))
    assert np.array_equal(read_label(tmp_path / "label.nii", read_scan(tmp_path / "a.nii")), LABEL)


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS.T)).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(read_scan(tmp_path / "turned.png").voxels[0, :, :, 0], PIXELS)
    picture = Image.fromarray(PIXELS.T).convert("RGB")
    picture.save(tmp_path / "camera.jpg", "MPO", save_all=True, append_images=[picture.resize((4, 4))], quality=100)
    assert read_scan(tmp_path / "camera.jpg").voxels[0, :, :, 0] == pytest.approx(PIXELS, abs=3)
    deep = np.stack([PIXELS.T.astype(np.uint16) * k for k in (1, 2, 9)], -1)
    for name in ("deep.png", "deep.tif"):
        sitk.WriteImage(sitk.GetImageFromArray(deep, isVector=True), str(tmp_path / name))
        assert np.array_equal(read_scan(tmp_path / name).voxels[..., 0].T, deep)


@pytest.mark.parametrize("form", ["rgb", "white background", "palette", "own palettes"])
def test_coloured_masks_give_the_same_classes(tmp_path, form):
    colours = np.uint8([[255] * 3 if form == "white background" else [0] * 3, [250, 50, 83], [61, 245, 61]])
    paths = [tmp_path / f"{k}.png" for k in range(2)]
    for k, path in enumerate(paths):
        order = np.uint8([0, 2, 1] if form == "own palettes" and k else [0, 1, 2])
        mask = Image.fromarray((order if "palette" in form else colours)[DRAWN.T])
        if "palette" in form:
            mask.putpalette(colours[order].tobytes())
        mask.save(path)
    labels, image = named_labels(paths, None) or LABELS, read_scan(paths[0])
    assert all(np.array_equal(read_classes(path, image, labels, {})[..., 0], DRAWN) for path in paths)


def test_masks_as_jpeg_in_the_alpha_channel_and_under_an_inverting_lut(tmp_path):
    mask = np.uint8(DRAWN.T > 0) * 255
    Image.fromarray(mask).save(tmp_path / "a.jpg", quality=75)
    Image.fromarray(np.dstack([np.full_like(mask, 255)] * 3 + [mask])).save(tmp_path / "a.png")
    Image.fromarray(255 - mask).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert mask.tobytes() in (tmp_path / "a.tif").read_bytes()
    image = read_scan(tmp_path / "a.jpg")
    assert all(np.array_equal(read_label(path, image)[..., 0].T, mask) for path in tmp_path.iterdir())
    Image.fromarray(DRAWN.T * np.uint8(127)).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="JPEG mask that is not black and white"):
        read_label(tmp_path / "a.jpg", image)


def test_labels_on_every_other_slice_are_named(tmp_path):
    sparse = np.zeros_like(LABEL)
    sparse[2:12, 2:12, ::2] = 1
    data = find_data_set(two_folders(tmp_path, {"sparse": (IMAGE, sparse), "whole": (IMAGE, LABEL)}), Layout())
    check_labels(fingerprint_all(data.labelled, 1, None, data.problems), None, {}, data.problems)
    (message,) = data.problems.messages
    assert "sparse.nii.gz is drawn on only some of its slices along S" in message
