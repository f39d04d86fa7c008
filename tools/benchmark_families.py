"""Measure each compact family's AP with and without unlabeled images, and its step time against torchvision.

    python -m tools.benchmark_families DATA --out runs/families

DATA holds `labeled-K.json` for the fold K, `val.json`, and `images/`, whose `train` directory has the
unlabeled images. Finished runs in --out are reused. Steps are timed on the model that each run saved.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch

from semidet.config.build_detector import make_trainable
from semidet.config.train_config import load_config
from semidet.data import load_image, prepare_training_data
from semidet.deploy import load_model
from semidet.modeling import build_detector
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.utils.device import select_device
from tools.fold_options import build_fold_parser, train_or_load_summary
from tools.speed.implementations import IMPLEMENTATIONS

COMPACT_MODELS = [name for name, model in MODEL_ZOO.items() if model.coco_spec is None]
SCORE_THRESHOLD = 0.5
WARMUP_STEPS = 2


def time_steps(run_directory: Path, precision: str, steps: int) -> dict[str, float]:
    """Return each implementation's median step time in seconds, interleaved on the same views."""
    config = load_config(run_directory / "config.yaml", {})
    saved = load_model(run_directory)
    device_config = select_device(config.device, precision)
    data = prepare_training_data(config.labeled, config.unlabeled, config.val, config.images, config)
    implementations = {}
    for name, implementation in IMPLEMENTATIONS.items():
        # With this score floor, torchvision's teacher runs no NMS on boxes below the threshold.
        detector = build_detector(saved.spec.model_copy(update={"score_floor": SCORE_THRESHOLD}))
        detector.load_state_dict(saved.detector.state_dict())
        make_trainable(detector, config)
        implementations[name] = implementation(
            detector.to(device_config.device), SCORE_THRESHOLD, device_config.autocast()
        )
    labeled, unlabeled = data.labeled[: config.batch_size], data.unlabeled[: config.batch_size]
    views = implementations["semidet"].make_views(
        [load_image(record)[0] for record in labeled],
        [{"boxes": record.boxes.copy(), "labels": record.labels.copy()} for record in labeled],
        [load_image(record)[0] for record in unlabeled],
    )
    seconds: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(WARMUP_STEPS + steps):
        for name, implementation in implementations.items():
            start_time = time.perf_counter()
            implementation.train_step(*views)
            getattr(torch, device_config.device.type).synchronize()
            seconds[name].append(time.perf_counter() - start_time)
    return {name: median(durations[WARMUP_STEPS:]) for name, durations in seconds.items()}


def benchmark_model(options: argparse.Namespace, model: str, fold: int) -> str:
    labels = options.data / f"labeled-{fold}.json"
    run_directory = options.out / f"{model}-fold{fold}"
    summary = train_or_load_summary(options, labels, True, run_directory, model=model, baseline=True)
    cells = [model, str(fold), *(f"{100 * summary[arm]['AP']:.1f}" for arm in ("baseline", "semi"))]
    gain, low, high = (100 * summary["gain"][key] for key in ("AP", "low", "high"))
    cells.append(f"{gain:+.1f} ({low:+.1f} to {high:+.1f})")
    for precision in options.precisions:
        seconds = time_steps(run_directory, precision, options.timed_steps)
        cells.append(f"{1000 * seconds['semidet']:.0f} / {1000 * seconds['plain']:.0f}")
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = build_fold_parser(__doc__, minutes=10)  # The total of a family's two arms.
    parser.add_argument("--models", nargs="+", choices=MODEL_ZOO, default=COMPACT_MODELS, metavar="MODEL")
    parser.add_argument("--precisions", nargs="*", choices=["float32", "bf16"], default=["float32", "bf16"])
    parser.add_argument("--timed-steps", type=int, default=20)
    options = parser.parse_intermixed_args(arguments)
    header = ["Model", "Fold", "Labels only", "With unlabeled", "Gain"]
    header += [f"ms per step in {precision}: semidet / torchvision" for precision in options.precisions]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for model in options.models:
        for fold in options.folds:
            print(benchmark_model(options, model, fold), flush=True)


if __name__ == "__main__":
    main()
