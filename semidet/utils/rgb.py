"""The package's only conversion of an image to 8-bit RGB. Exported scripts embed this source."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

MEAN_COLOR = (124, 116, 104)  # The ImageNet mean, which normalizes to 0, the padding value of a batch.
_GDAL_NODATA_TAG = 42113
_SENSOR_MAXIMA = (1, 255, 1023, 4095, 16383, 65535)
_NEGATIVE_FILL_VALUES = (-999, -9999, -32767, -32768, -99999, -999999)
_SATURATION_VALUES = (0, 32767, 65535)
_MAX_MAGNITUDE = 2**31 - 1
_MAX_SAMPLE_SIDE = 1024
_PIXELS_PER_STRIP = 2**18
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class IntensityMapping:
    """How the values of a high-bit-depth image become 8-bit values. 8-bit images are not affected."""

    limits: tuple[float, float] | None = None  # mapped to 0 and 255; None estimates them for each image
    is_float: bool = False  # whether `limits` were estimated from floating-point files
    is_robust: bool = True  # False in models of format version 1, which count outliers and nodata


DEFAULT_INTENSITY = IntensityMapping()


def to_rgb(image: Image.Image | NDArray, intensity: IntensityMapping = DEFAULT_INTENSITY) -> NDArray:
    """Return a PIL image or an (H, W[, C]) array as upright (H, W, 3) uint8, with transparency as white.

    Values of any dtype but uint8 are mapped by `intensity`. NaN and masked values become black.
    """
    pixels = decode_pil_image(image) if isinstance(image, Image.Image) else image
    if pixels.dtype != np.uint8:
        pixels = map_intensity(pixels, intensity)
    if pixels.shape[2:] == (3,):
        return pixels
    return decode_pil_image(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def decode_pil_image(image: Image.Image) -> NDArray:
    """Return upright pixels: uint8 RGB, or a high-bit-depth image's own values with nodata masked."""
    nodata = getattr(image, "tag_v2", {}).get(_GDAL_NODATA_TAG, image.info.get("transparency"))
    if image.mode in ("RGB", "RGBA") and is_high_bit_depth(image):
        return _mask_nodata(_decode_16_bit_color(image), nodata)
    image.load()  # before the tag is read, because loading a TIFF applies and removes it
    # ImageOps.exif_transpose also serializes the other tags, and raises if one has the wrong type.
    transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if transpose is not None:
        image = image.transpose(transpose)
    if is_high_bit_depth(image):
        return _mask_nodata(np.array(image), nodata)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    # Converting a whole image at once would hold two more temporary copies of it.
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    row_count = 1 + _PIXELS_PER_STRIP // max(1, image.width)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        pixels[top : top + row_count] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return pixels


def is_high_bit_depth(image: Image.Image) -> bool:
    """Whether `image` has over 8 bits a channel. For color, this is known only until it is loaded."""
    if image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF"):
        return any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    return image.mode.startswith(("I", "F"))


def map_intensity(pixels: NDArray, intensity: IntensityMapping) -> NDArray[np.uint8]:
    """Map high-bit-depth `pixels` linearly to uint8."""
    if intensity.is_robust:
        values = fill_invalid(pixels)
        black, white = intensity.limits or choose_limits(*estimate_value_range(values) or (0, 1))
    else:
        values = np.nan_to_num(np.asarray(pixels, np.float32), posinf=0, neginf=0)
        black, white = round_to_sensor_range(float(values.min()), float(values.max()))
    values = np.fmin(np.fmax(values, black), white)  # fmax replaces NaN
    return np.ascontiguousarray(np.rint((values - black) * (255 / (white - black))), np.uint8)


def fill_invalid(pixels: NDArray) -> NDArray[np.float32]:
    """Return a float32 copy with NaN for masked and infinite values, and for undeclared fill values."""
    values = np.asarray(pixels).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE) if pixels.dtype == float else pixels
    values = np.array(values, np.float32)
    is_fill = (np.abs(values) >= _MAX_MAGNITUDE) | np.isin(values, _NEGATIVE_FILL_VALUES)
    values[is_fill | np.ma.getmask(pixels)] = np.nan
    return values


def estimate_value_range(values: NDArray[np.float32]) -> tuple[float, float] | None:
    """Return the minimum and maximum without hot and dead pixels, or None if every value is NaN."""
    sample = values[:: 1 + len(values) // _MAX_SAMPLE_SIDE, :: 1 + values.shape[1] // _MAX_SAMPLE_SIDE]
    is_valid, is_saturated = ~np.isnan(sample), np.isin(sample, _SATURATION_VALUES)
    unsaturated = sample[is_valid & ~is_saturated]
    if unsaturated.size > is_saturated.sum() and np.ptp(unsaturated):
        sample = np.where(is_saturated, np.nan, sample)
    if not is_valid.any():
        return None
    # Percentiles miss small objects. The medians of 5 x 5 blocks keep them, and still drop isolated pixels.
    rows, columns = len(sample) // 5, sample.shape[1] // 5
    blocks = sample[: 5 * rows, : 5 * columns].reshape(rows, 5, columns, 5, *sample.shape[2:])
    inliers = np.append(np.median(blocks, (1, 3)) if blocks.size else [], np.nanpercentile(sample, (1, 99)))
    low, high = np.nanmin(inliers), np.nanmax(inliers)
    is_near = (values >= low - (high - low)) & (values <= high + (high - low))
    return float(values.min(where=is_near, initial=low)), float(values.max(where=is_near, initial=high))


def choose_limits(low: float, high: float, min_fraction: float = 1 / 16) -> tuple[float, float]:
    """Return the values that become black and white. No bit depth suits a range that is all negative."""
    return (low, high) if low < high < 0 else round_to_sensor_range(low, high, min_fraction)


def round_to_sensor_range(low: float, high: float, min_fraction: float = 1 / 16) -> tuple[float, float]:
    """Widen a range to the bit depth that it suggests, since 16-bit files also hold 10, 12 and 14 bits.

    A range below `min_fraction` of that depth, such as a thermal camera's, is returned unchanged.
    """
    white = next((maximum for maximum in _SENSOR_MAXIMA if high <= maximum), high)
    return (low, high) if 0 < high - low < white * min_fraction else (min(low, 0), white)


def _decode_16_bit_color(image: Image.Image) -> NDArray:
    """Pillow keeps only the high byte of 16-bit color, which is nearly black for a 12-bit sensor."""
    import cv2  # here, so that an export needs OpenCV only for such files

    file = vars(image)["fp"]
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB)
    if pixels is None:
        raise OSError("the 16-bit color data is corrupt")
    return pixels


def _mask_nodata(pixels: NDArray, nodata: str | int | tuple[int, ...] | None) -> NDArray:
    try:
        return np.ma.MaskedArray(pixels, np.equal(pixels, np.array(nodata, np.float32)))
    except ValueError:  # the tag is not a number
        return pixels
