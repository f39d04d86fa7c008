import numpy as np
import pytest
import torch
from torch.testing import assert_close

from semidet.inference.predictor import Predictor
from semidet.inference.pseudo_boxes import batch_pseudo_boxes, unbatch_pseudo_boxes
from semidet.modeling import build_adapter
from semidet.semisup.box_voting import apply_nms_and_box_voting
from semidet.structures.records import Classes
from semidet.utils.device import select_device
from tests.support import SPEC, build_tiny_detector

CLASSES = Classes(("a", "b", "c"), (1, 2, 3))


@pytest.fixture
def predictor():
    torch.manual_seed(0)
    return Predictor(
        build_tiny_detector().eval(), CLASSES, SPEC.get_resized_size, select_device("cpu", "float32")
    )


@pytest.fixture
def images():
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in ((128, 192), (50, 50), (128, 192))]


def test_detector_in_training_keeps_its_modes_and_the_random_state(predictor, images):
    def consume_random_number(*_):
        torch.rand(1)

    expected = list(predictor.detect(images))
    predictor.detector.train().backbone.eval()
    predictor.detector.backbone.register_forward_hook(consume_random_number)
    modes = [module.training for module in predictor.detector.modules()]
    rng_state = torch.get_rng_state()
    for detections, expected_detections in zip(predictor.detect(images), expected, strict=True):
        assert np.array_equal(detections.boxes, expected_detections.boxes)
        assert [module.training for module in predictor.detector.modules()] == modes
        assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_pseudo_boxes_are_box_voted_and_in_original_pixels(predictor, images):
    for original, (image, actual) in zip(images, predictor.predict_pseudo_boxes(images, 0.1), strict=True):
        assert image.original_size == original.shape[1::-1]
        tensor = torch.from_numpy(image.image).permute(2, 0, 1)
        candidates = build_adapter(predictor.detector).predict_candidates([tensor], 0.1)
        (expected,) = unbatch_pseudo_boxes(apply_nms_and_box_voting(candidates, 0.1))
        scale = original.shape[1] / image.image.shape[1]
        assert len(actual.boxes) and scale != 1
        assert_close(actual, expected._replace(boxes=expected.boxes * scale), atol=1e-3, rtol=0)


def test_min_objectness_admits_boxes_below_min_score(predictor, images):
    strict, lenient = (
        next(predictor.predict_pseudo_boxes(images, 1, min_objectness))[1] for min_objectness in (1, 0.05)
    )
    assert len(strict.boxes) == 0 < len(lenient.boxes)
    batch = batch_pseudo_boxes([strict, lenient])
    assert torch.equal(batch.labels > 0, batch.valid_mask)
    assert_close(unbatch_pseudo_boxes(batch), [strict, lenient])
