import json
import os
import shutil

import numpy as np
import pytest
import torch
from torchvision.models import resnet18
from torchvision.ops import box_iou

import semidet
from semidet.data import Records, load_image, load_validation_records
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import SavedModel, save_model
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.modeling import weights
from semidet.modeling.families import FAMILIES
from semidet.structures.records import Classes
from semidet.teachers.store import PseudoLabelStore
from semidet.teachers.store_index import INDEX_FILE, write_store_index
from tests.api.trained_model import trained
from tests.data.samples import (
    BOX,
    add_square,
    get_file_names,
    make_coco_document,
    make_scene,
    save_image,
    write_file,
    write_labeled_images,
    write_video,
)
from tests.modeling.support import build_family_detector, make_family_spec
from tests.support import SPEC, build_tiny_detector


def test_labeled_images_and_duplicates_are_never_suggested(scenes, tmp_path, caplog):
    for name in ("labeled", "val", "frames"):
        shutil.copytree(scenes["images"] / name, tmp_path / "unlabeled" / name)
    shutil.copy(tmp_path / "unlabeled/frames/0.png", tmp_path / "unlabeled/frames/again.png")
    save_image(
        tmp_path / "unlabeled/resaved.jpg", load_image(tmp_path / "unlabeled/labeled/0.png")[0], quality=95
    )
    summary = semidet.suggest(
        trained(scenes), tmp_path / "unlabeled", count=50, out=tmp_path / "out", threshold=0.1
    )
    assert "Only 12 distinct images are left" in caplog.text
    assert {detections.source for detections in summary.frames} == {
        str(tmp_path / f"unlabeled/frames/{index}.png") for index in range(12)
    }
    records = load_validation_records(summary)
    assert records.box_counts.tolist() == [len(detections) for detections in summary.frames]
    assert records.is_model_labeled.all()


def test_second_round_selects_other_video_frames(scenes, tmp_path):
    stills = [load_image(scenes["unlabeled"] / f"{index}.png")[0] for index in range(6)]
    clip = write_video(tmp_path / "clip.avi", [still for still in stills for _ in range(5)], rate=10)
    options = {"count": 3, "threshold": 0.01, "format": "yolo"}
    first = semidet.suggest(trained(scenes), clip, out=tmp_path / "a", draw=tmp_path / "drawn", **options)
    second = semidet.suggest(trained(scenes), clip, out=tmp_path / "b", labeled=first, **options)
    assert sorted(detections.frame for detections in first.frames + second.frames) == [0, 5, 10, 15, 20, 25]
    expected = sorted(f"clip_{detections.frame:06d}.jpg" for detections in first.frames)
    assert (
        get_file_names(load_validation_records(first))
        == sorted(path.name for path in (tmp_path / "drawn").iterdir())
        == expected
    )


def write_run(directory, training_records, **config):
    """Write the directory of a one-class run whose lineage is `training_records`."""
    write_file(directory / "config.yaml", {key: str(value) for key, value in config.items()})
    spec = SPEC.model_copy(update={"num_classes": 1})
    model = SavedModel(
        build_tiny_detector(num_classes=1),
        spec,
        training_records.classes,
        Lineage.from_records(training_records),
    )
    save_model(model, directory / "model.safetensors")
    return directory


def test_listed_images_without_labels_are_suggested(tmp_path, caplog):
    for seed in range(4):
        save_image(tmp_path / f"images/{seed}.png", make_scene(seed))
    write_file(tmp_path / "images/broken.png", "no image")
    task = write_file(
        tmp_path / "task.json",
        make_coco_document({f"{index}.png": [("cat", BOX)] * (index < 2) for index in range(4)}),
    )
    run = write_run(tmp_path / "run", load_validation_records(task)[:2], labeled=task)
    summary = semidet.suggest(run, tmp_path / "images", count=4, out=tmp_path / "out")
    assert sorted(detections.source[-5:] for detections in summary.frames) == ["2.png", "3.png"]
    assert "broken.png can't be read" in caplog.text
    write_run(run, load_validation_records(task)[:2], labeled=task, empty_images="negative")
    with pytest.raises(semidet.UserError, match="No image of the sources is left"):
        semidet.suggest(run, tmp_path / "images", count=4, out=tmp_path / "again")


