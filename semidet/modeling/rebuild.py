"""Rebuild a user's detector from a `DetectorSpec`, and verify that both compute the same function."""

import copy
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FrozenBatchNorm2d

from semidet.errors import UserError
from semidet.modeling.build import build_detector
from semidet.modeling.families import build_adapter
from semidet.modeling.introspection import iterate_architectures, read_norm_fields
from semidet.modeling.spec import DetectorSpec
from semidet.ops.dispatch import is_unmodified_instance

# The height is a multiple of every stride, from which torchvision infers RoI scales. The width needs padding.
PROBE_HEIGHT = 256
PROBE_WIDTH = 330
# With these, any weights give detections on the probe image, and few enough for a quick NMS.
PROBE_SETTINGS = {"score_floor": 0.0, "rpn_score_floor": 0.0, "test_proposals": 50, "test_candidates": 200}
MAX_SAMPLED_VALUES = 4096  # of each output tensor
OUTPUT_TOLERANCE = 1e-5

OutputSamples = dict[str, list[Tensor]]


def rebuild_detector(detector: nn.Module, spec: DetectorSpec) -> tuple[nn.Module, DetectorSpec]:
    """Return a detector with the weights and outputs of `detector`, and the spec that builds it.

    Args:
        detector: A float32 detector on the CPU. It is not modified.
        spec: Its preprocessing, thresholds and limits.

    Raises:
        UserError: If no spec builds such a detector. The message names the first module that differs.
    """
    state = detector.state_dict()
    if key := next((key for key, tensor in state.items() if not tensor.isfinite().all()), None):
        raise UserError(f"detector.{key} is not finite. Save the weights from before training diverged.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        spec = spec.model_copy(update=read_norm_fields(detector))
        original = _convert_norms(copy.deepcopy(detector), spec)
        spec = _find_architecture(original, spec)
        rebuilt = build_detector(spec)
        rebuilt.load_state_dict(original.state_dict())
        _compare_outputs(original, copy.deepcopy(rebuilt))
    return rebuilt.eval(), spec


def _convert_norms(detector: nn.Module, spec: DetectorSpec) -> nn.Module:
    """Give every BatchNorm the class that `spec` builds. They are equivalent in evaluation mode."""
    for name, module in list(detector.named_modules()):
        norm_class = FrozenBatchNorm2d if spec.norm == "frozen" else nn.BatchNorm2d
        is_convertible = type(module) in {nn.BatchNorm2d, nn.SyncBatchNorm} - {norm_class}
        if is_convertible and module.affine and module.track_running_stats:
            norm = norm_class(module.num_features, module.eps)
            norm.load_state_dict(module.state_dict())
            detector.set_submodule(name, norm)
    return detector


def _find_architecture(detector: nn.Module, spec: DetectorSpec) -> DetectorSpec:
    """Return `spec` with the architecture fields that give the module classes and shapes of `detector`."""
    differences_by_candidate = []
    for fields in iterate_architectures(detector, spec.family):
        candidate = DetectorSpec.model_validate(dict(spec) | fields)
        with torch.device("meta"):
            differences = _list_structure_differences(detector, build_detector(candidate))
        if not differences:
            return candidate
        differences_by_candidate.append(differences)
    raise _make_rebuild_error(*min(differences_by_candidate, key=len)[0])


def _list_structure_differences(actual: nn.Module, expected: nn.Module) -> list[tuple[str, str]]:
    """Return the name of each module that differs, with the reason. Parents precede their children."""
    actual_modules, expected_modules = (
        dict(root.named_modules(prefix="detector", remove_duplicate=False)) for root in (actual, expected)
    )
    reasons = {
        name: _describe_difference(actual_modules.get(name), expected_modules.get(name))
        for name in actual_modules | expected_modules
    }
    return [(name, reason) for name, reason in reasons.items() if reason]


def _describe_difference(actual: nn.Module | None, expected: nn.Module | None) -> str | None:
    if actual is None:
        return f"it is missing, and a {type(expected).__name__} is expected"
    if expected is None:
        return f"it is an additional {type(actual).__name__}"
    if not isinstance(actual, type(expected)):
        return f"it is a {type(actual).__name__}, and a {type(expected).__name__} is expected"
    if not is_unmodified_instance(actual, type(expected)):
        return f"this {type(actual).__name__} overrides methods of {type(expected).__name__}"
    actual_shapes, expected_shapes = map(_get_tensor_shapes, (actual, expected))
    if actual_shapes != expected_shapes:
        return f"its tensors are {actual_shapes}, and {expected_shapes} is expected"
    return None


def _get_tensor_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return {name: tuple(tensor.shape) for name, tensor in tensors}


def _compare_outputs(original: nn.Module, rebuilt: nn.Module) -> None:
    """Compare every module's output on one image. Hooks, strides and the like are not in the state dict."""
    image = torch.rand(3, PROBE_HEIGHT, PROBE_WIDTH, generator=torch.Generator().manual_seed(0))
    rebuilt_samples = _sample_module_outputs(rebuilt, image)
    # Modules are in order of completion, so the first difference is the cause of the others.
    for name, samples in _sample_module_outputs(original, image).items():
        try:
            torch.testing.assert_close(
                samples, rebuilt_samples.get(name, []), rtol=OUTPUT_TOLERANCE, atol=OUTPUT_TOLERANCE
            )
        except AssertionError:
            module_type = type(original.get_submodule(name.removeprefix("detector").lstrip("."))).__name__
            raise _make_rebuild_error(
                name, f"this {module_type} has a hook or an argument that a model file does not store"
            ) from None


def _sample_module_outputs(detector: Any, image: Tensor) -> OutputSamples:
    """Run torchvision's own forward pass. This modifies `detector`."""
    samples: OutputSamples = {}

    def record_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        samples.setdefault(name, []).extend(_sample_tensors(output))

    for name, module in detector.named_modules(prefix="detector"):
        module.register_forward_hook(partial(record_output, name))
    build_adapter(detector).set_settings(PROBE_SETTINGS)
    detector.transform.min_size = (PROBE_HEIGHT,)
    detector.transform.max_size = PROBE_WIDTH
    detector.to(memory_format=torch.contiguous_format).eval()([image])
    return samples


def _sample_tensors(output: Any) -> list[Tensor]:
    """Return the shape and a copy of evenly spaced values for each tensor in a nested `output`."""
    if isinstance(output, ImageList):
        output = output.tensors
    if isinstance(output, Tensor):
        step = output.numel() // MAX_SAMPLED_VALUES | 1  # an even step could repeat one box coordinate
        return [torch.tensor(output.shape), output.flatten()[::step].clone()]
    if isinstance(output, Mapping):
        output = list(output.values())
    is_sequence = isinstance(output, list | tuple)
    return [sample for item in output for sample in _sample_tensors(item)] if is_sequence else []


def _make_rebuild_error(name: str, reason: str) -> UserError:
    return UserError(
        f"{name} can't be rebuilt from a model file: {reason}. semidet saves the detectors of torchvision's "
        "builders, and a FasterRCNN on resnet_fpn_backbone. If the change affects only training, load the "
        "state dict into such a detector and save that. eval, predict and suggest take this one as it is."
    )
