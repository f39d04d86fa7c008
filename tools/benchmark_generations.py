"""Compare iterated self-training with a single run of the same total time.

    python -m tools.benchmark_generations DATA... --out runs/generations

Each DATA has the layout of `tools.benchmark_accuracy`. Neither arm trains a baseline. The last generation is
compared, because the best one is selected on the validation set. Runs in --out are resumed or reused.
"""

import argparse
from pathlib import Path

import semidet
from semidet.config.parsing import parse_overrides
from semidet.data import compute_fingerprints, load_validation_records
from semidet.data.dedup.groups import find_similarity_groups
from semidet.deploy import load_model
from semidet.evaluation import gain
from semidet.inference.evaluator import evaluate_model
from semidet.utils.device import select_device


def benchmark_fold(options: argparse.Namespace, data: Path, fold: int) -> str:
    sources = [data / name for name in (f"labeled-{fold}.json", "images/train", "val.json", "images")]
    settings = parse_overrides(options.settings)
    steps = settings.pop("steps", None)
    generation_count = options.generations
    directory = options.out / f"{data.resolve().name}-fold{fold}"

    def train_arm(name: str, model_count: int, **arm_settings: object):
        budget = {"steps": steps // model_count} if steps else {"minutes": options.minutes}
        overrides = settings | budget | arm_settings
        return semidet.train(*sources, out=directory / name, resume=True, no_baseline=True, **overrides)

    single_run = train_arm("one", 1, student={})
    iterated_run = train_arm(
        f"{generation_count}-generations", generation_count, generations=generation_count
    )
    models = [
        load_model(path) for path in (iterated_run.path / f"generation-{generation_count}", single_run.path)
    ]
    val = load_validation_records(sources[2], sources[3], models[0].classes)
    device_config = select_device(settings.get("device", "auto"))
    difference = gain(
        *(evaluate_model(model, val, device_config) for model in models),
        find_similarity_groups(compute_fingerprints(val)[0]),
    )
    cells = [
        data.resolve().name,
        str(fold),
        f"{100 * single_run.summary['val']['AP']:.1f}",
        ", ".join(f"{100 * generation['AP']:.1f}" for generation in iterated_run.summary["generations"]),
        "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * difference[key] for key in ("AP", "low", "high"))),
        f"{single_run.summary['seconds']:.0f} / {iterated_run.summary['seconds']:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--folds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--generations", type=int, choices=range(2, 11), default=3, metavar="N")
    parser.add_argument("--minutes", type=float, default=15, help="for each arm")
    parser.add_argument(
        "--settings", nargs="+", default=[], metavar="KEY=VALUE", help="steps=N is each arm's total"
    )
    options = parser.parse_args(arguments)
    header = ["Set", "Fold", "One run", "Each generation", "Last minus one run", "Seconds: one / generations"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for data in options.data:
        for fold in options.folds:
            print(benchmark_fold(options, data, fold), flush=True)


if __name__ == "__main__":
    main()