def test_fixed_camera_frame_is_not_a_duplicate_of_one_with_a_faint_object(tmp_path):
    background = make_scene(0, (960, 640))
    labels = write_labeled_images(tmp_path, {"faint.png": background})
    frame = save_image(tmp_path / "frames/new.png", add_square(background, 500, 300))
    run = write_run(tmp_path / "run", load_validation_records(labels), labeled=labels)
    # The lineage's perceptual hashes cannot distinguish the two frames.
    assert semidet.load(run).lineage.find_images(Records.from_paths([str(frame)]))
    assert semidet.suggest(run, frame, count=1, out=tmp_path / "out").images == 1


def test_neighbors_of_a_held_out_frame_are_never_suggested(tmp_path):
    clip = write_video(tmp_path / "clip.avi", [make_scene(seed) for seed in range(10)], rate=2)
    labels = write_labeled_images(tmp_path, {"learned.png": make_scene(0), "held.png": make_scene(6)})
    run = write_run(tmp_path / "run", load_validation_records(labels)[:1], labeled=labels)
    summary = semidet.suggest(run, clip, count=10, out=tmp_path / "out")
    assert sorted(detections.frame for detections in summary.frames) == [1, 2, 3, 9]


def write_store(directory, paths, uncertain_index, classes):
    """Write a one-class store in which only the image at `uncertain_index` has boxes."""
    half = torch.tensor([0.5])
    uncertain = ImagePseudoBoxes(torch.tensor([[1.0, 1, 3, 3]]), half, half, torch.ones(1, 1), half)
    pseudo_boxes = [ImagePseudoBoxes.build_empty(1)] * len(paths)
    pseudo_boxes[uncertain_index] = ImagePseudoBoxes(*(torch.cat([column] * 20) for column in uncertain))
    PseudoLabelStore.write(directory, paths, pseudo_boxes, 1)
    write_store_index(directory, Records.from_paths(paths), classes)


@pytest.mark.parametrize("store_directory", ["pool-labels", "generation-1/pool-labels"])
def test_labeler_uncertainty_applies_to_moved_files(tmp_path, caplog, store_directory):
    labeled = load_validation_records(write_labeled_images(tmp_path, {"labeled.png": make_scene(9)}))
    run = write_run(tmp_path / "run", labeled)
    paths = [str(save_image(tmp_path / f"old/{seed}.png", make_scene(seed))) for seed in range(5)]
    for seed in range(1, 5):
        save_image(tmp_path / f"new/renamed-{seed}.png", make_scene(seed))
    for seed in (1, 3):
        write_store(run / store_directory, paths[3::-1], 3 - seed, labeled.classes)
        summary = semidet.suggest(run, tmp_path / "new", count=1, out=tmp_path / f"out-{seed}")
        assert summary.frames[0].source == str(tmp_path / f"new/renamed-{seed}.png")
    assert "uncertainty for 3 of 4 images" in caplog.text


