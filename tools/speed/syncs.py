"""Count, on any device, the calls that would make the host wait for a GPU."""

from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from semidet.ops import dispatch

HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
DYNAMIC_SHAPE_OPS = {"nonzero", "unique", "unique_consecutive", "masked_select", "repeat_interleave", "nms"}


class SyncCounter(TorchFunctionMode):
    """Selects the GPU code paths and treats every tensor as a GPU tensor, so the count is an upper bound."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def count(self, function) -> int:
        with mock.patch.object(dispatch, "is_cpu", lambda tensor: False), self:
            function()
        return self.calls.total()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name in HOST_READS | DYNAMIC_SHAPE_OPS or (name == "where" and len(args) == 1):
            self.calls[name] += 1
        elif name in ("__getitem__", "__setitem__") and _contains_mask(args[1]):
            self.calls["masked index"] += 1
        elif name in ("tensor", "as_tensor") and "device" in kwargs and not isinstance(args[0], Tensor):
            self.calls["blocking upload"] += 1
        return function(*args, **kwargs)


def _contains_mask(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)
