"""Time one implementation on one workload. Each runs in a separate process, to isolate its peak memory."""

import resource
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from semidet.utils.device import select_device
from tools.speed.implementations import IMPLEMENTATIONS
from tools.speed.syncs import SyncCounter
from tools.speed.workloads import WORKLOADS, make_detector, make_images

WARMUP_STEPS = 3


@register_flop_formula(torch.ops.mkldnn._linear_pointwise)
def _count_linear_flops(rows: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * rows[0] * weight.numel()


def measure_implementation(name: str, workload_name: str, device: str, precision: str, steps: int) -> dict:
    workload = WORKLOADS[workload_name]
    device_config = select_device(device, precision)
    images, targets = make_images(workload, workload.labeled + workload.unlabeled)
    unlabeled = images[workload.labeled :]
    images, targets = images[: workload.labeled], targets[: workload.labeled]
    detector, threshold = make_detector(workload, unlabeled, device_config.device)
    implementation = IMPLEMENTATIONS[name](detector, threshold, device_config.autocast())
    pseudo_boxes = []

    def step() -> None:
        pseudo_boxes.append(implementation.train_step(*implementation.make_views(images, targets, unlabeled)))

    result = {
        "step": _time_calls(step, steps, device_config.device),
        "predict": _time_calls(lambda: implementation.predict(unlabeled), steps, device_config.device),
        "peak_mib": _get_peak_mib(device_config.device),
        "pseudo_boxes": float(sum(pseudo_boxes) / len(pseudo_boxes)),
        "megapixels": len(images + unlabeled) * workload.width * workload.height / 1e6,
        "conv_gflops": _measure_conv_gflops(device_config.device, precision),
    }
    if name == "semidet":
        with FlopCounterMode(display=False) as counter:
            step()
        result["step_gflop"] = counter.get_total_flops() / 1e9
    return result


def count_syncs(name: str, workload_name: str, copies: int = 1) -> int:
    """Count the synchronizing calls in the second `train_step`, with the batch repeated `copies` times."""
    workload = WORKLOADS[workload_name]
    device_config = select_device("cpu", "float32")
    images, targets = make_images(workload, workload.labeled)
    unlabeled = make_images(workload, workload.unlabeled)[0]
    implementation = IMPLEMENTATIONS[name](
        *make_detector(workload, unlabeled, device_config.device), device_config.autocast()
    )
    # The first step also initializes the teacher.
    implementation.train_step(*implementation.make_views(images[:1], targets[:1], unlabeled[:1]))
    views = implementation.make_views(images * copies, targets * copies, unlabeled * copies)
    return SyncCounter().count(lambda: implementation.train_step(*views))


def _time_calls(function: Callable[[], object], repeats: int, device: torch.device) -> list[float]:
    seconds = []
    for _ in range(WARMUP_STEPS + repeats):
        start_time = time.perf_counter()
        function()
        getattr(torch, device.type).synchronize()
        seconds.append(time.perf_counter() - start_time)
    return seconds[WARMUP_STEPS:]


def _get_peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _measure_conv_gflops(device: torch.device, precision: str) -> float:
    """Return the GFLOP/s of one large 3 x 3 convolution, which approximates the device's peak."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    features, weight = (
        torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)
        for shape in ((4, 256, 64, 64), (256, 256, 3, 3))
    )
    seconds = median(_time_calls(lambda: torch.conv2d(features, weight, padding=1), 5, device))
    return 2 * features[:, 0].numel() * weight.numel() / seconds / 1e9
