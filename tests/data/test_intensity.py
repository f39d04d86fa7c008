import cv2
import numpy as np
import pytest
from PIL import Image

from semidet.data import Records, load_image, load_validation_records
from semidet.data.intensity import estimate_intensity_mapping
from semidet.utils.rgb import IntensityMapping, to_rgb
from tests.data.samples import make_scene, save_image, write_labeled_images

GDAL_NODATA = 42113
DEFECTS = {
    "hot pixel": (np.uint16, np.s_[0, 0], 65535),
    "hot cluster": (np.uint16, np.s_[:3, :3], 40000),
    "hot column": (np.uint16, np.s_[:, :2], 65535),
    "dead border": (np.uint16, np.s_[:8], 0),
    "32-bit outlier": (np.int32, np.s_[0, 0], 10**9),
    "declared nodata": (np.float32, np.s_[:8], -1234.5),
    "undeclared nodata": (np.float32, np.s_[:8], -9999),
    "lowest float": (np.float32, np.s_[:8], np.finfo(np.float32).min),
    "nan": (np.float32, np.s_[:8], np.nan),
    "infinity": (np.float32, np.s_[:8], np.inf),
}


def make_values(seed, offset=7000):
    return make_scene(seed)[..., 0].astype(np.int32) + offset


def write_records(directory, images):
    options = {"tiffinfo": {GDAL_NODATA: "-1234.5"}}
    paths = [save_image(directory / f"{index}.tif", image, **options) for index, image in enumerate(images)]
    return Records.from_paths(list(map(str, paths)))


def estimate_mapping(records, **options):
    return estimate_intensity_mapping(records, records[:0], **options)


@pytest.mark.parametrize("defect", DEFECTS)
def test_defects_do_not_change_the_other_pixels(tmp_path, defect):
    dtype, region, value = DEFECTS[defect]
    images = [make_values(seed).astype(dtype) for seed in range(3)]
    clean = write_records(tmp_path / "clean", images)
    for image in images:
        image[region] = value
    defective = write_records(tmp_path / "defective", images)
    assert estimate_mapping(defective).limits == pytest.approx(estimate_mapping(clean).limits, abs=10)
    pixels, expected = (load_image(records[0])[0][8:, 3:].astype(int) for records in (defective, clean))
    assert np.abs(pixels - expected).max() < 20 and np.ptp(pixels) > 128


@pytest.mark.parametrize(("dtype", "offset"), [(np.uint16, 300), (np.int32, 10**6), (np.float32, -5000)])
def test_equal_values_get_equal_gray_levels_in_all_images(tmp_path, dtype, offset):
    images = [make_values(seed, offset + 100 * seed).astype(dtype) for seed in range(4)]
    for image in images:
        image[:8, :8] = offset + 280
    records = write_records(tmp_path, images)
    intensity = estimate_mapping(records)
    pixels = np.array([load_image(record, intensity=intensity)[0] for record in records])
    assert np.ptp(pixels[:, :8, :8]) == 0
    assert pixels.min() > 0 and pixels.max() < 255 and np.ptp(pixels) > 200


def test_an_outlier_image_does_not_widen_the_limits(tmp_path):
    records = write_records(tmp_path, [*map(make_values, range(4)), make_values(4, offset=60000)])
    assert estimate_mapping(records).limits[1] < 7300


def test_limits_cover_small_labeled_objects(tmp_path):
    image = make_values(0).astype(np.uint16)
    image[10:12, 10:12] = 9000
    records = load_validation_records(
        write_labeled_images(tmp_path, {"a.png": image}, {"a.png": (10, 10, 12, 12)})
    )
    assert estimate_mapping(records).limits[1] > 9000


def test_16_bit_color_uses_the_shared_limits(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), make_scene(0)[..., ::-1].astype(np.uint16) + 7000)
    assert estimate_mapping(Records.from_paths([str(tmp_path / "a.png")])).limits == pytest.approx(
        (7000, 7255), abs=50
    )
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(to_rgb(image, IntensityMapping((7000, 7255))), make_scene(0))


def test_inherited_limits_are_kept_only_if_they_suit_the_images(tmp_path):
    records = write_records(tmp_path, map(make_values, range(3)))
    assert estimate_mapping(records, inherited=IntensityMapping((6900, 7400))).limits == (6900, 7400)
    for limits in ((0, 65535), (7200, 7400)):
        assert estimate_mapping(records, inherited=IntensityMapping(limits)) == estimate_mapping(records)


def test_8_bit_and_empty_images_give_no_limits(tmp_path):
    records = write_records(tmp_path, [make_scene(0), np.full((3, 3), np.nan, np.float32)])
    assert estimate_mapping(records).limits is None
    assert not load_image(records[1])[0].any()
