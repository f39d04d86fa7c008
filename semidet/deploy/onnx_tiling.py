"""Build the ONNX graph of a `TiledDetector`.

Tracing would fix the number of tiles. So each stage is traced once, and a stage that handles one view becomes
the body of a Loop. The stages are connected by the names of their inputs and outputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from semidet.deploy.onnx_export import OUTPUT_NAMES, trace_to_onnx
from semidet.deploy.tile_merge import ViewBoxes, merge_view
from semidet.deploy.tiled_detector import TiledDetector

VIEW_INDEX = "view_index"  # the loop variable
VIEW_COUNT = "view_count"
CALIBRATION_VIEWS_PER_IMAGE = 4
ROW_NAMES = [f"view_{name}" for name in ViewBoxes._fields]


def trace_tiled_detector(
    model: TiledDetector, example_image: Tensor, calibration_images: Iterable[Tensor] | None
) -> onnx.ModelProto:
    """Return a graph from "image" to `OUTPUT_NAMES` for any image size, in int8 with `calibration_images`."""

    def scale_image(image: Tensor) -> Sequence[Tensor]:
        scaled_image, windows = model.scale_image(image)
        return scaled_image, windows, torch.ones_like(windows[:, 0]).sum()

    def merge(windows: Tensor, view_index: Tensor, *rows: Tensor) -> Sequence[Tensor]:
        return merge_view(model.grid, windows, view_index, ViewBoxes(*rows))

    def restore(image: Tensor, indices: Tensor, boxes: Tensor, *rows: Tensor) -> Sequence[Tensor]:
        detections = model.restore_detections(image, ViewBoxes(*rows), indices, boxes)
        return [detections[name] for name in OUTPUT_NAMES]

    merged_names = ["merged_indices", "merged_boxes"]
    stages: list[tuple[Callable[..., Sequence[Tensor]], list[str], list[str]]] = [
        (scale_image, ["image"], ["scaled_image", "windows", VIEW_COUNT]),
        (model.detect_view, ["scaled_image", "windows", VIEW_INDEX], ROW_NAMES),
        (merge, ["windows", VIEW_INDEX, *ROW_NAMES], merged_names),
        (restore, ["image", *merged_names, *ROW_NAMES], OUTPUT_NAMES),
    ]
    examples = {"image": example_image, VIEW_INDEX: torch.tensor(0)}
    graph = helper.make_graph([], "tiled_detector", [], [])
    for function, input_names, output_names in stages:
        inputs = {name: examples[name] for name in input_names}
        examples |= dict(zip(output_names, function(*inputs.values()), strict=True))
        # Only the image's channels and a box's coordinates have a fixed count.
        dynamic_axes = {
            name: {1: f"{name}_height", 2: f"{name}_width"}
            if examples[name].ndim == 3
            else {0: f"{name}_rows"}
            for name in (*input_names, *output_names)
            if examples[name].ndim
        }
        feeds = None
        if calibration_images is not None and function == model.detect_view:
            feeds = _sample_views(model, calibration_images)
        traced = trace_to_onnx(_Stage(model, function), inputs, output_names, dynamic_axes, feeds)
        _append_stage(graph, traced.graph, f"{function.__name__}/", VIEW_INDEX in input_names)
    graph.input.append(helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [3, "height", "width"]))
    for output in traced.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"
        graph.output.append(output)
    return helper.make_model(graph, opset_imports=traced.opset_import, ir_version=traced.ir_version)


def _sample_views(model: TiledDetector, images: Iterable[Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yield the inputs of `detect_view` for some random views of each image."""
    generator = torch.Generator().manual_seed(0)
    for scaled_image, windows in map(model.scale_image, images):
        for view_index in torch.randperm(len(windows), generator=generator)[:CALIBRATION_VIEWS_PER_IMAGE]:
            yield {"scaled_image": scaled_image, "windows": windows, VIEW_INDEX: view_index}


class _Stage(nn.Module):
    """A function as a module, whose weights are those of `model`."""

    def __init__(self, model: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.function = function
        self.eval()

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return list(self.function(*inputs))


def _append_stage(graph: onnx.GraphProto, stage: onnx.GraphProto, prefix: str, is_loop: bool) -> None:
    """Add `stage` to `graph`, with `prefix` on its internal names. A loop concatenates the views' outputs."""
    input_names = [value.name for value in stage.input]
    output_types = {value.name: value.type.tensor_type.elem_type for value in stage.output}
    stage = onnx.compose.add_prefix_graph(stage, prefix)
    nodes = [*(helper.make_node("Identity", [name], [prefix + name]) for name in input_names), *stage.node]
    graph.initializer.extend(stage.initializer)
    if not is_loop:
        graph.node.extend(nodes)
        graph.node.extend(helper.make_node("Identity", [prefix + name], [name]) for name in output_types)
        return

    def name_sequences(state: str) -> list[str]:
        return [f"{prefix}{name}/{state}" for name in output_types]

    def describe_state(state: str) -> list[Any]:
        condition = helper.make_tensor_value_info(f"{prefix}condition/{state}", onnx.TensorProto.BOOL, [])
        sequences = zip(name_sequences(state), output_types.values(), strict=True)
        return [condition, *(helper.make_tensor_sequence_value_info(*value, None) for value in sequences)]

    nodes.append(helper.make_node("Identity", [f"{prefix}condition/before"], [f"{prefix}condition/after"]))
    for name, element_type in output_types.items():
        value = prefix + name
        graph.node.append(helper.make_node("SequenceEmpty", [], [f"{value}/empty"], dtype=element_type))
        nodes.append(helper.make_node("SequenceInsert", [f"{value}/before", value], [f"{value}/after"]))
    loop_variable = helper.make_tensor_value_info(VIEW_INDEX, onnx.TensorProto.INT64, [])
    body = helper.make_graph(
        nodes, prefix, [loop_variable, *describe_state("before")], describe_state("after")
    )
    loop_inputs = [VIEW_COUNT, "", *name_sequences("empty")]
    graph.node.append(helper.make_node("Loop", loop_inputs, name_sequences("full"), body=body))
    for sequence, name in zip(name_sequences("full"), output_types, strict=True):
        graph.node.append(helper.make_node("ConcatFromSequence", [sequence], [name], axis=0))
