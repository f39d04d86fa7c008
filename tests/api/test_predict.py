import json
import os
import re
import shutil
import signal
import sys
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import semidet
from semidet.cli import main
from semidet.data import load_image, load_validation_records
from semidet.data.io.video import VideoReader
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import load_model, save_model
from semidet.inference.evaluator import evaluate_model
from semidet.structures.detections import Thresholds
from semidet.utils.device import select_device
from tests.api.trained_model import trained
from tests.data.samples import get_file_names, save_image, write_file, write_video
from tests.support import TINY

LOW_THRESHOLD = 0.1  # the tiny model has detections above this


@pytest.fixture(scope="module")
def run(scenes):
    return trained(scenes)


@pytest.fixture(scope="module")
def model(run):
    return semidet.load(run)


@pytest.fixture(scope="module")
def frames(scenes):
    return [load_image(scenes["unlabeled"] / f"{index}.png")[0] for index in range(12)]


def has_same_top_detection(detections, expected, tolerance=0.5):
    """Compare only the top detection, because reduced precision may reorder those with low scores."""
    return detections.labels[0] == expected.labels[0] and np.allclose(
        detections.boxes[0], expected.boxes[0], 0, tolerance
    )


def test_all_image_types_give_equal_detections(model, frames, tmp_path):
    image_array = frames[0][:96]
    exif = Image.Exif()
    exif[0x0112] = 6
    tensor = torch.from_numpy(image_array).permute(2, 0, 1)
    expected = model.predict(save_image(tmp_path / "a.png", image_array), threshold=0)
    assert expected.size == (128, 96)
    rotated_path = save_image(tmp_path / "b.png", np.rot90(image_array).copy(), exif=exif)
    for image in (image_array, tensor, tensor / 255, Image.fromarray(image_array), str(rotated_path)):
        assert np.array_equal(model.predict(image, threshold=0).boxes, expected.boxes)
    first, second = model.predict(torch.stack([tensor] * 2), 0)
    assert has_same_top_detection(first, expected) and has_same_top_detection(second, expected)
    with pytest.raises(semidet.UserError, match="floats from 0 to 1"):
        model.predict(tensor.float())


def test_batching_mixed_sizes_preserves_order_and_detections(model, frames, monkeypatch):
    monkeypatch.setattr("semidet.inference.predictor.CPU_PIXELS_PER_BATCH", 3 * 64 * 64)
    monkeypatch.setattr("semidet.inference.predictor.MAX_QUEUED_BYTES", 5 * 64 * 64 * 3)
    images = [frame[: (128, 128, 80, 128, 100)[index % 5]] for index, frame in enumerate(frames)]
    for detections, image in zip(model.predict(images, 0), images, strict=True):
        assert detections.size == image.shape[1::-1]
        assert detections.scores[0] == pytest.approx(model.predict(image, 0).scores[0], abs=0.02)


def test_thin_image_does_not_affect_later_predictions(run, frames):
    fresh, used = semidet.load(run), semidet.load(run)
    used.predict(frames[0][:40])
    assert np.array_equal(used.predict(frames[1], 0).scores, fresh.predict(frames[1], 0).scores)


def test_infinite_iterator_is_streamed(model, frames):
    indices = count()
    buffer = np.empty_like(frames[0])

    def generate_frames():
        for index in indices:
            buffer[:] = frames[index % 2]
            yield buffer

    detections = list(islice(model.stream(generate_frames(), 0), 4))
    assert has_same_top_detection(detections[0], detections[2])
    assert not has_same_top_detection(detections[0], detections[1])
    assert next(indices) < 200


def test_threshold_defaults_to_the_saved_thresholds(run, frames, tmp_path):
    save_model(replace(load_model(run.path), thresholds=Thresholds(0.02)), tmp_path / "model.safetensors")
    model = semidet.load(tmp_path)
    assert (
        len(model.predict(frames[0]))
        == len(model.predict(frames[0], 0.02))
        > len(model.predict(frames[0], 0.5))
    )
    assert semidet.predict(tmp_path, frames[0], out=tmp_path / "out").thresholds.shared == 0.02
    name = model.predict(frames[0]).names[0]
    model.thresholds = Thresholds(1.0, {name: 0.02})
    assert set(model.predict(frames[0]).names) == {name}


