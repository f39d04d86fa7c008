import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from semidet.data import load_image
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    get_file_names,
    make_coco_document,
    make_scene,
    make_scenes,
    prepare_data,
    save_image,
    write_coco,
    write_file,
    write_labeled_images,
    write_scenes,
)

# The transform from the upright image to the stored one, for each EXIF orientation.
EXIF_TRANSFORMS = {
    2: Image.FLIP_LEFT_RIGHT,
    3: Image.ROTATE_180,
    4: Image.FLIP_TOP_BOTTOM,
    5: Image.TRANSPOSE,
}
EXIF_TRANSFORMS |= {6: Image.ROTATE_90, 7: Image.TRANSVERSE, 8: Image.ROTATE_270}


def save_with_orientation(path, pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return save_image(path, Image.fromarray(pixels).transpose(EXIF_TRANSFORMS[orientation]), exif=exif)


def compute_mean_error(pixels, expected):
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", EXIF_TRANSFORMS)
def test_images_are_upright_at_any_size(tmp_path, orientation, suffix):
    path = save_with_orientation(tmp_path / f"a.{suffix}", make_scene(0, (384, 256)), orientation)
    for resize_rule, size in (
        (None, (384, 256)),
        (lambda width, height: (width // 4, height // 4), (96, 64)),
    ):
        pixels, original_size = load_image(path, resize_rule)
        assert original_size == (384, 256)
        assert compute_mean_error(pixels, make_scene(0, size)) < 6


def test_mistyped_exif_tag_does_not_prevent_rotation(tmp_path):
    # Orientation 6, and XResolution as text instead of a rational.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    path = save_image(
        tmp_path / "a.jpg",
        Image.fromarray(make_scene(0)).transpose(EXIF_TRANSFORMS[6]),
        exif=exif,
        dpi=(72, 72),
    )
    assert compute_mean_error(load_image(path)[0], make_scene(0)) < 6


def test_recorded_size_that_contradicts_exif_orientation_raises(tmp_path):
    save_with_orientation(tmp_path / "a.jpg", make_scene(0), 6)
    annotations = make_coco_document({"a.jpg": [("cat", BOX)]})
    annotations["images"][0] |= {"width": 96, "height": 64}
    assert prepare_data(write_file(tmp_path / "labels.json", annotations)).labeled.sizes.tolist() == [
        [96, 64]
    ]
    annotations["images"][0] |= {"width": 64, "height": 96}
    with pytest.raises(UserError, match=r"a\.jpg as 64 x 96.*EXIF"):
        prepare_data(write_file(tmp_path / "labels.json", annotations))


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg")])
def test_non_rgb_modes_convert_to_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(make_scene(0))
    converted = image.quantize() if mode == "P" else image.convert(mode)
    pixels, _ = load_image(save_image(tmp_path / f"a.{suffix}", converted))
    assert (pixels.shape, pixels.dtype) == ((64, 96, 3), np.uint8)
    assert compute_mean_error(pixels, np.array(converted)[..., None] if mode == "L" else make_scene(0)) < 9


def test_transparent_pixels_are_white(tmp_path):
    assert (load_image(save_image(tmp_path / "a.png", Image.new("RGBA", (8, 8))))[0] == 255).all()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("channels", [[0], [0, 1, 2]])
def test_16_bit_images_are_neither_saturated_nor_black(tmp_path, suffix, bits, channels):
    expected = make_scene(0)[..., channels]
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), expected[..., ::-1].astype(np.uint16) << (bits - 8))
    assert compute_mean_error(load_image(tmp_path / f"a.{suffix}")[0], expected) < 2


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.7])
def test_corrupt_image_raises_if_labeled_and_is_skipped_if_unlabeled(tmp_path, suffix, kept_fraction):
    valid_labels = write_labeled_images(tmp_path / "good", make_scenes([0]))
    corrupt_labels = write_labeled_images(
        tmp_path / "bad", {f"a.{suffix}": make_scene(1), "b.png": make_scene(2)}
    )
    assert len(prepare_data(corrupt_labels).labeled) == 2
    path = tmp_path / "bad" / "images" / f"a.{suffix}"
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=rf"a\.{suffix} can't be read as an image"):
        prepare_data(corrupt_labels)
    data = prepare_data(valid_labels, path.parent)
    assert get_file_names(data.unlabeled) == ["b.png"]
    assert data.repairs == {"unreadable unlabelled images skipped": 1}
    assert str(path) in data.skipped[0]


def test_system_files_are_ignored_and_duplicate_names_are_distinct(tmp_path):
    expected_names = ["A.JPG", "day 2/x.jpg", "day 10/x.jpg", "day 10/deep/er/y.png"]
    write_scenes(tmp_path / "frames", [*expected_names, "._A.JPG", "__MACOSX/z.jpg"], first_seed=1)
    write_file(tmp_path / "frames" / "Thumbs.db", "x")
    data = prepare_data(write_labeled_images(tmp_path / "set", make_scenes([0])), tmp_path / "frames")
    assert [record.path for record in data.unlabeled] == [
        str(tmp_path / "frames" / name) for name in expected_names
    ]
    assert data.repairs == {}


def test_labeled_images_of_the_same_name_keep_their_own_boxes(tmp_path):
    labels = {"one/x.jpg": [("cat", BOX)], "two/x.jpg": [("dog", BOX)]}
    write_scenes(tmp_path, labels)
    records = prepare_data(write_coco(tmp_path, labels)).labeled
    assert [(record.path[-9:], *record.labels) for record in records] == [("one/x.jpg", 1), ("two/x.jpg", 2)]


def test_portrait_landscape_8_pixels_and_50_megapixels_train_together(tmp_path):
    import semidet
    from tests.support import TINY

    sizes = {"wide.jpg": (96, 64), "tall.jpg": (64, 96), "dot.png": (8, 8), "huge.jpg": (8660, 5774)}
    boxes = {name: (width / 4, height / 4, width / 2, height / 2) for name, (width, height) in sizes.items()}
    images = {name: make_scene(seed, size) for seed, (name, size) in enumerate(sizes.items())}
    annotations = write_labeled_images(tmp_path, images, boxes)
    assert prepare_data(annotations).labeled.sizes.tolist() == list(map(list, sizes.values()))
    run = semidet.train(annotations, tmp_path / "images", out=tmp_path / "run", steps=3, batch_size=4, **TINY)
    assert run.summary["steps"] == 3