@pytest.mark.parametrize("truncated_file", [INDEX_FILE, "0.labels", None])
def test_corrupt_or_mismatched_store_is_ignored(tmp_path, caplog, truncated_file):
    labeled = load_validation_records(write_labeled_images(tmp_path, {"labeled.png": make_scene(9)}))
    run = write_run(tmp_path / "run", labeled)
    path = save_image(tmp_path / "frames/0.png", make_scene(0))
    classes = labeled.classes if truncated_file else Classes(("other",), (1,))
    write_store(run / "pool-labels", [str(path)], 0, classes)
    if truncated_file:
        os.truncate(run / "pool-labels" / truncated_file, 40)
    assert semidet.suggest(run, path, count=1, out=tmp_path / "out").images == 1
    assert "Using the offline labeler" not in caplog.text
    assert ("corrupt" in caplog.text) == bool(truncated_file)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_suggests_one_box_per_object_from_arrays(scenes, tmp_path, family):
    classes = Classes(("a", "b", "c"), (1, 2, 3))
    save_model(
        SavedModel(build_family_detector(family), make_family_spec(family), classes),
        tmp_path / "model.safetensors",
    )
    arrays = [load_image(scenes["unlabeled"] / f"{index}.png")[0][: 80 + 9 * index] for index in range(5)]
    summary = semidet.suggest(tmp_path, arrays, count=2, out=tmp_path / "out", threshold=0)
    for record in load_validation_records(summary):
        assert np.array_equal(load_image(record)[0], arrays[(record.height - 80) // 9])
        boxes = torch.from_numpy(record.boxes)
        assert len(boxes) and box_iou(boxes, boxes).triu(1).max() <= 0.701
    assert summary.images == 2


def test_each_image_is_detected_once_and_written_as_predict_would(scenes, tmp_path):
    predictor = semidet.load(trained(scenes))
    batch_sizes = []
    # `suggest` copies the detector with its hooks.
    predictor.detector.backbone.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    )
    summary = semidet.suggest(predictor, scenes["unlabeled"], count=12, out=tmp_path / "out", threshold=0.1)
    assert sum(batch_sizes) == 12 and summary.boxes
    for detections, reason in zip(summary.frames, summary.reasons, strict=True):
        expected = predictor.predict(detections.source, threshold=0.1)
        assert np.allclose(detections.boxes[:1], expected.boxes[:1], atol=0.01)
        assert f"{detections.source}: {reason}\n" in str(summary)


def test_tiled_model_suggests_boxes_in_original_pixels(scenes, tmp_path):
    predictor = semidet.load(trained(scenes), tile_size=64)
    paths = [scenes["unlabeled"] / f"{index}.png" for index in range(2)]
    (detections,) = semidet.suggest(predictor, paths, count=1, out=tmp_path / "out", threshold=0).frames
    expected = predictor.predict(detections.source, threshold=0)
    assert np.allclose(detections.boxes[0], expected.boxes[0], atol=0.01)


def test_detector_object_takes_class_names(scenes, tmp_path):
    detector = build_tiny_detector(num_classes=1)
    path = scenes["unlabeled"] / "0.png"
    summary = semidet.suggest(detector, path, count=1, out=tmp_path / "out", class_names=["cat"])
    assert summary.frames[0].classes.names == ("cat",)


@pytest.fixture(scope="module")
def encoder_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18.pth"
    torch.save(resnet18().state_dict(), path)
    return path


def test_without_a_model_only_images_are_written(tmp_path, encoder_weights):
    clip = write_video(tmp_path / "clip.avi", [make_scene(seed) for seed in range(3)], rate=2)
    labels = write_labeled_images(tmp_path / "labeled", {"first.png": make_scene(0)})
    summary = semidet.suggest(
        source=clip, count=3, out=tmp_path / "out", labeled=labels, weights=encoder_weights
    )
    assert sorted(path.name for path in (tmp_path / "out").rglob("*.*")) == [
        "clip_000001.jpg",
        "clip_000002.jpg",
    ]
    assert str(summary).startswith(f"1. {clip}, frame ") and "Wrote 2 images to label" in str(summary)


def test_without_a_model_a_coco_file_is_not_model_labelled(tmp_path, encoder_weights):
    path = save_image(tmp_path / "0.png", make_scene(0))
    semidet.suggest(source=path, count=1, out=tmp_path / "out.json", weights=encoder_weights)
    text = (tmp_path / "out.json").read_text()
    assert [image["original"] for image in json.loads(text)["images"]] == [str(path)]
    assert "labelled" not in text


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, "could not be downloaded.*pass `weights`=FILE"),
        ({"weights": "other.pth"}, "holds no ResNet-18"),
        ({"threshold": 0.5}, "Pass `model`, or omit `threshold`"),
        ({"model": "run", "weights": "other.pth"}, "only without `model`"),
        ({"source": None}, "`source` is missing"),
    ],
)
def test_unusable_arguments_write_nothing(scenes, tmp_path, monkeypatch, arguments, message):
    def fail_download(*_):
        raise ConnectionError

    monkeypatch.setattr(weights, "_download_from_hub", fail_download)
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": torch.zeros(1)}, "other.pth")
    with pytest.raises(semidet.UserError, match=message):
        semidet.suggest(**{"source": scenes["unlabeled"], "count": 1, "out": "out"} | arguments)
    assert list(tmp_path.iterdir()) == [tmp_path / "other.pth"]


@pytest.mark.parametrize("has_model", [True, False])
def test_empty_frames_of_a_fixed_camera_are_not_selected_first(scenes, tmp_path, encoder_weights, has_model):
    frames = [np.full((96, 128, 3), 90, np.uint8) for _ in range(8)]
    for index, frame in enumerate(frames):
        frame[0, index] += 1  # distinct files
    frames[5] = add_square(frames[5], 40, 30, side=30)
    options = {"model": trained(scenes)} if has_model else {"weights": encoder_weights}
    summary = semidet.suggest(source=frames, count=2, out=tmp_path / "out", **options)
    assert summary.frames[0].source == "unlabeled[5]"
    assert summary.reasons[1].startswith("background only")
