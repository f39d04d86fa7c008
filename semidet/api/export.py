"""`semidet export`: write a model that runs without semidet, and verify it against the saved model."""

import json
import logging
import runpy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from semidet.data import load_validation_records
from semidet.data.io.files import PathLike
from semidet.deploy import SavedModel, preprocessing
from semidet.deploy.onnx_export import (
    OnnxDetector,
    SingleImageDetector,
    make_traceable,
    save_onnx_model,
    trace_detector,
)
from semidet.deploy.script import generate_builder_source
from semidet.deploy.tiled_detector import TiledDetector
from semidet.engine.checkpoint import write_tensors
from semidet.engine.model_loading import load_run_model
from semidet.errors import UserError
from semidet.inference.export_verification import (
    TEST_IMAGE_SPECS,
    DetectFunction,
    build_model_grid,
    compare_with_saved_model,
    copy_detector_with_resize,
    generate_test_image,
    to_float_tensor,
)
from semidet.inference.quantization_report import QuantizationReport, compare_graphs, load_calibration_images
from semidet.inference.tiling_options import override_tiling
from semidet.utils.file_io import expand_user_path
from semidet.utils.logger import setup_logging
from semidet.utils.output_staging import stage_output
from semidet.utils.rgb import to_rgb
from semidet.utils.signals import DeferredSignals, raise_for_signal
from semidet.utils.text import format_count

logger = logging.getLogger("semidet")

FORMATS = ("torchvision", "onnx")
MIN_AGREEMENT = 0.9  # below 1, because NMS may order nearly equal scores differently
MAX_BATCH_SIZE = 64  # The graph repeats its resize and its NMS for each image.


_SCRIPT_TEMPLATE = '''"""A detector that was trained with semidet, and runs without it.

    python model.py photo.jpg

In Python, `load()([image])` takes (3, H, W) RGB floats from 0 to 1 of any size, and returns boxes, labels and
scores. Label k is entry k - 1 of "names", "ids" and "thresholds" (the minimum score) in classes.json.
`to_rgb(Image.open(path))` reads a file as training did, with the model's mapping for high-bit-depth images.
"""

import json
import sys
from functools import partial
from pathlib import Path
{builder}

to_rgb = partial(to_rgb, intensity=IntensityMapping(**SPEC.intensity))


def load():
    detector = build(SPEC)
    detector.load_state_dict(torch.load(Path(__file__).with_name("weights.pth"), weights_only=True))
    resize_like_training(detector, SPEC)
    return {model}.eval()


if __name__ == "__main__":
    from torchvision.transforms.functional import to_tensor

    model, classes = load(), json.loads(Path(__file__).with_name("classes.json").read_text())
    for path in sys.argv[1:]:
        with torch.no_grad():
            (output,) = model([to_tensor(to_rgb(Image.open(path)))])
        for box, label, score in zip(*(output[key].tolist() for key in ("boxes", "labels", "scores"))):
            if score >= classes["thresholds"][label - 1]:
                print(json.dumps(dict(image=path, name=classes["names"][label - 1], score=score, box=box)))
'''


@dataclass(frozen=True)
class ExportSummary:
    """The result of `export`. It is path-like."""

    path: Path
    compared: int  # detections of both models
    agreed: int  # those that have a match in the other model's output
    quantization: QuantizationReport | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        subject = "its float32 graph" if self.quantization else "it"
        return (
            f"Wrote {self.path}. On {len(TEST_IMAGE_SPECS)} synthetic images, {subject} and the saved model "
            f"agree on {self.agreed:,} of {format_count(self.compared, 'detection')}."
            + (f" {self.quantization}" if self.quantization else "")
        )


