"""PNG, TIFF, JPEG and BMP: images as a viewer shows them, and masks as annotation tools mean them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from capsule_transforms.errors import InputError
from capsule_transforms.io.scans import Scan

WHITE_IS_ZERO = 0  # TIFF's photometric interpretation under an inverting LUT.
BLACK = "#000000"


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    with Image.open(path) as picture:
        if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":  # A camera's second frame is a preview.
            raise InputError(f"{path} is a stack of pictures, which has no spacing. Save it as NIfTI or NRRD.")
        yield picture


def exif_orientation(path: Path) -> int:
    with opened(path) as picture:
        return picture.getexif().get(ExifTags.Base.Orientation, 1)


def without_equal_colours(pixels: np.ndarray) -> np.ndarray:
    """Drop the alpha channel, and make grey that was saved as colour one channel."""
    pixels = np.atleast_3d(pixels)
    pixels = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
    return pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels


def read_picture(path: Path) -> Scan:
    """Read one slice of unit pixels."""
    with opened(path) as picture:
        if picture.mode in ("RGB", "RGBA") and ";16" in str(picture.tile):  # Pillow keeps only the upper 8 bits.
            import SimpleITK as sitk

            if exif_orientation(path) != 1:
                raise InputError(f"{path} has 16-bit colour and an EXIF rotation. Save it upright.")
            pixels = sitk.GetArrayFromImage(sitk.ReadImage(str(path)))
        else:
            upright = ImageOps.exif_transpose(picture)
            pixels = np.asarray(upright.convert("RGB") if picture.mode in ("CMYK", "P", "PA") else upright)
    return Scan(path, without_equal_colours(pixels).swapaxes(0, 1)[:, :, None], np.eye(4))


def mask_pixels(path: Path) -> tuple[np.ndarray, dict[int, str]]:
    """Read a mask's numbers ``[rows, columns]`` and, if it has a palette or colours, the colour of each number."""
    with opened(path) as picture:
        is_inverted = getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
        is_jpeg, upright = picture.format in ("JPEG", "MPO"), ImageOps.exif_transpose(picture)
    pixels = np.asarray(upright)
    if is_jpeg:
        return two_levels(path, np.asarray(upright.convert("RGB"))), {}
    if upright.mode == "P":
        palette = np.reshape(upright.getpalette() or [], (-1, 3)).astype(np.uint8)
        return pixels, {k: "#" + palette[k : k + 1].tobytes().hex() for k in np.unique(pixels).tolist()}
    if is_inverted and upright.mode in ("1", "L"):  # Pillow gives what a viewer shows, not what was drawn.
        return (~pixels).astype(np.uint8), {}
    if upright.mode in ("LA", "RGBA") and not (is_drawn := pixels[..., -1] > pixels[..., -1].max() / 2).all():
        drawn = pixels[is_drawn][:, :-1]
        if not drawn.any() or (pixels[..., :-1] == pixels[0, 0, :-1]).all():
            return is_drawn * np.uint8(255), {}
        pixels = pixels * is_drawn[..., None]
    pixels = without_equal_colours(pixels)
    if pixels.shape[2] == 1:
        return pixels[..., 0], {}
    codes, numbers = np.unique(pixels.astype(np.int32) @ [2**16, 2**8, 1], return_inverse=True)
    return -1 - numbers.reshape(pixels.shape[:2]), {-1 - k: f"#{code:06x}" for k, code in enumerate(codes.tolist())}


def two_levels(path: Path, colours: np.ndarray) -> np.ndarray:
    """Undo JPEG's ringing in a mask of black and white."""
    grey = colours.mean(2)
    is_between = (np.abs(grey - 128) < 48) | (np.ptp(colours, axis=2) > 48)
    if is_between.sum() > 0.05 * (grey > 80).sum() or 0 < grey.max() < 128:
        raise InputError(f"{path} is a JPEG mask that is not black and white, so its classes blur. Save it as PNG.")
    return (grey >= 128) * np.uint8(255)


def read_picture_mask(path: Path, labels: Mapping[int, str]) -> np.ndarray:
    """Read a mask's label values ``[rows, columns]``. Where ``labels`` are named like #ff0000, the colours count."""
    numbers, colours = mask_pixels(path)
    values = {name.lower(): value for value, name in labels.items() if name.startswith("#")}
    if not colours or (not values and min(colours) >= 0):  # A palette's indices are the values.
        return numbers
    if not values and len(drawn := set(colours.values()) - {BLACK}) == 1 and len(labels) <= 2:
        values = {drawn.pop(): max(labels, default=1)}
    values = {BLACK: 0} | values
    if unknown := sorted(set(colours.values()) - values.keys()):
        raise InputError(
            f"{path} has the colour {unknown[0]}, which is none of the labels {list(labels.values())}. "
            f'Save masks without smoothing, and name each label by its colour, as in "1": "{unknown[0]}"; or name none.'
        )
    lowest = min(colours)
    table = np.zeros(max(colours) - lowest + 1, np.uint16)
    table[np.subtract(list(colours), lowest)] = [values[colour] for colour in colours.values()]
    return table[numbers - lowest]
