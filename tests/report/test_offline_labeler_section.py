"""The offline labeler's section, from part results whose errors are known."""

import json
from dataclasses import replace
from pathlib import Path

from semidet.data import load_validation_records
from semidet.experiments.monitoring.labeler_evidence import save_labeler_evidence
from semidet.report import load_report_data, write_report
from semidet.structures.detections import Detections
from semidet.teachers.offline.part_selection import PartResult


def render_text(run_directory, outcome):
    (run_directory / "summary.json").write_text(json.dumps({"offline_labeler": outcome}))
    return " ".join(write_report(run_directory).read_text("utf-8").split())


def test_section_shows_the_effect_of_each_part_or_the_skip_reason(scenes, tmp_path):
    assert "Offline labeler" not in render_text(tmp_path, {"status": "disabled"})
    assert "skipped, because of X." in render_text(tmp_path, {"status": "unavailable", "reason": "of X"})

    records = load_validation_records(scenes["val"], scenes["images"])
    exact = [Detections(row.boxes, 0 * row.labels + 0.9, row.labels, records.classes) for row in records]
    misclassified = [replace(exact[0], labels=exact[0].labels % len(records.classes) + 1), *exact[1:]]
    shifted = [*exact[:-1], replace(exact[-1], boxes=exact[-1].boxes + 1)]
    empty = [rows.filter_by_score(1.0) for rows in exact]
    results = [
        PartResult("detector", "used", 0.5, misclassified),
        PartResult("crop_classifier", "used", 0.7, exact),
        PartResult("box_refinement", "no_gain", 0.0, empty),
        PartResult("coco_proposals", "no_gain", 0.6, shifted),
        PartResult("coco_proposals", "timeout"),
    ]
    save_labeler_evidence(tmp_path, results, records)

    _, classifier, refinement, proposals, _ = load_report_data(tmp_path, "offline_labeler")["parts"]
    (example,) = classifier["examples"]
    assert example["name"] == Path(records[0].path).name
    assert {box["kind"] for box in example["before"]["boxes"]} == {"missed", "wrong"}
    ground_truth, detection = example["after"]["boxes"][:2]
    assert (detection["kind"], detection["box"]) == ("trusted", ground_truth["box"])
    left, top, right, bottom = detection["box"]
    assert max(right - left, bottom - top) > 25
    assert len(refinement["examples"]) == 3
    # An unused part is not the reference for the next one.
    assert [example["name"] for example in proposals["examples"]] == [Path(records[11].path).name]

    counts = {"labeled_images": 1200, "images_with_objects": 900, "sampled_images": 950, "seconds": 3}
    text = render_text(tmp_path, {"status": "used"} | counts)
    for phrase in (
        "+20.0 AP, used",
        "\N{MINUS SIGN}10.0 AP, not used",
        "not tried, for lack of time",
        "labeled <b>1,200</b>",
        "objects in <b>900</b>",
        "<b>950</b>, including images that it could not check",
    ):
        assert phrase in text
    assert text.count("<img") == 10