def export(
    model: PathLike,
    *,
    format: str,
    out: PathLike,
    tile_size: int | str = "auto",
    tile_overlap: float | None = None,
    batch_size: int | None = None,
    int8: bool = False,
    data: Any = None,
    images: PathLike | None = None,
) -> ExportSummary:
    """Export a saved model.

    Args:
        model: A run directory or a `model.safetensors` file.
        format: "torchvision" for weights with a standalone script, or "onnx".
        out: A new directory for "torchvision", or a new file for "onnx".
        tile_size: A tile's longer side in pixels, "none", or "auto" for the model's tiling.
        tile_overlap: The fraction of a tile's side that neighbors share. It defaults to the model's.
        batch_size: The number of images that the ONNX graph takes at once. By default it has no batch axis.
        int8: Quantize the ONNX graph.
        data: For `int8`, annotations whose images calibrate the graph, and on which it is then scored.
        images: Their image directory.

    Returns:
        The output path, the number of detections compared with the saved model's on synthetic images, the
        number that agreed, and for `int8` its effect on the AP and the speed.

    Raises:
        UserError: If the export's detections differ from the saved model's. Nothing is written then.
    """
    setup_logging()
    _validate_options(format, batch_size, int8, data, images)
    with (
        DeferredSignals(raise_for_signal),  # so that SIGTERM also removes the partial files
        stage_output(out, "`out`", is_file=format == "onnx") as staged,
        torch.no_grad(),
    ):
        saved_model = override_tiling(load_run_model(expand_user_path(model)), tile_size, tile_overlap)
        if batch_size and saved_model.spec.tiling:
            raise UserError(
                "A tiled ONNX graph takes one image. Remove `batch_size`, or set `tile_size` to none."
            )
        records = load_validation_records(data, images, saved_model.classes) if int8 else None
        path = staged.staging_path
        exported = (
            _write_onnx(saved_model, path, batch_size)
            if format == "onnx"
            else _write_torchvision(saved_model, path)
        )
        compared, agreed = compare_with_saved_model(exported, saved_model)
        if agreed < MIN_AGREEMENT * compared:
            raise UserError(
                f"The {format} export agrees with the saved model on only {agreed} of {compared} detections, "
                "so it was discarded. Try the other format, or another version of torch."
            )
        report = None
        if records and isinstance(exported, OnnxDetector):
            intensity = saved_model.spec.intensity
            quantized = _write_onnx(
                saved_model, path, batch_size, load_calibration_images(records, intensity)
            )
            report = compare_graphs(exported, quantized, records, saved_model)
        staged.commit()
    if not compared:
        logger.warning(
            "Neither model detects anything in the synthetic images. Test the export on a real one."
        )
    return ExportSummary(staged.path, compared, agreed, report)


def _validate_options(format: str, batch_size: int | None, int8: bool, data: Any, images: Any) -> None:
    if format not in FORMATS:
        raise UserError(f"`format` is {format!r}. Use one of: {', '.join(FORMATS)}.")
    if format == "onnx" and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError("ONNX export needs onnx and onnxruntime. Run: pip install 'semidet[onnx]'")
    if format != "onnx" and (int8 or batch_size is not None):
        raise UserError("`int8` and `batch_size` need `format` onnx.")
    if batch_size is not None and (type(batch_size) is not int or not 1 <= batch_size <= MAX_BATCH_SIZE):
        raise UserError(f"`batch_size` is {batch_size!r}. Use an integer from 1 to {MAX_BATCH_SIZE}.")
    if int8 and data is None:
        raise UserError("`int8` needs `data`: labeled images to calibrate it on, and to measure its mAP.")
    if not int8 and (data is not None or images is not None):
        raise UserError("`data` and `images` serve only `int8`. Remove them, or add `int8`.")


def _build_metadata(saved_model: SavedModel) -> dict[str, Any]:
    intensity_range = saved_model.spec.intensity.limits
    return {
        "names": saved_model.classes.names,
        "ids": saved_model.classes.ids,
        "thresholds": saved_model.thresholds.get_per_class(saved_model.classes),
    } | ({"intensity_range": intensity_range} if intensity_range else {})


def _write_torchvision(saved_model: SavedModel, directory: Path) -> DetectFunction:
    directory.mkdir()
    write_tensors(directory / "weights.pth", saved_model.detector.state_dict())
    (directory / "classes.json").write_text(json.dumps(_build_metadata(saved_model), indent=2) + "\n")
    grid = build_model_grid(saved_model)
    definitions: list[Callable[..., Any]] = [
        to_rgb,
        preprocessing.resize_like_training,
        *([TiledDetector] if grid else []),
    ]
    source = generate_builder_source(saved_model.spec, *definitions) + (
        f"\nGRID = {grid!r}\n" if grid else ""
    )
    script = _SCRIPT_TEMPLATE.format(
        builder=source, model="TiledDetector(detector, GRID)" if grid else "detector"
    )
    (directory / "model.py").write_text(script, "utf-8")
    with torch.random.fork_rng(devices=[]):
        return SingleImageDetector(runpy.run_path(str(directory / "model.py"))["load"]())


def _write_onnx(
    saved_model: SavedModel,
    path: Path,
    batch_size: int | None = None,
    calibration_images: Iterable[Tensor] | None = None,
) -> OnnxDetector:
    """Write the graph, in int8 if there are `calibration_images`."""
    detector = copy_detector_with_resize(saved_model)
    make_traceable(detector)
    example_image = to_float_tensor(generate_test_image((500, 410), seed=0))
    if grid := build_model_grid(saved_model):
        from semidet.deploy.onnx_tiling import trace_tiled_detector  # imports onnx, which is optional

        graph = trace_tiled_detector(TiledDetector(detector, grid), example_image, calibration_images)
    else:
        graph = trace_detector(detector, example_image, batch_size, calibration_images)
    save_onnx_model(graph, _build_metadata(saved_model), path)
    return OnnxDetector(path)