@pytest.mark.parametrize(
    "format, out",
    [
        ("coco", "p.json"),
        ("coco", "p"),
        *((format, "p") for format in ("yolo", "voc", "cvat", "labelme", "label-studio")),
    ],
)
def test_annotations_of_images_and_a_video_round_trip(run, model, frames, tmp_path, format, out):
    for index, name in enumerate(["a/images/x.png", "val/x.png", "val/x.bmp", "val/y\\..\\..\\z.png"]):
        save_image(tmp_path / "in" / name, frames[index][:100])
    write_video(tmp_path / "in/x.avi", frames[4:8])
    write_file(tmp_path / "in/broken.jpg", "no image")
    write_file(tmp_path / "in/broken.mp4", "no video")
    summary = semidet.predict(
        run, tmp_path / "in", out=tmp_path / out, format=format, threshold=LOW_THRESHOLD
    )
    assert (summary.images, len(summary.skipped)) == (8, 2)
    records, expected = load_validation_records(summary), model.predict(tmp_path / "in", LOW_THRESHOLD)
    assert (len(records), len(records.boxes), records.classes) == (8, summary.boxes, model.classes)
    assert np.sort(records.boxes, 0) == pytest.approx(
        np.sort(np.vstack([detections.boxes for detections in expected]), 0), abs=2e-3
    )
    for record in records:
        if record.height == 100:  # each still image is paired with its own annotations
            repredicted = model.predict(record.path, LOW_THRESHOLD)
            assert record.boxes[:1] == pytest.approx(repredicted.boxes[:1], abs=0.5)
    assert records.is_model_labeled.all()
    (lineage,) = records.lineages.values()
    assert len(Lineage.from_json(lineage)) == len(model.lineage)


def test_video_is_visualized_as_a_video(run, frames, tmp_path):
    clip, still = (
        write_video(tmp_path / "clip.avi", frames, rate=12),
        save_image(tmp_path / "still.png", frames[0]),
    )
    options = {"threshold": LOW_THRESHOLD, "video_fps": 4, "labels_only": True}
    semidet.predict(run, [clip, still], out=tmp_path / "out", draw=tmp_path / "drawn", **options)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["annotations.json"]
    images = json.loads((tmp_path / "out/annotations.json").read_text())["images"]
    assert [(image["frame"], image["time"]) for image in images[:4]] == [
        (3 * index, index / 4) for index in range(4)
    ]
    drawn = list((video := VideoReader(str(tmp_path / "drawn/clip.mp4"))).read_frames())
    assert (len(drawn), video.header_fps) == (4, 4)
    for image_array in (drawn[0].image[..., ::-1], load_image(tmp_path / "drawn/still.jpg")[0]):
        changed_mask = np.abs(image_array.astype(int) - frames[0]).max(2) > 40
        assert 0.02 < changed_mask.mean() < 0.7


def test_existing_output_is_not_overwritten(run, scenes, tmp_path):
    existing_file = write_file(tmp_path / "labels/0.json", "existing")
    for options in (
        {"out": existing_file},
        {"out": existing_file.parent},
        {"out": tmp_path / "new", "draw": existing_file.parent},
    ):
        with pytest.raises(semidet.UserError, match="is in use"):
            semidet.predict(run, scenes["unlabeled"], **options)
    assert [path.name for path in tmp_path.rglob("*")] == ["labels", "0.json"]
    assert existing_file.read_text() == "existing"


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "can't be read as an image"),
        ({"format": "csv"}, "one of: coco, yolo, voc"),
        ({"threshold": 50}, "from 0 to 1"),
        ({"video_fps": 0}, "positive number"),
    ],
)
def test_invalid_input_writes_no_output(run, tmp_path, options, message):
    with pytest.raises(semidet.UserError, match=message):
        semidet.predict(run, write_file(tmp_path / "a.jpg", "no image"), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "signal_number, error", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_interrupt_commits_consistent_annotations(run, frames, tmp_path, monkeypatch, signal_number, error):
    monkeypatch.setattr("semidet.inference.predictor.CPU_PIXELS_PER_BATCH", 1)

    def signal_on_call_40(detections, thresholds, calls=count()):  # noqa: B008
        if next(calls) == 40:
            signal.raise_signal(signal_number)
        return detections

    monkeypatch.setattr("semidet.api.predict.filter_detections", signal_on_call_40)
    with pytest.raises(error):
        semidet.predict(run, frames * 4, out=tmp_path / "out")
    assert (
        len(load_validation_records(tmp_path / "out")) == len(list((tmp_path / "out/images").iterdir())) == 40
    )


@pytest.mark.parametrize("format, draw", [("coco", "."), ("voc", "images"), ("yolo", "images/drawn")])
def test_visualizations_are_never_read_as_labeled_images(run, frames, tmp_path, format, draw):
    options = {"out": tmp_path, "format": format, "threshold": LOW_THRESHOLD}
    with pytest.raises(semidet.UserError, match="is searched for"):
        semidet.predict(run, frames[0], draw=tmp_path / draw, **options)
    (record,) = load_validation_records(semidet.predict(run, frames[0], draw=tmp_path / "drawn", **options))
    assert np.array_equal(load_image(record)[0], frames[0])


def test_labels_only_coco_references_the_originals(run, frames, tmp_path):
    paths = [save_image(tmp_path / "in" / name, frames[0]) for name in ("a/0.png", "b/0.png", "b/12:30.png")]
    summary = semidet.predict(run, paths, out=tmp_path / "out", threshold=LOW_THRESHOLD, labels_only=True)
    assert [record.path for record in load_validation_records(summary)] == list(map(str, paths))


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_gray_16_bit_rgba_and_exif_rotated_images_round_trip(run, model, frames, tmp_path, format):
    gray = frames[0][:96, :, 1].copy()
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "in/classes.png", gray)
    save_image(tmp_path / "in/test_1.tif", gray.astype(np.uint16) * 257)
    save_image(tmp_path / "in/é 猫 & #1 .PNG", Image.fromarray(gray).convert("RGBA"))
    save_image(tmp_path / "in/a.b%20c.png", np.rot90(gray).copy(), exif=exif)
    expected = model.predict(gray, 0.02)
    options = {"format": format, "threshold": 0.02, "draw": tmp_path / "drawn"}
    records = load_validation_records(semidet.predict(run, tmp_path / "in", out=tmp_path / "out", **options))
    assert sorted(get_file_names(records)) == sorted(path.name for path in (tmp_path / "in").iterdir())
    assert all(has_same_top_detection(record, expected) for record in records)


