import io

import numpy as np
import pytest
import torch

import semidet
from semidet.augment import ViewPair
from semidet.semisup.box_voting import PseudoBoxes
from semidet.semisup.temporal_smoother import TemporalSmoother
from tests.support import TINY

NUM_CLASSES = 8


def make_noisy_probabilities(classes, rng):
    """Return confident, correct probabilities, except that a third of the rows favor an incorrect class."""
    rows = np.full((len(classes), NUM_CLASSES), 0.01)
    for row, class_index in zip(rows, classes, strict=True):
        row[class_index] = 1
        if rng.random() < 1 / 3:
            row[(class_index + rng.integers(1, NUM_CLASSES)) % NUM_CLASSES] = 2
    return torch.tensor(rows / rows.sum(1, keepdims=True)).float()


def refine_frame(smoother, time, probabilities, sequence="clip", is_out_of_distribution=False):
    ones, (scores, classes) = torch.ones(1, len(probabilities)), probabilities[None].max(2)
    boxes = torch.zeros(1, len(probabilities), 4)
    pseudo_boxes = PseudoBoxes(
        ones.bool(),
        boxes,
        ones,
        ones,
        classes + 1,
        scores * (not is_out_of_distribution),
        probabilities[None],
    )
    return smoother.refine_labels(pseudo_boxes, [ViewPair(None, None, time, sequence, time)])


def measure_accuracies(frames, smoother=None):
    """Return the accuracy on smoother frame's last object before and after smoothing.

    The frames are visited in random order, and only the restored half is scored.
    """
    smoother, rng, hits = smoother or TemporalSmoother(NUM_CLASSES), np.random.default_rng(0), []
    for time in rng.permutation(len(frames)).tolist():
        probabilities = make_noisy_probabilities(frames[time], rng)
        after = refine_frame(smoother, float(time), probabilities).labels[0, -1] - 1
        hits.append([probabilities[-1].argmax() == frames[time][-1], after == frames[time][-1]])
    return np.mean(hits[len(hits) // 2 :], 0)


def make_persistent_frames(duration=40):
    return [[time // duration % NUM_CLASSES] for time in range(640)]


@pytest.mark.parametrize("extra_object_count", [0, 1])
def test_smoothing_corrects_labels_of_persistent_objects(extra_object_count):
    frames = [
        [(label + 3) % NUM_CLASSES] * extra_object_count + [label] for (label,) in make_persistent_frames()
    ]
    before, after = measure_accuracies(frames)
    assert before < 0.75
    assert after > 0.9


@pytest.mark.parametrize("constant_classes", [[], [0, 0, 0]])
def test_temporally_independent_objects_keep_their_labels(constant_classes):
    smoother, classes = TemporalSmoother(NUM_CLASSES), np.random.default_rng(1).integers(1, NUM_CLASSES, 640)
    before, after = measure_accuracies([[*constant_classes, label] for label in classes], smoother)
    assert smoother.weight == 0
    assert after == before


def test_ground_truth_overrides_predictions_within_its_sequence():
    smoother, ambiguous = (
        TemporalSmoother(NUM_CLASSES),
        torch.tensor([[0.6, 0.4] + [0.0] * (NUM_CLASSES - 2)]),
    )
    measure_accuracies(make_persistent_frames(), smoother)
    smoother.add_ground_truth("labeled", 0.0, [2])
    refine_frame(smoother, 0.0, torch.eye(NUM_CLASSES)[:1], "labeled")
    assert refine_frame(smoother, 1.0, ambiguous, "labeled").labels == 2
    assert refine_frame(smoother, 1.0, ambiguous, "other").labels == 1
    assert refine_frame(smoother, 1000.0, ambiguous, "labeled").labels == 1


def test_out_of_distribution_box_keeps_zero_score_and_is_not_recorded():
    smoother = TemporalSmoother(NUM_CLASSES)
    measure_accuracies(make_persistent_frames(), smoother)
    assert refine_frame(smoother, 0.5, torch.eye(NUM_CLASSES)[:1], is_out_of_distribution=True).scores == 0
    assert ("clip", 0.5) not in smoother.state_dict()["places"]


@pytest.mark.parametrize("frame_count", [0, 640])
def test_loaded_state_reproduces_probabilities(frame_count):
    saved, restored, buffer = TemporalSmoother(NUM_CLASSES), TemporalSmoother(NUM_CLASSES), io.BytesIO()
    for smoother in (saved, restored):
        smoother.add_ground_truth("clip", 100.5, [1])
    if frame_count:
        measure_accuracies(make_persistent_frames(), saved)
    torch.save(saved.state_dict(), buffer)
    restored.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    for time in (100.0, 101.0, 79.5):
        probabilities = make_noisy_probabilities([2], np.random.default_rng(0))
        assert torch.equal(
            *(refine_frame(smoother, time, probabilities).probabilities for smoother in (saved, restored))
        )


@pytest.mark.parametrize("ordered", [True, False])
def test_train_assigns_timestamps_to_ordered_images(scenes, tmp_path, monkeypatch, ordered):
    ground_truth_keys, refined_pairs = [], []
    monkeypatch.setattr(
        TemporalSmoother, "add_ground_truth", lambda _, *args: ground_truth_keys.append(args[:2])
    )
    monkeypatch.setattr(
        TemporalSmoother,
        "refine_labels",
        lambda _, pseudo_boxes, pairs: refined_pairs.extend(pairs) or pseudo_boxes,
    )
    overrides = {"unlabeled": scenes["images"] / "labeled"}
    semidet.train(**scenes | overrides, **TINY, ordered=ordered, baseline=False, steps=4, out=tmp_path)
    frame_keys = {(pair.sequence, pair.time) for pair in refined_pairs if pair.id}
    assert [time for _, time in sorted(ground_truth_keys)] == list(range(12 * ordered))
    assert frame_keys
    assert frame_keys <= set(ground_truth_keys or [(None, None)])
