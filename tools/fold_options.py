"""The command line and the training call of the benchmarks that train on each fold of a dataset."""

import argparse
import json
from pathlib import Path
from typing import Any

import semidet
from semidet.config.parsing import parse_overrides


def build_fold_parser(description: str | None, minutes: float = 5) -> argparse.ArgumentParser:
    """Return a parser of the shared arguments. `minutes` is the default of --minutes."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--folds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=minutes)
    parser.add_argument("--steps", type=int, help="overrides --minutes")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def build_training_settings(options: argparse.Namespace, **settings: Any) -> dict[str, Any]:
    """Return the budget, the seed and `settings`, which the `KEY=VALUE` arguments in `options` override."""
    budget = {"steps": options.steps} if options.steps else {"minutes": options.minutes}
    defaults = {"seed": options.seed, "baseline": False}
    return budget | defaults | settings | parse_overrides(options.settings)


def train_or_load_summary(
    options: argparse.Namespace, labels_path: Path, use_unlabeled: bool, run_directory: Path, **settings: Any
) -> dict:
    """Return the summary of the run in `run_directory`, after training it unless it has finished.

    The `KEY=VALUE` arguments in `options` override `settings`.
    """
    summary_path = run_directory / "summary.json"
    if not summary_path.exists():
        semidet.train(
            labels_path,
            options.data / "images/train" if use_unlabeled else None,
            options.data / "val.json",
            options.data / "images",
            out=run_directory,
            **build_training_settings(options, **settings),
        )
    return json.loads(summary_path.read_text("utf-8"))
