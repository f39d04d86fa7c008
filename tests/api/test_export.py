import ast
import json
import logging
import runpy
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import semidet
from semidet.api.export import _write_onnx
from semidet.data import load_image, load_validation_records
from semidet.deploy import SavedModel, load_model, preprocessing, save_model
from semidet.evaluation import evaluate_detections
from semidet.inference.export_verification import generate_test_image, match_detections, to_float_tensor
from semidet.modeling.families import FAMILIES
from semidet.structures.detections import Detections, Thresholds
from semidet.structures.records import Classes
from semidet.structures.tiling import Tiling
from semidet.utils.resize import resize_image
from tests.api.trained_model import trained
from tests.data.samples import save_image
from tests.modeling.support import build_family_detector, make_family_spec
from tests.support import SPEC

CLASSES = Classes(('"""{0}', "猫", "a\nb"), (4, "x", 0))
FORMATS = ("torchvision", "onnx")


def load_export(exported):
    """Return a function from an image to its boxes, labels and scores, and the export's metadata."""
    if exported.path.is_dir():
        script = exported.path / "model.py"
        # The script is extracted from semidet's source, but must run on older Python versions.
        ast.parse(script.read_text("utf-8"), feature_version=(3, 10))
        detector = runpy.run_path(str(script))["load"]()
        return wrap_detector(detector), json.loads((exported.path / "classes.json").read_text())
    import onnxruntime  # after the export, which turns its telemetry off

    session = onnxruntime.InferenceSession(exported.path)
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    return lambda pixels: session.run(None, {"image": to_float_tensor(pixels).numpy()}), metadata


def wrap_detector(detector):
    def detect(pixels):
        (detections,) = detector([to_float_tensor(pixels)])
        return [detections[key].detach().numpy() for key in ("boxes", "labels", "scores")]

    return detect


def save_untrained_model(directory, family="faster_rcnn", **changes):
    model = SavedModel(
        build_family_detector(family, **changes),
        make_family_spec(family, **changes),
        CLASSES,
        thresholds=Thresholds(0.3, {CLASSES.names[1]: 0.1}),
    )
    save_model(model, directory / "model.safetensors")
    return directory


def test_exported_resize_matches_training():
    rng = np.random.default_rng(0)
    for index in range(60):
        spec = SPEC.model_copy(update={"fixed_size": (80, 48) if index % 3 == 0 else None})
        width, height = np.exp(rng.uniform(0, 6.5, 2)).astype(int).tolist()
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        expected = to_float_tensor(resize_image(pixels, spec.get_resized_size(width, height)))
        torch.testing.assert_close(
            preprocessing.resize_to_input_size(to_float_tensor(pixels), spec),
            expected,
            atol=1.5 / 255,
            rtol=0,
        )


@pytest.mark.parametrize("format", FORMATS)
def test_export_preserves_ap_on_large_images(scenes, tmp_path, format):
    run, ground_truth = trained(scenes), load_validation_records(scenes["val"], scenes["images"])
    # Fine stripes average out in an antialiased resize, and dominate the image without antialiasing.
    stripes = np.tile([-60, -60, 60, 60, 60, 60, -60, -60], 64)[:, None, None] * [1, -1, 1]
    small_images = [load_image(record)[0] for record in ground_truth]
    amplitudes = [
        np.minimum(1, np.minimum(image, 255 - image) / 60).repeat(4, 0).repeat(4, 1) for image in small_images
    ]
    large_images = [
        (image.repeat(4, 0).repeat(4, 1) + stripes * amplitude).round().astype(np.uint8)
        for image, amplitude in zip(small_images, amplitudes, strict=True)
    ]

    def detect_large_images(detect):
        results = map(detect, large_images)
        return [
            Detections(boxes / 4, scores, labels, ground_truth.classes) for boxes, labels, scores in results
        ]

    def get_top_scores(predictions):
        return [detections.scores[0] for detections in predictions]

    exported = detect_large_images(load_export(semidet.export(run, format=format, out=tmp_path / "out"))[0])
    ap = evaluate_detections(ground_truth, exported).scores["AP"]
    assert ap == pytest.approx(run.summary["val"]["AP"], rel=0.15) and ap > 0.02
    expected = pytest.approx(get_top_scores(semidet.load(run).predict(large_images, 0)), abs=0.04)
    assert get_top_scores(exported) == expected
    assert get_top_scores(detect_large_images(wrap_detector(load_model(run.path).detector))) != expected


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("family", "backbone"), [*((name, "tiny") for name in FAMILIES), ("fcos", "test_vit")]
)
def test_each_family_exports_with_its_classes(tmp_path, family, backbone, format):
    exported = semidet.export(
        save_untrained_model(tmp_path, family, backbone=backbone, score_floor=0.001),
        format=format,
        out=tmp_path / "out",
    )
    assert exported.agreed >= 0.9 * exported.compared > 100
    detect, metadata = load_export(exported)
    assert metadata == {
        "names": list(CLASSES.names),
        "ids": list(CLASSES.ids),
        "thresholds": [0.3, 0.1, 0.3],
    }
    for shape in ((7, 300, 3), (33, 21, 3)):
        boxes, labels, _ = detect(np.full(shape, 200, np.uint8))
        assert (boxes <= np.tile(shape[1::-1], 2) + 1e-3).all() and set(labels) <= {1, 2, 3}


