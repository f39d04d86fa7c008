"""Write the example checkpoint of the current format version:

    python -m tests.experiments.example_checkpoint

It comes from a real run that is interrupted after burn-in. Its weights and images are set to constants so
that it compresses well. The test replaces its data summary with that of the test's own data.
"""

import lzma
import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from lightning_utilities import apply_to_collection
from torch import Tensor

import semidet
from semidet.data.synthetic import write_labeled_scenes, write_unlabeled_scenes
from semidet.engine.checkpoint import FORMAT_VERSION, read_checkpoint, write_checkpoint
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, before_step

RUN_SECONDS = 10_000.0  # The stored run time, which lets a test verify that the example was loaded.


def get_example_path(version):
    return Path(__file__).parent / f"saved/checkpoint-v{version}.pt.xz"


def fill_with_first_value(tensor):
    return tensor.fill_(tensor.flatten()[0].item())


def main(root):
    os.environ["SEMIDET_CACHE"] = str(root / "cache")
    rng = np.random.default_rng(0)
    write_unlabeled_scenes(root / "frames", 12, rng)
    labeled = write_labeled_scenes(root / "labeled", 12, rng)
    val = write_labeled_scenes(root / "val", 12, rng)
    with before_step("semi", 6, partial(signal.raise_signal, signal.SIGINT)), suppress(KeyboardInterrupt):
        semidet.train(
            labeled, root / "frames", val, root, **SHORT_RUN_SETTINGS, precision="float32", out=root / "run"
        )
    checkpoint_path = root / "run/checkpoint.pt"
    checkpoint = read_checkpoint(checkpoint_path)
    state = checkpoint["state"]
    state["metrics"]["seconds"] = RUN_SECONDS
    apply_to_collection(state["shared"], Tensor, fill_with_first_value)
    # The 3-D tensors are cached images.
    apply_to_collection(
        state["ranks"], Tensor, lambda tensor: tensor.ndim == 3 and fill_with_first_value(tensor)
    )
    write_checkpoint(checkpoint_path, checkpoint)
    get_example_path(FORMAT_VERSION).parent.mkdir(exist_ok=True)
    get_example_path(FORMAT_VERSION).write_bytes(lzma.compress(checkpoint_path.read_bytes()))


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory))
