import pickle

import pytest
import torch
from torch.testing import assert_close

from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.teachers import store
from semidet.teachers.store import PseudoLabelStore


def make_pseudo_boxes(box_count, num_classes):
    probabilities = torch.randn(box_count, num_classes).softmax(1)
    scores, objectness, reg_weight = torch.rand(3, box_count)
    return ImagePseudoBoxes(torch.rand(box_count, 4) * 4000, scores, objectness, probabilities, reg_weight)


@pytest.mark.parametrize("num_classes", [1, 3, 5])
def test_written_boxes_round_trip_across_shards(tmp_path, monkeypatch, num_classes):
    monkeypatch.setattr(store, "IMAGES_PER_SHARD", 2)
    torch.manual_seed(0)
    paths = ["z.png", "猫.png", "a/b.png", "caf\udce9.png", "m.png"]
    expected = [make_pseudo_boxes(box_count, num_classes) for box_count in (3, 0, 1, 7, 0)]
    labels = pickle.loads(pickle.dumps(PseudoLabelStore.write(tmp_path, paths, iter(expected), num_classes)))
    assert_close([labels.load_pseudo_boxes(path) for path in paths], expected, atol=1e-3, rtol=0)
    for unknown_path in ("0.png", "n.png", "龍.png"):
        with pytest.raises(KeyError):
            labels.load_pseudo_boxes(unknown_path)


def test_top_class_survives_rounding(tmp_path):
    pseudo_boxes = make_pseudo_boxes(1, 2)._replace(probabilities=torch.tensor([[0.49999, 0.50001]]))
    labels = PseudoLabelStore.write(tmp_path, ["a.png"], [pseudo_boxes], 2)
    assert labels.load_pseudo_boxes("a.png").probabilities.argmax() == 1
