import json
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, decathlon, needs_shared

from capsule_transforms import InputError
from capsule_transforms.datasets.cases import Case, Layout, find_inputs
from capsule_transforms.datasets.description import parse_labels
from capsule_transforms.datasets.fingerprint import Fingerprint
from capsule_transforms.datasets.folds import make_folds, set_aside
from capsule_transforms.datasets.layouts import find_data_set
from capsule_transforms.datasets.people import named_person, people_of
from capsule_transforms.errors import Problems

ISEG = Layout(["-T1", "-T2"], "-label")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def listing(cases):
    return {case.name: [path.name for path in (*case.images, case.label) if path] for case in cases}


def test_plain_folders_pair_by_name(tmp_path):
    images = (
        "Images/b.nii",
        "Images/a.1.NII.GZ",
        "Images/._b.nii",
        "Images/notes.txt",
        "Images/x/b.nrrd",
        "Images/b.png",
    )
    data = find_data_set(touch(tmp_path, *images, "masks/B_mask.mha", "masks/a.1.nii", "masks/x/b.seg.nrrd"), Layout())
    assert listing(data.labelled) == {
        "a.1": ["a.1.NII.GZ", "a.1.nii"],
        "b": ["b.nii", "B_mask.mha"],
        "x/b": ["b.nrrd", "b.seg.nrrd"],
    }
    assert not data.problems.messages


def test_nnunet_folders(tmp_path):
    touch(
        tmp_path,
        *(f"images{part}/{name}_000{k}.nii.gz" for part, name in (("Tr", "a_0001"), ("Ts", "t")) for k in (1, 0)),
    )
    description = {"channel_names": {"1": "PET", "0": "CT"}, "labels": {"background": 0, "b": 2, "a": "1"}}
    (touch(tmp_path, "labelsTr/a_0001.nii.gz") / "dataset.json").write_text(json.dumps(description))
    data = find_data_set(tmp_path, Layout())
    assert listing(data.labelled) == {"a_0001": ["a_0001_0000.nii.gz", "a_0001_0001.nii.gz", "a_0001.nii.gz"]}
    assert listing(data.unlabelled) == {"t": ["t_0000.nii.gz", "t_0001.nii.gz"]}
    assert (data.channels, list(data.labels.items())) == (["CT", "PET"], [(0, "background"), (1, "a"), (2, "b")])


def test_files_told_apart_by_suffix(tmp_path):
    names = [
        f"subject-{n}-{kind}" for n, kinds in ((1, "T1 T2 label"), (11, "T1 T2"), (2, "T1")) for kind in kinds.split()
    ]
    data = find_data_set(touch(tmp_path, *(name + end for name in names for end in (".hdr", ".img"))), ISEG)
    assert listing(data.labelled) == {"subject-1": ["subject-1-T1.hdr", "subject-1-T2.hdr", "subject-1-label.hdr"]}
    assert list(listing(data.unlabelled)) == ["subject-11"]
    assert "subject-2-T2" in data.problems.messages[0]
    assert listing(find_inputs(tmp_path / "subject-1-T2.img", ISEG, Problems())) == {
        "subject-1": ["subject-1-T1.img", "subject-1-T2.img"]
    }


