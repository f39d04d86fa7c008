"""Measure how much of the AP gap between a few labels and all labels the unlabeled images close.

    python -m tools.benchmark_accuracy DATA --out runs/accuracy

DATA holds `labeled-K.json` for each fold K, `train.json` (all labels), `val.json`, and `images/`, whose
`train` directory has the unlabeled images. Finished runs in --out are reused.
docs/benchmarks.md has the results.
"""

import math

from tools.fold_options import build_fold_parser, train_or_load_summary


def main(arguments: list[str] | None = None) -> None:
    parser = build_fold_parser(__doc__)
    parser.add_argument(
        "--arms", nargs="+", choices=["labels", "pool", "all"], default=["labels", "pool", "all"]
    )
    options = parser.parse_intermixed_args(arguments)

    def evaluate_arm(arm: str, fold: int) -> float:
        """Return AP in points, or NaN if --arms excludes `arm`."""
        if arm not in options.arms:
            return math.nan
        name, labels = ("all", "train.json") if arm == "all" else (f"{arm}-{fold}", f"labeled-{fold}.json")
        run_directory = options.out / options.data.name / f"{name}-seed{options.seed}"
        return (
            100
            * train_or_load_summary(options, options.data / labels, arm == "pool", run_directory)["val"]["AP"]
        )

    print("| Fold | Labels only | With unlabeled | All labels | Gap closed |\n|---|---|---|---|---|")
    for fold in options.folds:
        baseline_ap, semi_ap, oracle_ap = (evaluate_arm(arm, fold) for arm in ("labels", "pool", "all"))
        gap_closed = (
            f"{(semi_ap - baseline_ap) / (oracle_ap - baseline_ap):.0%}" if oracle_ap > baseline_ap else "-"
        )
        print(f"| {fold} | {baseline_ap:.1f} | {semi_ap:.1f} | {oracle_ap:.1f} | {gap_closed} |", flush=True)


if __name__ == "__main__":
    main()
