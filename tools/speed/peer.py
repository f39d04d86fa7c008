"""Time another tool's training command on a workload."""

import json
import shlex
import subprocess

from tools.speed.workloads import Workload


def measure_peer(command: str, workload: Workload, steps: int) -> dict:
    """Run `command`, which must take the options below, omit its first step and print `RESULT {json}`."""
    options = {
        "--backbone": [workload.backbone],
        "--size": [workload.width],
        "--short-range": [workload.height] * 2,
        "--batch-labeled": [workload.labeled],
        "--batch-unlabeled": [workload.unlabeled],
        "--rois": [workload.rois],
        "--proposals": [workload.proposals],
        "--iters": [steps + 1],
    }
    arguments = [str(argument) for name, values in options.items() for argument in (name, *values)]
    process = subprocess.run(
        [*shlex.split(command), *arguments], stdout=subprocess.PIPE, text=True, check=True
    )
    result = json.loads(process.stdout.splitlines()[-1].removeprefix("RESULT"))
    return {
        "step": [result["median_s_per_iter"]],
        "peak_mib": result["peak_rss_mib"],
        "megapixels": result["student_mpix_per_iter"],
    }
