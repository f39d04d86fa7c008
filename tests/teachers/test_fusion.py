import torch
from torch.testing import assert_close

from semidet.structures.targets import Candidates
from semidet.teachers.fusion import TeacherPrediction, fuse_predictions, map_to_student_classes

BOX = [0, 0, 20, 20]
OVERLAPPING_BOX = [1, 0, 21, 20]
DISTANT_BOX = [50, 50, 70, 70]
CORNER_BOX = [90, 0, 99, 9]


def make_prediction(*candidates):
    """Each candidate is a box, its objectness and the probabilities of two classes."""
    boxes, objectness, probabilities = (
        torch.tensor([candidate[column] for candidate in candidates]).float() for column in range(3)
    )
    probabilities = probabilities.view(-1, 2)
    return TeacherPrediction(boxes.view(-1, 4), objectness * probabilities.amax(1), objectness, probabilities)


def test_classes_are_mapped_and_weak_candidates_stay_only_for_box_voting():
    boxes = torch.tensor([[BOX, OVERLAPPING_BOX, DISTANT_BOX, CORNER_BOX]]).float()
    objectness = torch.tensor([[1, 0.1, 0.1, 1]])
    probabilities = torch.tensor([[[0.6, 0.2, 0.2]] * 3 + [[0.05, 0.9, 0.05]]])
    scores = objectness * probabilities.amax(2)
    candidates = Candidates(boxes, probabilities.argmax(2) + 1, scores, objectness, probabilities)
    assert_close(
        map_to_student_classes(candidates, torch.tensor([2, 0]), min_objectness=0.2),
        make_prediction((BOX, 0.8, [0.25, 0.75]), (OVERLAPPING_BOX, 0.08, [0.25, 0.75])),
    )


def test_fusion_averages_class_scores_and_counts_a_miss_as_zero():
    first = make_prediction((BOX, 1.0, [0.8, 0.2]), (DISTANT_BOX, 0.9, [1, 0]), (CORNER_BOX, 0.3, [1, 0]))
    second = make_prediction((OVERLAPPING_BOX, 0.6, [0, 1]))
    assert_close(
        fuse_predictions([first, second], torch.ones(2, 2, dtype=torch.bool), min_objectness=0.2),
        make_prediction(
            (BOX, 0.8, [0.5, 0.5]), (DISTANT_BOX, 0.45, [1, 0]), (OVERLAPPING_BOX, 0.48, [0.5, 0.5])
        ),
    )


def test_teacher_does_not_affect_a_class_that_it_lacks():
    class_masks = torch.tensor([[True, True], [True, False]])
    prediction = make_prediction((BOX, 0.9, [0, 1]))
    empty = make_prediction()
    assert_close(fuse_predictions([prediction, empty], class_masks, min_objectness=0.2), prediction)
    assert not len(fuse_predictions([empty, empty], class_masks, min_objectness=0.2).boxes)
