from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from semidet.data.dedup import nearest_neighbors
from semidet.data.dedup.detail import has_shared_detail
from semidet.data.io.video import VideoReader
from semidet.errors import UserError
from tests.data.samples import (
    add_square,
    get_file_names,
    make_scene,
    make_scenes,
    prepare_data,
    save_image,
    write_labeled_images,
    write_video,
)

SIZE = (384, 256)


def test_duplicates_of_validation_images_are_dropped_and_reported(tmp_path):
    image = Image.fromarray(add_square(make_scene(1, SIZE), 100, 100, 30))
    copies = {
        "renamed.png": image,
        "encoded.jpg": image,
        "small.webp": image.resize((96, 64)),
        "stretched.jpg": image.resize((500, 500)),
        "gray.jpg": ImageOps.grayscale(image),
        "darker.jpg": image.point(lambda value: 0.8 * value),
        **{f"orientation{orientation}.png": image.transpose(orientation) for orientation in range(7)},
    }
    for name, copy in (copies | make_scenes([2, 3])).items():
        save_image(tmp_path / "unlabeled" / name, copy, quality=40)
    val = write_labeled_images(tmp_path / "val", {"v.png": image} | make_scenes([4]))
    annotation_path = write_labeled_images(
        tmp_path / "set", make_scenes([5]) | {"again.jpg": image.resize((192, 128))}
    )
    data = prepare_data(annotation_path, tmp_path / "unlabeled", val)
    assert (get_file_names(data.labeled), get_file_names(data.unlabeled)) == (
        ["scene5.png"],
        ["scene2.png", "scene3.png"],
    )
    reported_leaks = {
        (Path(leak.image).name, leak.labeled, Path(leak.validation).name) for leak in data.leaks
    }
    assert reported_leaks == {("again.jpg", True, "v.png"), *((name, False, "v.png") for name in copies)}
    assert "1 labeled image and 13 unlabeled images" in "\n".join(data.format_notes())

    data_with_leaks = prepare_data(annotation_path, tmp_path / "unlabeled", val, leaks="keep")
    assert (len(data_with_leaks.labeled), len(data_with_leaks.unlabeled), data_with_leaks.leaks) == (
        2,
        15,
        (),
    )
    assert "validation images in 14 images" in "\n".join(data_with_leaks.format_notes())


@pytest.mark.parametrize(("size", "side"), [(SIZE, 8), ((1920, 1080), 10)])
def test_fixed_camera_frames_with_small_moving_objects_are_kept(tmp_path, size, side):
    background = make_scene(0, size) // 2
    frames = [add_square(background, 20 + 30 * index, 100, side, 200) for index in range(6)]
    val = write_labeled_images(tmp_path / "val", {f"{index}.jpg": frames[index] for index in (0, 1, 2)})
    for index in range(2, 6):
        save_image(tmp_path / "unlabeled" / f"{index}.jpg", frames[index], quality=50)
    data = prepare_data(write_labeled_images(tmp_path / "set", make_scenes([1])), tmp_path / "unlabeled", val)
    assert get_file_names(data.unlabeled) == ["3.jpg", "4.jpg", "5.jpg"]


def test_color_or_brightness_alone_distinguishes_images(tmp_path):
    red, green = (add_square(make_scene(0, SIZE), 50, 50, 30, color) for color in ((255, 0, 0), (0, 130, 0)))
    dark, light = (np.full((64, 96, 3), level, np.uint8) for level in (60, 90))
    for name, image in {"green.png": green, "light.png": light, "dark.jpg": dark}.items():
        save_image(tmp_path / "unlabeled" / name, image)
    val = write_labeled_images(tmp_path / "val", {"red.png": red, "dark.png": dark})
    data = prepare_data(write_labeled_images(tmp_path / "set", make_scenes([1])), tmp_path / "unlabeled", val)
    assert get_file_names(data.unlabeled) == ["green.png", "light.png"]


