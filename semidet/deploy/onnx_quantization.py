"""Static int8 quantization of a traced detector. This module imports the optional onnx and onnxruntime."""

import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from numpy.typing import NDArray
from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static

from semidet.modeling.parameter_groups import HIDDEN_MODULE_NAMES

# The last three keep a ResNet's activations in int8 between its convolutions.
QUANTIZED_OPERATORS = ["Conv", "Gemm", "Add", "MaxPool", "Relu"]


def quantize_graph(graph: onnx.ModelProto, feeds: Iterable[dict[str, NDArray]]) -> onnx.ModelProto:
    """Return `graph` with its hidden layers in int8. The layers that output scores and boxes stay float32.

    Args:
        feeds: Inputs of `graph` by name, on which the range of each activation is measured.
    """
    # The quantizer divides by the zero range of a dead channel, whose weights are 0 at any scale.
    with (
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="ignore"),
        _preserve_root_logger(),
    ):
        fused_path, output_path = Path(directory, "fused.onnx"), Path(directory, "int8.onnx")
        quant_pre_process(graph, fused_path, skip_symbolic_shape=True)  # folds BatchNorm
        nodes = onnx.load(fused_path).graph.node
        quantize_static(
            fused_path,
            output_path,
            _FeedReader(feeds),
            op_types_to_quantize=QUANTIZED_OPERATORS,
            nodes_to_quantize=[
                node.name for node in nodes if HIDDEN_MODULE_NAMES & set(node.name.split("/"))
            ],
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # Without VNNI instructions, the sums of 8-bit products saturate.
        )
        return onnx.load(output_path)


@contextmanager
def _preserve_root_logger() -> Iterator[None]:
    """The quantizer logs to the root logger, which then adds a handler that repeats semidet's messages."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


class _FeedReader(CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, NDArray]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, NDArray] | None:
        return next(self._feeds, None)
