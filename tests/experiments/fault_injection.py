"""Entry points for the subprocesses of test_multiprocess.py. Startup is slow, so each has several runs."""

import multiprocessing
import os
import signal
import sys
import time
from unittest import mock

import pytest
from torch import distributed

from semidet.cli import app
from semidet.experiments.training_run import _run_rank
from semidet.teachers.offline.foundation_models import CachedCropEncoder, FoundationModels
from tests.experiments.interrupts import before_step
from tests.teachers.offline.tiny_models import build_tiny_crop_encoder, enable_offline_labeler


def run_train_command(*arguments):
    app(["train", *arguments], standalone_mode=False)


def send_sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_during_write(root, *arguments):
    def truncate_and_kill(descriptor):
        if (size := os.fstat(descriptor).st_size) > 10**6:  # Only a checkpoint is this large.
            os.ftruncate(descriptor, size // 2)
            send_sigkill()

    with before_step("semi", 10, lambda: setattr(os, "fsync", truncate_and_kill)):
        run_train_command(f"--out={root}/killed", *arguments)


def run_with_offline_labeler(root, *arguments):
    """Train with a crop encoder on both nodes, and a box refiner that only the first node could load."""
    refiner = mock.sentinel.refiner if os.environ["RANK"] == "0" else None
    models = FoundationModels(CachedCropEncoder(build_tiny_crop_encoder()), None, refiner)
    with pytest.MonkeyPatch.context() as patch:
        enable_offline_labeler(patch, models)
        run_train_command(f"--out={root}/labeler", *arguments, "steps=4", "baseline=false")


def run_node_scenarios(root, *arguments):
    run_train_command(f"--out={root}/uninterrupted", *arguments)
    run_train_command(f"--out={root}/stopped", "--resume")
    run_with_offline_labeler(root, *arguments)
    with before_step("semi", 6, lambda: distributed.get_rank() == 1 and send_sigkill()):
        run_train_command(f"--out={root}/killed", *arguments)


def run_rank_and_terminate_parent(*arguments):
    def terminate_parent():
        if distributed.get_rank() == 1:
            handler = signal.getsignal(signal.SIGTERM)
            forwarded_signals = []
            signal.signal(signal.SIGTERM, lambda *args: forwarded_signals.append(handler(*args)))
            os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
            while not forwarded_signals:
                time.sleep(0.01)

    with before_step("semi", 6, terminate_parent):
        return _run_rank(*arguments)


if __name__ == "__main__":
    {"write": kill_during_write, "node": run_node_scenarios}[sys.argv[1]](*sys.argv[2:])
