"""Export a traced detector to ONNX. onnx and onnxruntime are optional, so they are imported lazily."""

import io
import json
import os
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.models.detection.rpn import RegionProposalNetwork

from semidet.errors import UserError

if TYPE_CHECKING:
    from onnx import ModelProto

# onnxruntime reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

OUTPUT_NAMES = ["boxes", "labels", "scores"]
BATCH_OUTPUT_NAMES = [*OUTPUT_NAMES, "image_indices"]
OPSET = 18  # the first whose Resize supports antialiasing


class SingleImageDetector(nn.Module):
    """Maps one (3, H, W) image to its boxes, labels and scores."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> list[Tensor]:
        (detections,) = self.detector([image])
        return [detections[key] for key in OUTPUT_NAMES]


class _BatchDetector(nn.Module):
    """Maps (N, 3, H, W) images to `BATCH_OUTPUT_NAMES`, with the detections of all images concatenated."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = self.detector(list(images.unbind()))
        image_indices = [torch.zeros_like(output["labels"]) + index for index, output in enumerate(outputs)]
        columns = [[output[key] for output in outputs] for key in OUTPUT_NAMES]
        return list(map(torch.cat, [*columns, image_indices]))


def trace_detector(
    detector: nn.Module,
    example_image: Tensor,
    batch_size: int | None,
    calibration_images: Iterable[Tensor] | None,
) -> ModelProto:
    """Return the graph of `detector` for images of any size.

    Args:
        batch_size: If None, the graph takes one (3, H, W) image.
        calibration_images: If given, the graph is quantized with the activations of these (3, H, W) images.
    """
    model = _BatchDetector(detector) if batch_size else SingleImageDetector(detector)
    output_names = BATCH_OUTPUT_NAMES if batch_size else OUTPUT_NAMES
    inputs = _build_inputs(example_image, batch_size)
    dynamic_axes = {
        name: {value.ndim - 2: "height", value.ndim - 1: "width"} for name, value in inputs.items()
    }
    dynamic_axes |= {name: {0: "detections"} for name in output_names}
    feeds = (
        None
        if calibration_images is None
        else (_build_inputs(image, batch_size) for image in calibration_images)
    )
    return trace_to_onnx(model.eval(), inputs, output_names, dynamic_axes, feeds)


def _build_inputs(image: Tensor, batch_size: int | None) -> dict[str, Tensor]:
    return {"images": image.repeat(batch_size, 1, 1, 1)} if batch_size else {"image": image}


def make_traceable(detector: nn.Module) -> None:
    """Modify `detector` so that its trace is valid for any image."""
    for module in detector.modules():
        if getattr(module, "dynamic_img_pad", False):
            vars(module)["dynamic_feat_size"] = partial(_compute_patch_grid_size, module.patch_size)
        if isinstance(module, RegionProposalNetwork):
            module.register_forward_hook(_append_empty_proposal)


def trace_to_onnx(
    model: nn.Module,
    example_inputs: dict[str, Tensor],
    output_names: list[str],
    dynamic_axes: dict[str, dict[int, str]],
    calibration_inputs: Iterable[dict[str, Tensor]] | None = None,
) -> ModelProto:
    """Trace `model` on `example_inputs`, whose keys become the graph's input names.

    With `calibration_inputs`, the graph is quantized to int8.
    """
    import onnx

    file = io.BytesIO()
    # The dynamo exporter fails on NMS. The TorchScript exporter warns of its deprecation and of each assert.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.register_custom_op_symbolic(
            "aten::_upsample_bicubic2d_aa", _emit_antialiased_bicubic, OPSET
        )
        try:
            torch.onnx.export(
                model,
                tuple(example_inputs.values()),
                file,  # type: ignore[arg-type]
                input_names=list(example_inputs),
                output_names=output_names,
                dynamic_axes=dynamic_axes,
                opset_version=OPSET,
                dynamo=False,
            )
        except torch.onnx.errors.OnnxExporterError as error:
            raise _build_export_error(error) from error
    graph = onnx.load_from_string(file.getvalue())
    if calibration_inputs is None:
        return graph
    from semidet.deploy.onnx_quantization import quantize_graph  # imports onnxruntime

    return quantize_graph(graph, map(_to_arrays, calibration_inputs))


def save_onnx_model(graph: ModelProto, metadata: dict[str, Any], path: Path) -> None:
    """Write `graph` with `metadata` as JSON properties."""
    import onnx

    graph.doc_string = "image: RGB from 0 to 1. boxes: xyxy in its pixels. Label k is entry k - 1 of names."
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(graph, path, format="protobuf")


class OnnxDetector:
    """Maps a (3, H, W) float image to its boxes, labels and scores. A batched graph gets copies of it."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        self._session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
        (graph_input,) = self._session.get_inputs()
        self.batch_size: int | None = graph_input.shape[0] if graph_input.name == "images" else None

    def __call__(self, image: Tensor) -> list[Tensor]:
        try:
            outputs = self._session.run(None, _to_arrays(_build_inputs(image, self.batch_size)))
        except Exception as error:  # onnxruntime's errors share no base class
            raise _build_export_error(error) from error
        if self.batch_size:
            *columns, image_indices = outputs
            outputs = [column[image_indices == self.batch_size - 1] for column in columns]
        return list(map(torch.from_numpy, outputs))


def _to_arrays(inputs: dict[str, Tensor]) -> dict[str, NDArray]:
    return {name: value.numpy() for name, value in inputs.items()}


def _build_export_error(error: Exception) -> UserError:
    return UserError(
        f"This model can't be written as ONNX for images of any size ({error!s:.200}). "
        "Export with `format` torchvision."
    )


def _append_empty_proposal(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """The traced box decoder fails on zero proposals. Boxes from this one have no area, and are removed."""
    proposals, losses = outputs
    return [torch.cat([boxes, boxes.new_zeros(1, 4)]) for boxes in proposals], losses


def _compute_patch_grid_size(patch_size: Any, image_size: Any) -> tuple[Any, ...]:
    """Replace timm's version, whose `math.ceil` would make the image size a constant of the trace."""
    return tuple(
        (side + patch_side - 1) // patch_side for side, patch_side in zip(image_size, patch_size, strict=True)
    )


def _emit_antialiased_bicubic(graph: Any, feature_map: Any, size: Any, *_: Any) -> Any:
    """Export the resize of a vision transformer's position embedding, for which torch has no symbolic."""
    empty_input = graph.op("prim::Constant")
    empty_input.setType(torch.OptionalType.ofTensor())
    attributes = {"mode_s": "cubic", "antialias_i": 1, "cubic_coeff_a_f": -0.5, "exclude_outside_i": 1}
    return graph.op("Resize", feature_map, empty_input, empty_input, size, axes_i=[2, 3], **attributes)
