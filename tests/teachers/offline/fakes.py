"""Synthetic records, and fakes of the labeler's detector and parts whose accuracy a test controls."""

import numpy as np
import torch
from torch.nn.functional import one_hot
from torchvision.ops import box_iou

from semidet.data import load_image
from semidet.data.annotations.loading import load_validation_records
from semidet.data.synthetic import write_labeled_scenes
from semidet.inference.pseudo_boxes import ImagePseudoBoxes

JITTER_FRACTION = 0.1


def write_records(directory, image_count, seed=0):
    path = write_labeled_scenes(directory, image_count, np.random.default_rng(seed))
    return load_validation_records(path, directory.parent)


class JitteredPredictor:
    """Predicts the boxes of `ground_truth` with noisy coordinates, and nothing in any other image."""

    def __init__(self, ground_truth):
        self.classes = ground_truth.classes
        self._records = {record.path: record for record in ground_truth}

    def predict_pseudo_boxes(self, records, *thresholds):
        generator = torch.Generator().manual_seed(0)
        for path in records.paths:
            if (record := self._records.get(path)) is None:
                yield None, ImagePseudoBoxes.build_empty(len(self.classes))
                continue
            boxes = torch.from_numpy(record.boxes)
            sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
            noise = JITTER_FRACTION * sizes * (2 * torch.rand(boxes.shape, generator=generator) - 1)
            scores = torch.full((len(boxes),), 0.9)
            probabilities = one_hot(torch.from_numpy(record.labels) - 1, len(self.classes)).float()
            yield None, ImagePseudoBoxes(boxes + noise, scores, scores, probabilities, scores)


class OracleRefiner:
    """Replaces each box with the box of `ground_truth` that overlaps it most."""

    def __init__(self, ground_truth):
        self._boxes = {
            load_image(record)[0].tobytes(): torch.from_numpy(record.boxes) for record in ground_truth
        }

    def refine_boxes(self, images, boxes):
        true_boxes = [self._boxes[image.permute(1, 2, 0).numpy().tobytes()] for image in images]
        return [
            candidates[box_iou(prompts, candidates).argmax(1)]
            for prompts, candidates in zip(boxes, true_boxes, strict=True)
        ]


class RandomProposer:
    """Proposes confident boxes at random positions, and counts the images that it ran on."""

    def __init__(self):
        self.image_count = 0

    def propose_boxes(self, images):
        self.image_count += len(images)
        corners = 90 * torch.rand(len(images), 3, 2)
        return list(torch.cat([corners, corners + 30, torch.full((len(images), 3, 1), 0.99)], 2))
