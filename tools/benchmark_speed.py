"""Time a semi-supervised step and a prediction against stock torchvision, and against a peer if given.

    python -m tools.benchmark_speed r18-256 r50-512 --peer "COMMAND"

docs/benchmarks.md has the method and the results.
"""

import argparse
import math
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

from semidet.utils.device import has_bf16
from tools.speed.measure import count_syncs, measure_implementation
from tools.speed.peer import measure_peer
from tools.speed.workloads import WORKLOADS

Results = dict[tuple[str, str], list[dict]]  # One result per round, by implementation and precision.


def run_benchmark(workload: str, options: argparse.Namespace) -> Results:
    """Interleave the implementations, so that drift in the machine's speed affects them equally."""
    precisions = ["bf16", "float32"] if has_bf16(options.device) else ["float32"]
    entries = [("semidet", precision) for precision in precisions]
    entries += [("plain", p) for p in precisions if p == "float32" or options.device != "cpu"]
    results: Results = defaultdict(list)
    for round_index in range(options.rounds):
        print(f"{workload}: round {round_index + 1} of {options.rounds}", file=sys.stderr)
        for name, precision in entries:
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                future = executor.submit(
                    measure_implementation, name, workload, options.device, precision, options.steps
                )
                results[name, precision].append(future.result())
        if options.peer:
            results["peer", "float32"].append(measure_peer(options.peer, WORKLOADS[workload], options.steps))
    return results


def print_report(workload: str, results: Results) -> None:
    def get_times(entry: tuple[str, str], task: str) -> list[float]:
        return [seconds for result in results[entry] for seconds in result.get(task, [])]

    def get_median(entry: tuple[str, str], key: str) -> float:
        return median(result[key] for result in results[entry])

    print(f"\n{workload}: median (min to max)")
    for entry, rounds in results.items():
        if not math.isclose(
            rounds[0]["megapixels"], get_median(("semidet", "float32"), "megapixels"), rel_tol=0.01
        ):
            sys.exit(f"{entry[0]} trained on {rounds[0]['megapixels']} megapixels per step, unlike semidet.")
        print(f"{' '.join(entry)}: peak {max(result['peak_mib'] for result in rounds):.0f} MiB")
        for task in ("step", "predict"):
            if durations := get_times(entry, task):
                references = [
                    other for other in results if entry[0] == "semidet" != other[0] and get_times(other, task)
                ]
                speedups = [
                    f", {median(get_times(r, task)) / median(durations):.2f}x {' '.join(r)}"
                    for r in references
                ]
                print(
                    f"  {task} {median(durations):.3f} s ({min(durations):.3f} to {max(durations):.3f})",
                    *speedups,
                    sep="",
                )
        if entry[0] == "semidet":
            rate = get_median(entry, "step_gflop") / median(get_times(entry, "step"))
            peak_rate = get_median(entry, "conv_gflops")
            print(f"  {rate:.0f} GFLOP/s, {rate / peak_rate:.0%} of one large convolution's {peak_rate:.0f}")
            print(f"  {get_median(entry, 'pseudo_boxes'):.1f} pseudo-boxes per image")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    parser.add_argument("--peer", help="a command to compare with; see tools/speed/peer.py")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed in each round")
    parser.add_argument("--syncs", action="store_true", help="count synchronizing calls and time nothing")
    options = parser.parse_args()
    for workload in options.workloads:
        if options.syncs:
            for name in ("semidet", "plain"):
                single_count, doubled_count = (count_syncs(name, workload, copies) for copies in (1, 2))
                print(
                    f"{workload}, {name}: {single_count} syncs per step; {doubled_count} with twice the batch"
                )
        else:
            print_report(workload, run_benchmark(workload, options))


if __name__ == "__main__":
    main()
