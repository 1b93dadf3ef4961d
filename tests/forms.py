"""One scan, written in the forms that users bring. Each function returns the path to give."""

import gzip

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from helpers import AFFINE, reoriented, save
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

PATIENT = "Secret^Person"


def turned(codes):
    return lambda folder, voxels: save(folder / "scan.nii.gz", *reoriented(voxels, codes))


def nifti(name="scan.nii.gz", kind=nib.Nifti1Image, change=lambda voxels: voxels):
    return lambda folder, voxels: save(folder / name, change(voxels), kind=kind)


def renamed(name):
    return lambda folder, voxels: save(folder / "a.nii.gz", voxels).rename(folder / name)


def in_unit(unit, millimetres):
    def write(folder, voxels):
        image = nib.Nifti1Image(voxels, np.diag([1 / millimetres] * 3 + [1]) @ AFFINE)
        image.header.set_xyzt_units(unit)
        nib.save(image, folder / "scan.nii")
        return folder / "scan.nii"

    return write


def scaled_big_endian(folder, voxels):
    image = nib.Nifti1Image((2 * (voxels - 10)).astype(">i2"), AFFINE, nib.Nifti1Header(endianness=">"), dtype=">i2")
    image.header.set_slope_inter(0.5, 10)
    image.header["descrip"] = PATIENT
    nib.save(image, folder / "scan.nii")
    return folder / "scan.nii"


def only_qform(folder, voxels):
    image = nib.Nifti1Image(voxels, None)
    image.set_qform(AFFINE, 1)
    nib.save(image, folder / "scan.nii")
    return folder / "scan.nii"


def itk(name, compressed=False):
    def write(folder, voxels):
        source = save(folder / ".source.nii", *reoriented(voxels, "PIR"))
        sitk.WriteImage(sitk.ReadImage(str(source)), str(folder / name.lower()), compressed)
        return (folder / name.lower()).rename(folder / name)

    return write


def nrrd_in_metres(folder, voxels):
    directions = " ".join(f"({x},{y},{z})" for x, y, z in AFFINE[:3, :3].T / 1000)
    header = [
        "NRRD0004",
        "type: short",
        "dimension: 3",
        "space: right-anterior-superior",
        "sizes: " + " ".join(map(str, voxels.shape)),
        f"space directions: {directions}",
        "endian: big",
        "encoding: gzip",
        'space units: "m" "m" "m"',
        "space origin: ({},{},{})".format(*AFFINE[:3, 3] / 1000),
    ]
    data = gzip.compress(voxels.astype(">i2").tobytes("F"))
    (folder / "scan.nrrd").write_bytes("\n".join([*header, "", ""]).encode() + data)
    return folder / "scan.nrrd"


def dicom(folder, voxels, prefix="IM"):
    """Files without an extension, named out of order, each with a scaling of its own."""
    series, uid = folder / "scan", generate_uid(entropy_srcs=[prefix])
    series.mkdir(exist_ok=True)
    for k in range(voxels.shape[2]):
        slope, data = 1 / (1 + k % 2), pydicom.Dataset()
        data.SOPClassUID, data.SOPInstanceUID, data.SeriesInstanceUID = MRImageStorage, f"{uid[:50]}.{k + 1}", uid
        data.Modality, data.PatientName, data.PatientID = "MR", PATIENT, PATIENT
        data.ImagePositionPatient = list((AFFINE @ [0, 0, k, 1])[:3] * [-1, -1, 1])
        data.ImageOrientationPatient, data.PixelSpacing = [-1, 0, 0, 0, -1, 0], [AFFINE[1, 1], AFFINE[0, 0]]
        data.RescaleSlope, data.RescaleIntercept, data.SliceThickness = slope, -100, 9
        data.PixelData = ((voxels[:, :, k].T + 100) / slope).astype("<u2").tobytes()
        data.Columns, data.Rows = voxels.shape[:2]
        data.BitsAllocated, data.BitsStored, data.HighBit, data.PixelRepresentation = 16, 16, 15, 0
        data.SamplesPerPixel, data.PhotometricInterpretation = 1, "MONOCHROME2"
        data.file_meta, data.is_little_endian, data.is_implicit_VR = pydicom.dataset.FileMetaDataset(), True, False
        data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        data.save_as(series / f"{prefix}{k * 5 % voxels.shape[2]}", write_like_original=False)
    return series


FORMS = {
    "lps": turned("LPS"),
    "pir": turned("PIR"),
    "nifti2": nifti(kind=nib.Nifti2Image),
    "nifti pair": nifti("scan.hdr", nib.Nifti1Pair),
    "trailing axis": nifti(change=lambda voxels: voxels[..., None]),
    "uint8": nifti(change=lambda voxels: voxels.astype(np.uint8)),
    "float64": nifti(change=lambda voxels: voxels.astype(float)),
    "upper case": renamed("SCAN.NII.GZ"),
    "mixed case": renamed("scan 1.2 é.Nii.Gz"),
    "metres": in_unit("meter", 1000),
    "microns": in_unit("micron", 0.001),
    "scaled big-endian": scaled_big_endian,
    "qform": only_qform,
    "nrrd": itk("scan.nrrd"),
    "nhdr": itk("scan.nhdr"),
    "mha": itk("SCAN.MHA", compressed=True),
    "mhd": itk("scan.mhd"),
    "nrrd in metres": nrrd_in_metres,
    "dicom": dicom,
}
