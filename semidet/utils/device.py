"""Selection of the device and the floating-point precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from semidet.errors import UserError, is_out_of_memory

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "bf16", "float16", "float32"]


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    precision: Literal["bf16", "float16", "float32"]

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "float16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "float32")

    @property
    def memory_gb(self) -> float | None:
        """The total memory of a CUDA device in GiB, or None for any other device."""
        is_cuda = self.device.type == "cuda"
        return torch.cuda.get_device_properties(self.device).total_memory / 2**30 if is_cuda else None


def select_device(device: str = "auto", precision: Precision = "auto") -> DeviceConfig:
    """Resolve "auto" in `device` and `precision`.

    Raises:
        UserError: If `device` is not available.
    """
    available = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    available_names = [name for name, is_available in available.items() if is_available]
    if device not in ("auto", *available_names):
        raise UserError(
            f"device={device} is not available here. Use auto, or one of: {', '.join(available_names)}."
        )
    device = available_names[0] if device == "auto" else device
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "float32"
    return DeviceConfig(torch.device(device), precision)


@contextmanager
def translate_out_of_memory_error(message: str) -> Iterator[None]:
    """Convert an out-of-memory error on any device into a UserError with `message`."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError) and not is_out_of_memory(error):
            raise
        raise UserError(message) from error


def has_bf16(device: str) -> bool:
    """Return whether `device` has native bf16 instructions. Emulated bf16 is slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