def test_predict_suggest_and_export_commands(run, scenes, tmp_path, monkeypatch, capsys):
    frames = shutil.copytree(scenes["unlabeled"], tmp_path / "frames")
    for name, arguments, expected_output in [
        (
            "predict",
            [frames, "--format", "voc", "--threshold", LOW_THRESHOLD],
            "Wrote 12 model-labelled images",
        ),
        ("suggest", [frames, "--count", 3], "Wrote 3 model-labelled images"),
        ("export", ["--format", "torchvision"], "it and the saved model agree"),
    ]:
        argv = ["semidet", name, "--model", run.path, *arguments, "--out", tmp_path / name]
        monkeypatch.setattr(sys, "argv", list(map(str, argv)))
        with pytest.raises(SystemExit, match="0"):
            main()
        assert expected_output in capsys.readouterr().out
    assert get_file_names(load_validation_records(tmp_path / "predict")) == [
        f"{index}.png" for index in range(12)
    ]


@pytest.mark.parametrize("out", ["all", "all.json"])
def test_eval_accepts_predictions_on_a_superset_of_its_images(run, scenes, tmp_path, out, caplog):
    sources = [scenes["images"] / split for split in ("labeled", "val")]  # whose files have the same names
    semidet.predict(run, sources, out=tmp_path / out, threshold=0)
    file = tmp_path / out if out.endswith(".json") else tmp_path / out / "annotations.json"
    scores = semidet.eval(scenes["val"], scenes["images"], detections=file)
    assert scores["AP"] == pytest.approx(run.summary["val"]["AP"], abs=0.02) and scores["AP"] > 0
    assert "--threshold 0" not in caplog.text
    semidet.predict(run, sources[1], out=tmp_path / "cut.json", threshold=LOW_THRESHOLD)
    semidet.eval(scenes["val"], scenes["images"], detections=tmp_path / "cut.json")
    assert "--threshold 0" in caplog.text


