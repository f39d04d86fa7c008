"""Time `semidet.predict` against a loop on stock torchvision, from the files to a JSON file of boxes.

    python -m tools.benchmark_predict MODEL SOURCE [--data val.json --images DIR]

SOURCE is a directory of images or a video. Both sides use the same weights and float32, and take turns.
With --data, both are also scored on those labels.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest import mock

import cv2
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

import semidet
from semidet.data import load_validation_records
from semidet.deploy import SavedModel
from semidet.engine.model_loading import load_run_model
from semidet.evaluation import evaluate_detections
from semidet.structures.detections import Detections


def read_image(path: Path | str) -> Tensor:
    with Image.open(path) as image:
        return pil_to_tensor(image.convert("RGB"))


def read_images(source: Path) -> Iterator[Tensor]:
    """Yield the (3, H, W) uint8 images of a directory, or the frames of a video."""
    if source.is_dir():
        yield from map(read_image, sorted(source.iterdir()))
        return
    capture = cv2.VideoCapture(source)
    while (frame := capture.read()[1]) is not None:
        yield torch.from_numpy(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)).permute(2, 0, 1)


@torch.inference_mode()
def detect_with_torchvision(model: SavedModel, image: Tensor) -> dict[str, Tensor]:
    return model.detector.eval()([image / 255])[0]


def predict_with_torchvision(model_path: Path, source: Path, output_path: Path) -> int:
    """Write the boxes above the model's threshold, and return the image count."""
    model = load_run_model(model_path)
    thresholds = torch.tensor(model.thresholds.get_per_class(model.classes))
    results = []
    for image in read_images(source):
        output = detect_with_torchvision(model, image)
        keep_mask = output["scores"] >= thresholds[output["labels"] - 1]
        results.append({name: values[keep_mask].tolist() for name, values in output.items()})
    output_path.write_text(json.dumps(results))
    return len(results)


def predict_with_semidet(model_path: Path, source: Path, output_path: Path) -> int:
    with mock.patch("semidet.utils.device.has_bf16", return_value=False):
        return semidet.predict(model_path, source, out=output_path, device="cpu").images


def print_accuracy(options: argparse.Namespace) -> None:
    model = load_run_model(options.model)
    records = load_validation_records(options.data, options.images, model.classes)
    outputs = (detect_with_torchvision(model, read_image(path)) for path in records.paths)
    predictions = {
        "torchvision": [
            Detections(*(output[key].numpy() for key in ("boxes", "scores", "labels")), model.classes)
            for output in outputs
        ],
        "semidet": list(semidet.load(options.model, "cpu").detect(records)),
    }
    for name, detections in predictions.items():
        print(f"{name}: {100 * evaluate_detections(records, detections).scores['AP']:.2f} mAP")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    implementations = {"torchvision": predict_with_torchvision, "semidet": predict_with_semidet}
    milliseconds: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(options.rounds):
        for name, predict in implementations.items():
            with tempfile.TemporaryDirectory() as directory:
                start = time.process_time()
                image_count = predict(options.model, options.source, Path(directory) / "boxes.json")
                milliseconds[name].append(1000 * (time.process_time() - start) / image_count)
    for name, values in milliseconds.items():
        speedup = median(milliseconds["torchvision"]) / median(values)
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"{name}: {median(values):.1f} CPU ms per image ({spread}), {speedup:.2f}x")
    if options.data:
        print_accuracy(options)


if __name__ == "__main__":
    main()
