import json

import pytest

import semidet
from semidet.semisup import box_voting
from tests.experiments.interrupts import SHORT_RUN_SETTINGS, read_metrics


@pytest.mark.parametrize(("boxes_per_class", "has_regression_loss"), [(2, False), (3, True)])
def test_pseudo_box_regression_requires_enough_labeled_boxes(
    boxes_per_class, has_regression_loss, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(box_voting, "REG_WEIGHT_IOU_RANGE", (0.0, 0.1))
    labels = json.loads(scenes["labeled"].read_text())
    annotations_by_class = [
        [annotation for annotation in labels["annotations"] if annotation["category_id"] == category["id"]]
        for category in labels["categories"]
    ]
    labels["annotations"] = [
        annotation for annotations in annotations_by_class for annotation in annotations[:boxes_per_class]
    ]
    (tmp_path / "few.json").write_text(json.dumps(labels))
    sources = scenes | {"labeled": tmp_path / "few.json"}
    run = semidet.train(**sources, **SHORT_RUN_SETTINGS, baseline=False, out=tmp_path / "run")
    assert (read_metrics(run.path)[-1]["unlabeled_loss_box_reg"] > 0) == has_regression_loss