@pytest.mark.parametrize("format", FORMATS)
def test_export_handles_an_image_without_detections(scenes, tmp_path, format):
    saved_model, blank = load_model(trained(scenes).path), np.full((200, 300, 3), 128, np.uint8)
    model = semidet.load(trained(scenes))
    scene = max(
        (load_image(scenes["unlabeled"] / f"{index}.png")[0] for index in range(12)),
        key=lambda image: get_top_score(model, image),
    )
    score_floor = (get_top_score(model, blank) + get_top_score(model, scene)) / 2
    save_model(
        replace(saved_model, spec=saved_model.spec.model_copy(update={"score_floor": score_floor})),
        tmp_path / "model.safetensors",
    )
    detect, _ = load_export(semidet.export(tmp_path, format=format, out=tmp_path / "out"))
    assert [output.shape for output in detect(blank)] == [(0, 4), (0,), (0,)]
    assert detect(scene)[2][0] == pytest.approx(get_top_score(model, scene), abs=0.03)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("family", "tiling"), [("faster_rcnn", Tiling((192, 128), 0.25, False)), ("fcos", Tiling((96, 64)))]
)
def test_tiled_export_agrees_with_the_predictor(tmp_path, family, tiling, format):
    save_untrained_model(tmp_path, family, tiling=tiling, score_floor=0.001)
    detect, _ = load_export(semidet.export(tmp_path, format=format, out=tmp_path / "out"))
    upscale = tiling.tile_size[0] // SPEC.max_size
    # The whole image of the first size shrinks by an integer factor, so both resizes are exact.
    for size in ((288, 192), (96, 64), (40, 30)):
        image = generate_test_image(size, 0).repeat(upscale, 0).repeat(upscale, 1)
        (detections,) = semidet.load(tmp_path).detect([image])
        expected = [torch.from_numpy(getattr(detections, key)) for key in ("boxes", "labels", "scores")]
        actual = list(map(torch.from_numpy, detect(image)))
        assert len(actual[0]) == pytest.approx(len(detections), rel=0.02)
        assert np.mean(match_detections(expected, actual) + match_detections(actual, expected)) >= 0.95


def test_tiled_onnx_graph_accepts_an_image_without_detections(tmp_path):
    save_untrained_model(tmp_path, score_floor=0.99)
    detect, _ = load_export(semidet.export(tmp_path, format="onnx", out=tmp_path / "out", tile_size=64))
    assert [output.shape for output in detect(np.zeros((90, 200, 3), np.uint8))] == [(0, 4), (0,), (0,)]


def test_onnx_graph_accepts_an_image_without_proposals(tmp_path):
    saved_model = load_model(save_untrained_model(tmp_path, score_floor=0.001))
    saved_model.detector.rpn.score_thresh = 0.6  # the MobileNet detectors filter their proposals by score
    # Objectness rises with the brightest pixel, so a black image has no proposals.
    saved_model.detector.rpn.head.cls_logits.register_forward_hook(
        lambda _module, _inputs, logits: logits + (brightness[0] * 10 - 5)
    )
    brightness = [None]
    saved_model.detector.register_forward_pre_hook(lambda _, inputs: brightness.insert(0, inputs[0][0].max()))
    with torch.no_grad():
        detect = _write_onnx(saved_model, tmp_path / "model.onnx")
        assert [output.shape for output in detect(torch.zeros(3, 64, 96))] == [(0, 4), (0,), (0,)]
        image = torch.rand(3, 64, 96)
        assert len(detect(image)[0]) == len(saved_model.detector([image])[0]["boxes"]) > 0


def get_top_score(model, pixels):
    return float(model.predict(pixels, 0).scores.max(initial=0))