def test_unpaired_and_duplicate_files_are_all_listed(tmp_path):
    touch(tmp_path, *(f"images/{n}.nii" for n in "abd"), *(f"labels/{n}.nii" for n in ("a", "c", "d", "d_seg")))
    messages = "\n".join(find_data_set(tmp_path, Layout()).problems.messages)
    assert all(text in messages for text in ("b.nii has no label", "c.nii has no", "d.nii has two labels"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dataset_json_as_windows_saves_it(tmp_path, encoding):
    path = decathlon(tmp_path, 2, labels={"0": "fond", "1": "tête"}) / "dataset.json"
    clean = find_data_set(tmp_path, Layout())
    text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").replace("/", "\\\\").encode(encoding))
    data = find_data_set(tmp_path, Layout())
    assert (data.labelled, data.labels) == (clean.labelled, {0: "fond", 1: "tête"})


def test_label_values_may_have_a_decimal_point():
    assert parse_labels({"background": 0.0, "liver": 10.0}, "dataset.json") == {0: "background", 10: "liver"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": {"0": "a",}}', "not valid JSON .*line 1"),
        ('{"labels": {"1": "a", "1": "b"}}', "'1' is given twice"),
        ('{"labels": {"background": 0, "whole": [1, 2]}}', "Regions are not supported"),
        ('{"labels": {"background": 0, "a": 1, "ignore": 2}}', "ignore label"),
        ('{"labels": {"1": "a", "2": "a"}}', "its own name"),
        ('{"labels": {"liver": 0, "background": 1}}', "background"),
        ('{"training": [{"image": "a.nii"}]}', 'an "image" and a "label"'),
    ],
)
def test_wrong_dataset_json(tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=f"dataset.json.*{message}"):
        find_data_set(tmp_path, Layout())


def test_listed_cases_with_one_base_name_stay_apart(tmp_path):
    training = [{"image": f"{n}/anat/t1.nii", "label": f"{n}/seg.nii"} for n in "ab"]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": training}))
    assert list(listing(find_data_set(tmp_path, Layout()).labelled)) == ["a/anat/t1", "b/anat/t1"]


def test_inputs_get_a_name_each_and_leave_out_labels_and_masks(tmp_path):
    scans = ("a/t1.nii.gz", "b/t1.nii.gz", "1.3.6.1.nii", "1.3.6.2.nii", "x.mhd", "x.nrrd", "left_seg.nii")
    touch(
        tmp_path,
        *scans,
        "a/t1_seg.nii.gz",
        "labelsTr/c.nii",
        "out/y_seg.nii.gz",
        "out/.capsule-nets-outputs",
        ".cache/z.nii",
        "._x.nrrd",
        "x.raw",
    )
    names = [case.name for case in find_inputs(tmp_path, Layout(), Problems())]
    assert sorted(names) == ["1.3.6.1", "1.3.6.2", "a/t1", "b/t1", "left_seg", "x.mhd", "x.nrrd"]


def facts(names, digests=None):
    cases = (name if isinstance(name, Case) else Case(name, (Path(name),)) for name in names)
    return [
        Fingerprint(case, (), np.ones(3), (digests or {}).get(case.name, case.name), "", {}, np.ones(1))
        for case in cases
    ]


@pytest.mark.parametrize(
    ("same", "other", "pattern"),
    [
        (("hippocampus_003", "hippocampus_004"), "hippocampus_005", None),
        (("sub-a1_ses-1_T1w", "sub-a1/ses-2/x"), "sub-a10_ses-1_T1w", None),
        (("patient001_frame01", "Patient001_frame12"), "patient002_frame01", None),
        (("vol7_slice_001", "vol7_slice_120"), "vol8_slice_001", None),
        (("knee3_left", "knee3-Right_T2"), "knee4_left", None),
        (("ab_one", "ab_two"), "cd_one", "(.*)_"),
        (("ab_pre", "ab_post"), "cd_pre", None),
        (("Image_01L", "Image_01R"), "Image_02L", None),
        (("left_07", "right_07"), "left_08", None),
        (("eye_OD_07", "eye_OS_07"), "eye_OD_08", None),
    ],
)
def test_who_is_who(same, other, pattern):
    first, second, third = (named_person(Case(name, ()), pattern) for name in (*same, other))
    assert first == second != third


@pytest.mark.parametrize(
    ("form", "people"),
    [("GLI-0000{}-00{}/GLI", 6), ("T1_{}_t{}", 6), ("study2_{}_echo{}", 6), ("site{1}_{0}", 12), ("la_{}{}", 12)],
)
def test_numbered_names_that_suggest_groups_are_kept_together(form, people):
    found = people_of([Case(form.format(k // 2, k % 2), ()) for k in range(12)], None)
    assert len({person or name for name, person in found.items()}) == people


@pytest.mark.parametrize("split", ["subject", "paper"])
def test_copies_of_an_image_are_never_split(split):
    with pytest.raises(InputError, match="there are 3"):
        make_folds(facts("abcd", {"d": "a"}), 4, split)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            ["{0}/imaging.nii", "{0}/segmentation.nii", "{0}/instances/kidney_1.nii"],
            ["imaging.nii", "segmentation.nii"],
        ),
        (["{0}/{0}_frame01.nii", "{0}/{0}_frame01_gt.nii"], ["{0}_frame01.nii", "{0}_frame01_gt.nii"]),
        (["{0}/{0}-t2w.nii", "{0}/{0}-t1n.nii", "{0}/{0}-seg.nii"], ["{0}-t1n.nii", "{0}-t2w.nii", "{0}-seg.nii"]),
        (
            ["{0}/anat/{0}_T1w.nii", "derivatives/labels/{0}/anat/{0}_desc-manual_dseg.nii"],
            ["{0}_T1w.nii", "{0}_desc-manual_dseg.nii"],
        ),
        (["{0}/ct.nii", "{0}/segmentations/liver.nii", "{0}/segmentations/spleen.nii"], ["ct.nii", "segmentations"]),
        (["images/{0}.nii", "labels/{0}/liver.nii", "labels/{0}/spleen.nii"], ["{0}.nii", "{0}"]),
    ],
    ids=["KiTS", "ACDC", "BraTS", "BIDS", "a folder of structures", "two folders of structures"],
)
def test_public_layouts_need_no_renaming(tmp_path, files, expected):
    people = ["sub-1", "sub-10"]
    touch(tmp_path, *(name.format(person) for name in files for person in people))
    data = find_data_set(tmp_path, Layout())
    assert list(listing(data.labelled).values()) == [[name.format(person) for name in expected] for person in people]
    assert not data.problems.messages
    assert [case.images for case in find_inputs(tmp_path, data.layout, Problems())] == [c.images for c in data.labelled]


def test_names_that_do_not_pair_get_the_suffixes_that_would(tmp_path):
    touch(tmp_path, *(f"images/{k}_training.tif" for k in (21, 31)), *(f"masks/{k}_manual1.png" for k in (21, 31)))
    with pytest.raises(InputError, match="--label_suffix=_manual1 --channel_suffixes=.*_training"):
        find_data_set(tmp_path, Layout())
    assert list(listing(find_data_set(tmp_path, Layout(["_training"], "_manual1")).labelled)) == ["21", "31"]


def test_nnunets_own_list(tmp_path):
    listed = {"a": {"images": ["raw/t1.nii", "raw/t2.nii"], "label": "raw/drawn.nii"}}
    (tmp_path / "dataset.json").write_text(json.dumps({"dataset": listed}))
    assert listing(find_data_set(tmp_path, Layout()).labelled) == {"a": ["t1.nii", "t2.nii", "drawn.nii"]}


def test_a_person_and_copies_of_an_image_stay_in_one_fold():
    every = facts([f"sub-{k // 3}_run-{k}" for k in range(30)] + ["copy"], {"copy": "sub-4_run-12"})
    folds = make_folds(every, 4, "subject")
    assert sorted(name for fold in folds for name in fold) == sorted(each.case.name for each in every)
    fold_of = {name: k for k, fold in enumerate(folds) for name in fold}
    assert all(fold_of[f"sub-{k // 3}_run-{k}"] == fold_of[f"sub-{k // 3}_run-{k // 3 * 3}"] for k in range(30))
    assert fold_of["copy"] == fold_of["sub-4_run-12"]
    assert folds == make_folds(every[::-1], 4, "subject")
    training, validation = ({named_person(each.case) for each in part} for part in set_aside(every, None))
    assert validation and not training & validation


def test_too_few_people():
    with pytest.raises(InputError, match="there are 3. Set --folds"):
        make_folds(facts("abc"), 4, "subject")


@needs_shared
def test_the_papers_hippocampus_folds():
    cases = find_data_set(SHARED / "data/Task04_Hippocampus", Layout()).labelled
    order = np.random.RandomState(0).permutation(260)
    folds = make_folds(facts(cases), 4, "paper")
    assert folds[0][:3] == [cases[k].name for k in (233, 173, 37)]
    assert folds == [[cases[k].name for k in order[fold::4]] for fold in range(4)]


@pytest.mark.parametrize(
    ("names", "unlabelled"),
    [
        (["images/a.nii", "labels/a.nii", "images/b.nii", "imagesTs/c.nii"], ["c", "b"]),
        (["p1/p1_f1.nii", "p1/p1_f1_gt.nii", "p1/p1_4d.nii", "p2/p2_f12.nii", "p2/p2_4d.nii"], ["p2/p2_f12"]),
        (["case_1/imaging.nii", "case_1/segmentation.nii", "case_2/imaging.nii"], ["case_2/imaging"]),
    ],
)
def test_images_without_a_label_in_a_partly_labelled_data_set(tmp_path, names, unlabelled):
    data = find_data_set(touch(tmp_path, *names), Layout(), without_label="keep")
    assert len(data.labelled) == 1 and not data.problems.messages
    assert [case.name for case in data.unlabelled] == unlabelled
