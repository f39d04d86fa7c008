import pytest
import torch

from semidet import UserError
from semidet.utils.device import select_device


@pytest.mark.parametrize(("has_instructions", "expected"), [(True, "bf16"), (False, "float32")])
def test_cpu_uses_bf16_only_with_native_instructions(monkeypatch, has_instructions, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    assert select_device("cpu").precision == expected


def test_unavailable_device_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="device=cuda is not available"):
        select_device("cuda")