def test_the_script_runs_without_semidet(scenes, tmp_path):
    saved_model = load_model(trained(scenes).path)
    image = scenes["unlabeled"] / "0.png"
    save_model(replace(saved_model, thresholds=Thresholds(0.02)), tmp_path / "model.safetensors")
    script = semidet.export(tmp_path, format="torchvision", out=tmp_path / "out").path / "model.py"
    code = "import runpy, sys; sys.modules['semidet'] = None; del sys.argv[0]; "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    printed = subprocess.check_output([sys.executable, "-c", code, script, image], text=True)
    first, expected = json.loads(printed.splitlines()[0]), semidet.load(tmp_path).predict(image)
    assert first["score"] == pytest.approx(expected.scores[0], abs=0.03)
    assert first["name"] in expected.names
    # Only what this detector needs is copied: no other backbone, and no unused definition.
    source = script.read_text("utf-8")
    assert "timm" not in source and "build_resnet_backbone" not in source
    module = ast.parse(source)
    defined_names = {node.name for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assert defined_names <= {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}


def test_script_reads_16_bit_and_rgba_images_as_training_does(tmp_path, monkeypatch, capsys):
    script = (
        semidet.export(save_untrained_model(tmp_path), format="torchvision", out=tmp_path / "out").path
        / "model.py"
    )
    (script.parent / "classes.json").write_text(json.dumps({"names": "abc", "thresholds": [0, 0, 0]}))
    noise = np.random.default_rng(0).integers(0, 256, (40, 60, 4), np.uint8)

    def run_script(path):
        monkeypatch.setattr(sys, "argv", ["model.py", str(path)])
        runpy.run_path(str(script), run_name="__main__")
        return [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()]

    for pixels in (noise, noise[..., 0].astype(np.uint16) * 16):
        original_path = save_image(tmp_path / "odd.png", pixels)
        assert (
            run_script(original_path)
            == run_script(save_image(tmp_path / "plain.png", load_image(original_path)[0]))
            != []
        )


def test_sigterm_leaves_the_output_directory_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *_: signal.raise_signal(signal.SIGTERM))
    (tmp_path / "out").mkdir()
    with pytest.raises(SystemExit):
        semidet.export(save_untrained_model(tmp_path), format="torchvision", out=tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_export_that_differs_is_discarded(tmp_path, monkeypatch):
    monkeypatch.setattr(preprocessing, "resize_to_input_size", lambda image, spec: image.flip(2))
    with pytest.raises(semidet.UserError, match="agrees with the saved model on only"):
        semidet.export(save_untrained_model(tmp_path), format="onnx", out=tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("format", "message"), [("onnx", "in use"), ("torchvision", "in use"), ("tf", "one of")]
)
def test_invalid_format_or_existing_output_is_rejected(tmp_path, format, message):
    with pytest.raises(semidet.UserError, match=message):
        semidet.export(save_untrained_model(tmp_path), format=format, out=tmp_path / "model.safetensors")


@pytest.mark.parametrize("tile_size", ["none", 112])
def test_int8_export_is_smaller_and_reports_its_own_ap(scenes, tmp_path, tile_size):
    run, ground_truth = trained(scenes), load_validation_records(scenes["val"], scenes["images"])
    options = {"data": scenes["val"], "images": scenes["images"], "tile_size": tile_size}
    exported = semidet.export(run, format="onnx", out=tmp_path / "out", int8=True, **options)
    detect, metadata = load_export(exported)
    outputs = [detect(load_image(record)[0]) for record in ground_truth]
    predictions = [
        Detections(boxes, scores, labels, ground_truth.classes) for boxes, labels, scores in outputs
    ]
    report = exported.quantization
    assert report.int8_ap == evaluate_detections(ground_truth, predictions).scores["AP"]
    assert report.int8_ap == pytest.approx(report.float_ap, rel=0.25) and report.int8_ap > 0.01
    assert exported.path.stat().st_size < 0.6 * (run.path / "model.safetensors").stat().st_size
    assert metadata["names"] == list(ground_truth.classes.names) and "int8 changes mAP" in str(exported)
    assert "training-set" not in str(exported) and "Agreement" not in str(exported)


def test_int8_score_on_training_images_is_marked(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    options = {"data": scenes["labeled"], "images": scenes["images"]}
    exported = semidet.export(trained(scenes), format="onnx", out=tmp_path / "out", int8=True, **options)
    assert exported.quantization.training_image_count == 12 and "training-set scores" in str(exported)
    assert logging.root.handlers == []


def test_int8_score_on_model_labeled_images_is_marked(scenes, tmp_path):
    run, labels = trained(scenes), tmp_path / "labels.json"
    semidet.predict(run, scenes["images"] / "val", out=labels, threshold=0.01)
    exported = semidet.export(run, format="onnx", out=tmp_path / "out", int8=True, data=labels)
    assert exported.quantization.model_labeled_count == exported.quantization.image_count
    assert "Agreement, not accuracy" in str(exported)


def test_batched_graph_gives_each_image_its_own_detections(scenes, tmp_path):
    run = trained(scenes)
    exported = semidet.export(run, format="onnx", out=tmp_path / "out", batch_size=3)
    import onnxruntime

    images = [
        load_image(record)[0] for record in load_validation_records(scenes["val"], scenes["images"])[:3]
    ]
    batch = torch.stack(list(map(to_float_tensor, images))).numpy()
    boxes, _, scores, image_indices = onnxruntime.InferenceSession(exported.path).run(None, {"images": batch})
    for index, expected in enumerate(semidet.load(run).predict(images, 0)):
        assert scores[image_indices == index][:3] == pytest.approx(expected.scores[:3], abs=0.02)
        assert boxes[image_indices == index][0] == pytest.approx(expected.boxes[0], abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "torchvision", "int8": True}, "need `format` onnx"),
        ({"format": "onnx", "int8": True}, "needs `data`"),
        ({"format": "onnx", "data": "val.json"}, "serve only `int8`"),
        ({"format": "onnx", "batch_size": 0}, "integer from 1"),
        ({"format": "onnx", "batch_size": 2, "tile_size": 64}, "takes one image"),
    ],
)
def test_conflicting_onnx_options_write_nothing(tmp_path, options, message):
    with pytest.raises(semidet.UserError, match=message):
        semidet.export(save_untrained_model(tmp_path), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