@pytest.mark.parametrize("with_drawing", [False, True])
def test_full_disk_raises_and_leaves_no_truncated_annotations(run, frames, tmp_path, with_drawing):
    resource = pytest.importorskip("resource")
    write_video(tmp_path / "clip.avi", frames)
    options = {"draw": tmp_path / "drawn"} if with_drawing else {}
    # Writes beyond this size fail. Both the video and the annotations' lineage exceed it.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000 if with_drawing else 2000, limits[1]))
    try:
        with pytest.raises(
            semidet.UserError if with_drawing else OSError,
            match="Free some disk space" if with_drawing else "too large",
        ):
            out = tmp_path / "found.json"
            semidet.predict(run, tmp_path / "clip.avi", out=out, labels_only=True, threshold=1, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(json.loads(out.read_text())["images"]) if with_drawing else not list(tmp_path.glob("found*"))


def test_results_list_takes_its_ids_from_an_annotation_file(run, scenes, tmp_path):
    document = json.loads(scenes["val"].read_text())
    for item in (*document["images"], *document["categories"]):
        item["id"] = 500 - item["id"]
    for annotation in document["annotations"]:
        annotation |= {key: 500 - annotation[key] for key in ("image_id", "category_id")}
        annotation |= {"iscrowd": 0, "area": annotation["bbox"][2] * annotation["bbox"][3]}
    labels = write_file(tmp_path / "val.json", document | {"info": {}})
    options = {"format": "coco-results", "threshold": 0, "ids_from": labels}
    out = semidet.predict(run, scenes["images"] / "val", out=tmp_path / "results.json", **options)
    ground_truth = COCO(labels)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(os.fspath(out)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert 0 < evaluator.stats[0] == pytest.approx(run.summary["val"]["AP"], abs=0.02)
    assert semidet.eval(labels, scenes["images"], detections=out)["AP"] == pytest.approx(evaluator.stats[0])
    with pytest.raises(semidet.UserError, match="has no id for 12 source files"):
        semidet.predict(run, scenes["unlabeled"], out=tmp_path / "other.json", **options)


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "cvat", "label-studio"])
def test_an_error_commits_only_the_completed_images(run, frames, tmp_path, monkeypatch, format):
    def fail_on_third_image(image_array, path):
        assert all(entry.name.startswith(".") for entry in tmp_path.iterdir())
        save_image(path, image_array)
        if path.stem == "image-2":
            raise OSError("disk full")

    monkeypatch.setattr("semidet.inference.outputs._write_image", fail_on_third_image)
    with pytest.raises(OSError, match="disk full"):
        semidet.predict(run, frames, out=tmp_path, format=format, threshold=LOW_THRESHOLD)
    records = load_validation_records(tmp_path)
    assert get_file_names(records) == sorted(path.name for path in tmp_path.rglob("*.png"))
    assert len(records) == records.is_model_labeled.sum() == 2


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_labels_without_copies_keep_the_stems_of_the_originals(run, frames, tmp_path, format):
    paths = [save_image(tmp_path / "in" / name, frames[0]) for name in ("12:30?.png", "9.00\u202fAM.png")]
    out = semidet.predict(
        run, paths, out=tmp_path / "out", format=format, threshold=LOW_THRESHOLD, labels_only=True
    )
    assert sorted(record.path for record in load_validation_records(out, tmp_path / "in")) == list(
        map(str, paths)
    )


def test_crowded_image_is_not_truncated_at_max_detections(run, model, frames, tmp_path):
    saved_model = replace(load_model(run.path), thresholds=Thresholds(LOW_THRESHOLD))
    capped = replace(saved_model, spec=saved_model.spec.model_copy(update={"max_detections": 8}))
    save_model(capped, tmp_path / "model.safetensors")
    expected = [len(detections) for detections in model.predict(frames, LOW_THRESHOLD)]
    counts = [len(detections) for detections in semidet.load(tmp_path).predict(frames)]
    assert np.greater_equal(counts, expected).all()  # a higher cap also admits more proposals
    assert max(expected) > 8


def test_saved_max_detections_matches_validation(scenes, tmp_path):
    labels = json.loads(scenes["val"].read_text())
    labels["annotations"] = [
        labels["annotations"][0] | {"bbox": [index % 12, index // 12, 9, 9]} for index in range(120)
    ]
    val = write_file(tmp_path / "val.json", json.dumps(labels))
    run = semidet.train(
        scenes["labeled"], None, val, scenes["images"], out=tmp_path / "run", steps=1, looks=0, **TINY
    )
    assert load_model(run.path).spec.max_detections == 240


def test_a_validation_image_resized_after_reading_is_an_error(run, scenes, tmp_path):
    images = shutil.copytree(scenes["images"], tmp_path / "images")
    ground_truth = load_validation_records(shutil.copy(scenes["val"], images), images)
    save_image(Path(ground_truth.get_path(1)), np.zeros((48, 48, 3), np.uint8))
    with pytest.raises(semidet.UserError, match=re.escape(ground_truth.get_path(1)) + ".* now 48 x 48"):
        evaluate_model(load_model(run.path), ground_truth, select_device("cpu"))


def test_a_run_in_a_directory_whose_name_is_not_utf8(scenes, frames, tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    run = semidet.train(scenes["labeled"], images=scenes["images"], out=directory / "run", steps=1, **TINY)
    image = save_image(directory / os.fsdecode(b"\xe9.png"), frames[0])
    summary = semidet.predict(run, image, out=directory / "out.json", threshold=0)
    assert load_validation_records(summary).get_path(0) == str(image)
