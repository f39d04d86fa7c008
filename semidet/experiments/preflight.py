"""Check before the first step that a run fits in memory and on disk."""

import copy
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from semidet.config.resolve import ResolvedConfig
from semidet.errors import UserError
from semidet.ops.conv_bn_fusion import fuse_conv_bn
from semidet.utils.device import DeviceConfig

MODEL_COPIES_ON_DISK = 4  # The model file, and a checkpoint's student, teacher and optimizer state.
MAX_BYTES_PER_PIXEL = 10_000  # Far above any backbone's need, so that typical runs skip the measurement.
TRANSIENT_BYTES_PER_PIXEL = 40  # The inputs and a frozen stem's activations, which autograd does not save.
MAX_PROBE_IMAGE_SIDE = 320
MEMORY_HEADROOM_FACTOR = 3  # The heads, the gradients and other programs need memory too.
MEMINFO_PATH = Path("/proc/meminfo")
CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def check_disk_space(output_directory: Path, detector: nn.Module) -> None:
    """Raise `UserError` if the model and its checkpoint cannot fit. The first write may be minutes away."""
    required_bytes = MODEL_COPIES_ON_DISK * sum(parameter.nbytes for parameter in detector.parameters())
    free_bytes = shutil.disk_usage(output_directory).free
    if free_bytes < required_bytes:
        raise UserError(
            f"The disk of `out` {output_directory} has {free_bytes / 1e6:,.0f} MB free, and the run needs at "
            f"least {required_bytes / 1e6:,.0f} MB. Free some space, or choose a directory on another disk."
        )


def check_memory(config: ResolvedConfig, detector: Any, device_config: DeviceConfig) -> None:
    """Raise `UserError` if the backbone's activations for one batch exceed the machine's memory.

    Only a CPU run on Linux is checked: the kernel overcommits memory and then kills the process without a
    message, while allocations on GPUs and on Windows fail with an error.
    """
    if device_config.device.type != "cpu" or not MEMINFO_PATH.exists():
        return
    width, height = config.image_size
    pixel_count = config.batch_size * width * height
    total_bytes = _read_total_memory()
    if pixel_count * MAX_BYTES_PER_PIXEL <= total_bytes:
        return
    activation_bytes = _measure_activation_bytes_per_pixel(
        detector.backbone, config.image_size, device_config
    )
    required_bytes = pixel_count * (activation_bytes + TRANSIENT_BYTES_PER_PIXEL)
    if required_bytes > total_bytes:
        suggested_size = int(config.batch_size * total_bytes / required_bytes / MEMORY_HEADROOM_FACTOR)
        suggestion = f"batch_size={suggested_size} or " if suggested_size > 1 else ""
        raise UserError(
            f"batch_size={config.batch_size} at {width} x {height} needs about {required_bytes / 2**30:,.1f} "
            f"GiB of memory, and there are {total_bytes / 2**30:,.1f}. Set {suggestion}a smaller image_size."
        )


def _read_total_memory() -> int:
    """Return the bytes of RAM, capped by a container's limit, plus swap."""
    kilobytes = dict(line.split()[:2] for line in MEMINFO_PATH.read_text().splitlines())
    ram_bytes = 1024 * int(kilobytes["MemTotal:"])
    with suppress(OSError, ValueError):  # The file holds "max" if there is no limit.
        ram_bytes = min(ram_bytes, int(CGROUP_LIMIT_PATH.read_text()))
    return ram_bytes + 1024 * int(kilobytes["SwapTotal:"])


def _measure_activation_bytes_per_pixel(
    backbone: nn.Module, image_size: tuple[int, int], device_config: DeviceConfig
) -> float:
    """Return the bytes per input pixel that `backbone` saves for the backward pass."""
    width, height = (min(side, MAX_PROBE_IMAGE_SIDE) for side in image_size)
    # A copy in eval mode changes no BatchNorm statistics and draws no random numbers.
    backbone = copy.deepcopy(backbone).eval()

    def measure_saved_bytes(batch_size: int) -> int:
        saved_tensors: dict[int, Tensor] = {}
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved_tensors.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach()),
            lambda tensor: tensor,
        )
        with hooks, device_config.autocast():
            fuse_conv_bn(backbone)(torch.zeros(batch_size, 3, height, width))
        return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors.values())

    # The difference cancels the saved weights.
    return (measure_saved_bytes(2) - measure_saved_bytes(1)) / (width * height)