def test_augmented_copy_is_a_leak_but_unrelated_image_with_same_name_is_not(tmp_path):
    def make_textured_image(seed):
        blocks = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), dtype=np.uint8)
        return Image.fromarray(cv2.resize(blocks, (320, 320), interpolation=cv2.INTER_NEAREST))

    val = write_labeled_images(
        tmp_path / "val",
        {"a_jpg.rf.01ab.jpg": make_textured_image(0), "b_jpg.rf.02cd.jpg": make_textured_image(1)},
    )
    rotated = ImageOps.mirror(make_textured_image(0)).rotate(12).crop((20, 30, 300, 300))
    annotation_path = write_labeled_images(
        tmp_path / "set", {"a_jpg.rf.03ef.jpg": rotated, "b_jpg.rf.04aa.jpg": make_textured_image(2)}
    )
    assert get_file_names(prepare_data(annotation_path, val=val).labeled) == ["b_jpg.rf.04aa.jpg"]


@pytest.mark.parametrize("camera", ["moving", "fixed"])
def test_name_does_not_make_a_smooth_image_an_augmented_copy(tmp_path, camera):
    original = Image.fromarray(add_square(make_scene(0, SIZE), 100, 100, 30))
    same_name_image = add_square(make_scene(1 if camera == "moving" else 0, SIZE), 250, 60, 30)
    cropped = original.rotate(-10, Image.Resampling.BILINEAR).crop((30, 10, 370, 230))
    val = write_labeled_images(tmp_path / "val", {"a.jpg": original})
    annotation_path = write_labeled_images(
        tmp_path / "set", {"a_aug1.jpg": cropped, "a_aug2.jpg": same_name_image}
    )
    assert get_file_names(prepare_data(annotation_path, val=val).labeled) == ["a_aug2.jpg"]


@pytest.mark.parametrize("brightness", [1, 0.2], ids=["bright", "dark"])
def test_cutout_copy_is_a_leak(tmp_path, brightness):
    original = (brightness * make_scene(0, SIZE)).astype(np.uint8)
    cutout = add_square(add_square(original, 40, 60, 50, 0), 250, 150, 50, 0)
    val = write_labeled_images(tmp_path / "val", {"a.jpg": original})
    annotation_path = write_labeled_images(tmp_path / "set", {"a_jpg.rf.01ab.jpg": cutout} | make_scenes([1]))
    assert get_file_names(prepare_data(annotation_path, val=val).labeled) == ["scene1.png"]


def draw_plate(seed, contrast):
    """A surface under a lamp's gradient, with its own mottling, sensor noise and one streak."""
    rng, (ys, xs) = np.random.default_rng(seed), np.mgrid[:160, :160]
    mottling = cv2.resize(rng.normal(0, 3, (6, 10)), (160, 160), interpolation=cv2.INTER_CUBIC)
    x, y = rng.integers(30, 130, 2)
    streak = 22 * np.exp(-(((xs - x) / 7) ** 2) - ((ys - y) / 32) ** 2)
    plate = 110 - 0.17 * xs - 0.08 * ys + contrast * (mottling - streak + rng.normal(0, 2, xs.shape))
    return plate.round().astype(np.uint8)


@pytest.mark.parametrize("contrast", [1, 0.25])
def test_low_contrast_images_are_copies_only_of_themselves(tmp_path, contrast):
    val = write_labeled_images(
        tmp_path / "val", {f"v{seed}.png": draw_plate(seed, contrast) for seed in range(5)}
    )
    annotation_path = write_labeled_images(
        tmp_path / "set", {f"t{seed}.jpg": draw_plate(seed, contrast) for seed in range(3, 20)}
    )
    assert {Path(leak.image).name for leak in prepare_data(annotation_path, val=val).leaks} == {
        "t3.jpg",
        "t4.jpg",
    }


def test_resized_copy_tolerates_artifacts_of_an_earlier_compression():
    original = draw_plate(4, 0.5)
    buffer = cv2.imencode(".jpg", original, [cv2.IMWRITE_JPEG_QUALITY, 20])[1]
    first, second, unrelated = (
        cv2.resize(plate, (53, 53), interpolation=cv2.INTER_AREA)
        for plate in (original, cv2.imdecode(buffer, cv2.IMREAD_GRAYSCALE), draw_plate(1, 0.5))
    )
    assert has_shared_detail(first, second, 0, is_resized=True)
    assert not has_shared_detail(first, second, 0)
    assert not has_shared_detail(first, unrelated, 0, is_resized=True)


