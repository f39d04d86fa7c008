import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d

from semidet import TeacherStudent, UserError
from semidet.augment import View, ViewPair
from semidet.modeling.crop_encoder import extract_crops
from semidet.semisup.box_voting import PseudoBoxes
from semidet.semisup.crop_classifier import CropClassifier
from semidet.semisup.online_crop_classifier import MARGIN_SAMPLE_SIZE, OnlineCropClassifier
from tests.support import build_tiny_detector

BOX = torch.tensor([[8.0, 8, 40, 40]])


def make_image(label):
    """Return an image of class 1 or 2. Each class is the horizontal flip of the other."""
    image = torch.randint(40, (3, 48, 48), dtype=torch.uint8)
    image[:, 8:40, 8:24] += 200
    return image if label == 1 else image.flip(2)


class PoolingEncoder:
    """Returns informative spatial features and random semantic features."""

    crop_count = 0

    def __call__(self, crops):
        self.crop_count += len(crops)
        return adaptive_avg_pool2d(crops, 4).flatten(1), torch.randn(len(crops), 500)


def build_online_classifier(encoder):
    labels = torch.tensor([1, 2, 2] * 12)
    crops = torch.cat([extract_crops(make_image(label), BOX) for label in labels])
    return OnlineCropClassifier(encoder, CropClassifier(encoder(crops), labels, torch.arange(36), 2))


def refine_box(online_classifier, pair, boxes=BOX, teacher_score=0.9):
    """Return the refined label and score of one box that the teacher assigns to class 2."""
    ones = torch.ones(1, 1)
    probabilities = torch.tensor([[[1 - teacher_score, teacher_score]]])
    pseudo_boxes = PseudoBoxes(
        ones.bool(), boxes[None], ones, ones, 2 * ones.long(), teacher_score * ones, probabilities
    )
    refined = online_classifier.refine_labels(pseudo_boxes, [pair])
    return int(refined.labels), float(refined.scores)


def make_pair(image, is_flipped=False, image_id=None):
    hflip_matrix = torch.tensor([[-1.0, 0, 48], [0, 1, 0], [0, 0, 1]])
    view = View(image.flip(2), hflip_matrix) if is_flipped else View(image, torch.eye(3))
    return ViewPair(view, view, image_id)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_accurate_classifier_corrects_the_teacher_on_unflipped_crops(is_flipped):
    online = build_online_classifier(PoolingEncoder())
    assert online.classifier.accuracy == 1
    assert refine_box(online, make_pair(make_image(1), is_flipped)) == (1, pytest.approx(1, abs=0.01))


def test_uninformative_encoder_preserves_teacher_labels():
    online = build_online_classifier(lambda crops: torch.randn(2, len(crops), 500))
    assert online.classifier.skill < 0.1
    labels, scores = zip(*(refine_box(online, make_pair(make_image(1))) for _ in range(60)), strict=True)
    assert labels.count(2) > 55
    assert sum(scores) / 60 == pytest.approx(0.85, abs=0.1)


def test_box_is_encoded_once_until_it_moves():
    encoder = PoolingEncoder()
    online = build_online_classifier(encoder)
    encoder.crop_count = 0
    for is_flipped in (False, True):
        assert refine_box(online, make_pair(make_image(1), is_flipped, image_id="a"), BOX + 1)[0] == 1
    assert encoder.crop_count == 1
    refine_box(online, make_pair(make_image(1), image_id="a"), BOX / 2)
    assert encoder.crop_count == 2


def test_load_state_dict_replaces_the_cache():
    online = build_online_classifier(PoolingEncoder())
    refine_box(online, make_pair(make_image(1), image_id="a"))
    state = online.state_dict()
    refine_box(online, make_pair(make_image(1), image_id="b"))
    online.load_state_dict(state)
    assert [refine_box(online, make_pair(make_image(2), image_id=name))[0] for name in "ab"] == [1, 2]


@pytest.mark.parametrize(("initial_score", "later_score", "expected"), [(0.6, 1.0, 1), (1.0, 0.6, 0)])
def test_dominance_depends_only_on_initial_teacher_scores(initial_score, later_score, expected):
    online = build_online_classifier(PoolingEncoder())
    pair = make_pair(make_image(2), image_id="a")
    for score in [initial_score] * MARGIN_SAMPLE_SIZE + [later_score] * 2 * MARGIN_SAMPLE_SIZE:
        refine_box(online, pair, teacher_score=score)
    assert online.dominance == expected


def test_state_saved_with_a_crop_classifier_requires_one():
    online = build_online_classifier(PoolingEncoder())
    state = TeacherStudent(build_tiny_detector(num_classes=2), second_opinion=online).state_dict()
    with pytest.raises(UserError, match="saved with a crop classifier"):
        TeacherStudent(build_tiny_detector(num_classes=2)).load_state_dict(state)


def test_out_of_distribution_box_gets_zero_score():
    online = build_online_classifier(lambda crops: [PoolingEncoder()(crops)[0]] * 2)
    outlier = torch.zeros(3, 48, 48, dtype=torch.uint8)
    outlier[0, :12] = 255
    assert refine_box(online, make_pair(outlier))[1] == 0 < refine_box(online, make_pair(make_image(1)))[1]
