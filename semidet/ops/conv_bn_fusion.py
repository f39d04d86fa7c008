"""Conv-BN fusion: each frozen BatchNorm is folded into the preceding convolution.

The fusion runs in a cached shallow copy of the module tree, so the original modules are never modified. It is
part of the autograd graph, so gradients and weights stay torchvision's. The same copy holds the fused FPN and
the Winograd convolutions.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOSClassificationHead, FCOSHead, FCOSRegressionHead
from torchvision.models.detection.retinanet import (
    RetinaNetClassificationHead,
    RetinaNetHead,
    RetinaNetRegressionHead,
)
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.mobilenetv3 import InvertedResidual
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d

from semidet.ops.dispatch import is_unmodified_instance, is_unmodified_module
from semidet.ops.fpn import FusedFPN, should_fuse_fpn
from semidet.ops.winograd import WinogradConv2d, supports_winograd

# Modules that feed a convolution's output to the next child, and to nothing else.
SEQUENTIAL_TYPES = (nn.Sequential, BasicBlock, Bottleneck, IntermediateLayerGetter)
# Other modules whose `forward` calls their children, and modifies no attribute.
CONTAINER_TYPES = (
    BackboneWithFPN,
    FeaturePyramidNetwork,
    InvertedResidual,
    nn.ModuleList,
    RPNHead,
    RetinaNetHead,
    RetinaNetClassificationHead,
    RetinaNetRegressionHead,
    FCOSHead,
    FCOSClassificationHead,
    FCOSRegressionHead,
)

HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_fused_modules: weakref.WeakKeyDictionary[nn.Module, tuple[list, nn.Module]] = weakref.WeakKeyDictionary()


def fuse_conv_bn(root: nn.Module) -> nn.Module:
    """Return a module that computes the same function as `root`, from its current weights, with fusion.

    The result is cached until a module in `root` is replaced, or changes its mode, attributes or hooks.
    """
    # A compiler fuses by itself, and cannot trace the cache.
    if torch.compiler.is_compiling() or not _is_unmodified_any(root, SEQUENTIAL_TYPES + CONTAINER_TYPES):
        return root
    cache_key = [_compute_cache_key(module) for module in root.modules()]
    entry = _fused_modules.get(root)
    if entry is None or entry[0] != cache_key:
        entry = _fused_modules[root] = cache_key, FusedModule(root)
    return entry[1]


class FusedModule(nn.Module):
    """A copy of the containers in `root` that shares all other modules, with each conv-BN pair replaced."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.fused_convs: list[FusedConv] = []
        # Holds the `scales` and `shifts` of the forward pass that the current thread is running.
        self._thread_state = threading.local()
        self.root = self._copy_with_fusion(root)

    def forward(self, inputs: Any) -> Any:
        if not self.fused_convs:
            return self.root(inputs)
        state = self._thread_state
        state.scales, state.shifts = _compute_scales_and_shifts(self.fused_convs)
        try:
            return self.root(inputs)
        finally:
            state.scales = state.shifts = None  # They reference the autograd graph.

    def _copy_with_fusion(self, module: Any) -> Any:
        if supports_winograd(module):
            return WinogradConv2d(module)
        if not _is_unmodified_any(module, SEQUENTIAL_TYPES + CONTAINER_TYPES):
            return module
        children = {name: self._copy_with_fusion(child) for name, child in module._modules.items()}
        if _is_unmodified_any(module, SEQUENTIAL_TYPES):
            returned_names = module.return_layers if isinstance(module, IntermediateLayerGetter) else ()
            for (conv_name, conv), (norm_name, norm) in pairwise(module._modules.items()):
                if isinstance(conv, nn.Conv2d) and conv_name not in returned_names and _can_fuse(conv, norm):
                    children[conv_name] = FusedConv(
                        children[conv_name], norm, self._thread_state, len(self.fused_convs)
                    )
                    children[norm_name] = nn.Identity()
                    self.fused_convs.append(children[conv_name])
        if isinstance(module, BackboneWithFPN) and should_fuse_fpn(module.fpn):
            children["fpn"] = FusedFPN(children["fpn"])
        return _copy_container(module, children)


class FusedConv(nn.Module):
    """Computes `norm(conv(features))` with the scale and the shift at `index` in `thread_state`."""

    def __init__(
        self, conv: nn.Conv2d, norm: FrozenBatchNorm2d, thread_state: threading.local, index: int
    ) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm
        self._thread_state = thread_state
        self._index = index

    def forward(self, features: Tensor) -> Tensor:
        weight = self.conv.weight * self._thread_state.scales[self._index].view(-1, 1, 1, 1)
        return self.conv._conv_forward(features, weight, self._thread_state.shifts[self._index])


def _compute_cache_key(module: nn.Module) -> tuple:
    attributes = vars(module)
    return (
        type(module),
        *map(id, attributes.values()),
        *map(id, module._modules.values()),
        *[hook_id for name in HOOK_ATTRIBUTES for hook_id in attributes[name]],
    )


def _copy_container(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    """Return a shallow copy of `module` with other `children`. Its hooks still receive `module`."""
    container = object.__new__(type(module))
    vars(container).update(vars(module), _modules=children)
    for name in HOOK_ATTRIBUTES:
        hooks = vars(module)[name]
        vars(container)[name] = type(hooks)(
            (hook_id, partial(_call_hook, hook, weakref.ref(module))) for hook_id, hook in hooks.items()
        )
    return container


def _call_hook(hook: Callable, module_reference: weakref.ref, container: nn.Module, *args: Any) -> Any:
    return hook(module_reference(), *args)


def _is_unmodified_any(module: nn.Module, classes: tuple[type, ...]) -> bool:
    return isinstance(module, classes) and any(is_unmodified_instance(module, cls) for cls in classes)


def _can_fuse(conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> bool:
    is_frozen = is_unmodified_module(norm, FrozenBatchNorm2d) or (
        is_unmodified_module(norm, nn.BatchNorm2d)
        and not norm.training
        and norm.affine
        and norm.track_running_stats
    )
    return is_frozen and is_unmodified_module(conv, nn.Conv2d)


def _compute_scales_and_shifts(fused_convs: list[FusedConv]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Return each pair's (C,) weight scale and (C,) bias, with a few kernels for all pairs."""
    pairs = [(fused.conv, fused.norm) for fused in fused_convs]
    norms = [norm for _, norm in pairs]
    variances = torch._foreach_add([norm.running_var for norm in norms], [norm.eps for norm in norms])
    scales = torch._foreach_mul(torch._foreach_rsqrt(variances), [norm.weight for norm in norms])
    means = [
        norm.running_mean if conv.bias is None else norm.running_mean - conv.bias for conv, norm in pairs
    ]
    return scales, torch._foreach_addcmul([norm.bias for norm in norms], means, scales, value=-1)