def test_still_with_another_tone_curve_finds_its_video_frame(tmp_path):
    frames = [
        add_square(make_scene(0, SIZE), 16 * index, 30 + 23 * (index % 8), 30, 250) for index in range(20)
    ]
    video = write_video(tmp_path / "clip.avi", frames, rate=2)
    # As a tool that does not tone-map shows a PQ video.
    still = (60 + 90 * np.log1p(frames[10] / 8) / np.log1p(255 / 8)).astype(np.uint8)
    val = write_labeled_images(tmp_path / "val", {"v.jpg": still})
    data = prepare_data(write_labeled_images(tmp_path / "set", make_scenes([1])), video, val)
    assert sorted({index / 2 for index in range(20)} - set(data.unlabeled.times)) == [4, 4.5, 5, 5.5, 6]


def test_video_frames_near_validation_frames_are_dropped(tmp_path):
    background = make_scene(0, SIZE)
    frames = [add_square(background, 4 * index, 30 + 23 * (index % 8), 24) for index in range(80)]
    video = write_video(tmp_path / "clip.avi", frames)
    decoded_frames = [frame.image[..., ::-1] for frame in VideoReader(str(video)).read_frames()]
    # Neither 3.3 s nor 3.7 s is one of the sampled moments.
    val = write_labeled_images(
        tmp_path / "val", {"v.jpg": Image.fromarray(decoded_frames[33]).resize((288, 192))}
    )
    annotation_path = write_labeled_images(
        tmp_path / "set", {"near.jpg": decoded_frames[37], "far.jpg": decoded_frames[70]}
    )
    other_video = write_video(
        tmp_path / "other day.avi", [add_square(background, 300, index, 24) for index in range(50)]
    )
    data = prepare_data(annotation_path, [video, other_video], val)
    times = {
        path: [frame.time for frame in data.unlabeled if frame.sequence == str(path)]
        for path in (video, other_video)
    }
    assert times[video] == pytest.approx([0, 0.5, 1, 1.5, 2, 4.5, 5, 5.5, 6, 6.5, 7, 7.5])
    assert len(times[other_video]) == 10
    assert get_file_names(data.labeled) == ["far.jpg"]
    assert f"{video} at 2.50 s is next in a video to" in str(data.leaks[1])


def test_validation_on_training_annotations_is_rejected(tmp_path):
    annotation_path = write_labeled_images(tmp_path, make_scenes(range(3)))
    with pytest.raises(UserError, match=r"Every training image .* shows a validation image"):
        prepare_data(annotation_path, val=annotation_path)


def test_modified_image_invalidates_cached_audit(tmp_path):
    annotation_path, val = (
        write_labeled_images(tmp_path / "set", make_scenes([0, 1])),
        write_labeled_images(tmp_path / "val", make_scenes([2])),
    )
    assert len(prepare_data(annotation_path, val=val).labeled) == 2
    save_image(tmp_path / "set" / "images" / "scene1.png", make_scene(2, SIZE))
    assert get_file_names(prepare_data(annotation_path, val=val).labeled) == ["scene0.png"]


def test_spill_tree_finds_duplicates_with_a_fraction_of_the_comparisons(monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "_MAX_BRUTE_FORCE_PAIRS", 0)
    rng = np.random.default_rng(0)
    references = np.array([make_scene(seed, (32, 32))[..., 0] for seed in range(4000)])
    copies = (
        nearest_neighbors.apply_dihedral_transform(references, 5) + rng.integers(-2, 3, references.shape)
    ).astype(np.uint8)
    pairs = nearest_neighbors.find_nearest_neighbors(copies, references, 0.3)
    assert pairs.references.tolist() == pairs.queries.tolist() == list(range(4000))
    assert set(pairs.orientations.tolist()) == {5}
    assert (
        sum(
            len(query_indices) * len(leaf)
            for query_indices, leaf in nearest_neighbors._iterate_leaves(copies, references)
        )
        < 4000**2 / 8
    )
