"""Test six claims about semi-supervised classification on scikit-learn's digits.

Prints Markdown and saves one plot for each claim, for classification_study.md. Needs
`pip install -e '.[study]'`, and no network.
"""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

from tools.classification_claims.claims import CLAIMS
from tools.classification_claims.cost import format_cost_table
from tools.classification_claims.training import Settings


def main() -> None:
    claim_numbers = range(1, len(CLAIMS) + 1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--claims", type=int, nargs="+", choices=claim_numbers, default=claim_numbers)
    parser.add_argument("--seeds", type=int, default=20, help="number of seeds, at least 2")
    parser.add_argument("--first-seed", type=int, default=500)
    parser.add_argument("--steps", type=int, default=400, help="each run's compute, in FixMatch steps")
    parser.add_argument("--out", type=Path, default=Path("runs/classification-study"), help="for the plots")
    parser.add_argument("--cost", action="store_true", help="time the losses, instead of the study")
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < 1:
        parser.error("an interval needs at least 2 seeds and 1 step")

    torch.set_num_threads(1)  # The model is too small to gain from more.
    if args.cost:
        print(*format_cost_table(), sep="\n")
        return
    args.out.mkdir(parents=True, exist_ok=True)
    settings = Settings(range(args.first_seed, args.first_seed + args.seeds), args.steps)
    start = time.process_time()
    for number in args.claims:
        plot_name, claim = list(CLAIMS.items())[number - 1]
        figure = Figure(figsize=(7, 3.6), layout="constrained")
        figure.suptitle(str(claim.__doc__), fontsize="medium")
        print(f"### {claim.__doc__}\n", *claim(settings, figure.subplots()), "", sep="\n", flush=True)
        figure.savefig(args.out / f"losses-{plot_name}.png", dpi=90)
    print(f"{time.process_time() - start:.0f} s of CPU time. Plots are in {args.out}.")


if __name__ == "__main__":
    main()
