"""The files, earlier runs and variables that the documentation's samples assume."""

import json
import shutil
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models import resnet18

import semidet
from semidet.api import demo, suggest
from semidet.config.parsing import validate_settings
from semidet.config.train_config import TrainConfig
from semidet.data.synthetic import SHAPES, write_labeled_scenes, write_unlabeled_scenes
from semidet.engine.budget import Budget
from semidet.experiments import training_run
from semidet.modeling.patch_encoder import PatchEncoder
from semidet.modeling.timm_backbone import get_normalization
from semidet.teachers.offline.foundation_models import CachedCropEncoder, FoundationModels
from tests.data.samples import write_video
from tests.docs.pages import ROOT
from tests.support import TINY, build_tiny_detector, make_random_batch
from tests.teachers.offline.tiny_models import build_tiny_crop_encoder, use_tiny_foundation_models

# These settings disable downloads, worker processes and monitoring.
FAST_SETTINGS = TINY | {"second_opinion": "none", "devices": 1, "looks": 0}


def patch_training(patch):
    """Reduce every run to four steps of a tiny model, after validating the settings that this replaces."""

    def override_settings(settings):
        requested = {key: settings[key] for key in FAST_SETTINGS if settings.get(key) is not None}
        validate_settings(TrainConfig, requested)
        if "." in requested.get("backbone", ""):
            get_normalization(requested["backbone"])
        overrides = {
            key: FAST_SETTINGS[key] for key in requested if not str(requested[key]).startswith("compact")
        }
        if "student" in settings:
            overrides["student"] = override_settings(settings["student"])
        return settings | overrides

    def wrap_function(function):
        return lambda *sources, **settings: function(*sources, **FAST_SETTINGS | override_settings(settings))

    for name in ("train", "crossval"):
        patch.setattr(semidet, name, wrap_function(getattr(semidet, name)))
    patch.setattr(semidet, "autolabel", partial(semidet.autolabel, **TINY))
    use_tiny_foundation_models(
        patch, FoundationModels(CachedCropEncoder(build_tiny_crop_encoder()), None, None)
    )
    patch.setattr(suggest, "load_patch_encoder", lambda _: PatchEncoder(resnet18().state_dict()))
    patch.setattr(training_run, "compute_initial_budget", lambda *_: Budget(steps=4))
    for name in ("UNLABELED_IMAGE_COUNT", "VALIDATION_IMAGE_COUNT"):
        patch.setattr(demo, name, demo.VISUALIZED_IMAGE_COUNT)


def write_files(root):
    rng = np.random.default_rng(0)
    for name, count in {"labels": 24, "more": 6, "val": 6, "export/set": 6}.items():
        write_labeled_scenes(root / name, count, rng)
    for name, count in {"frames": 6, "photos": 2, "stills": 6}.items():
        write_unlabeled_scenes(root / name, count, rng)
    stills = [Image.open(path).convert("RGB") for path in sorted((root / "stills").iterdir())]
    stills[0].save(root / "photo.jpg")
    for name in ("clip.mp4", "long.mp4"):
        write_video(root / name, [np.array(still) for still in stills], codec="mp4v")
    boxes = json.loads((root / "val.json").read_text())["annotations"]
    (root / "results.json").write_text(json.dumps([box | {"score": 0.9} for box in boxes]))
    (root / "job.yaml").write_text("labeled: labels.json\nunlabeled: frames\n")
    shutil.copytree(ROOT / "configs", root / "configs")
    run = semidet.train(root / "labels.json", val=root / "val.json", out=root / "runs/a")
    shutil.copytree(run.path, root / "runs/large")


def build_variables():
    images, targets = make_random_batch()
    unlabeled_images = [torch.rand(3, 64, 96)]
    detector = build_tiny_detector(num_classes=len(SHAPES))
    return {
        "semidet": semidet,
        "detector": detector,
        "optimizer": torch.optim.SGD(detector.parameters(), lr=1e-3),
        "batches": [(images, targets, unlabeled_images)] * 4,
        "frame": unlabeled_images[0],
        "image": images[0],
        "target": targets[0],
        "held_out_images": images,
        "held_out_targets": targets,
        "classifier": nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10)),
        "inputs": torch.rand(4, 3, 8, 8),
        "labels": torch.arange(4),
        "unlabeled": torch.rand(6, 3, 8, 8),
    }
