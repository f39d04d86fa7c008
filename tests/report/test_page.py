"""The report of a run directory whose scores come from perturbed labels, so any classes can be tested."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from semidet.data import TrainingData, load_image, load_validation_records
from semidet.data.summary import DataSummary
from semidet.evaluation import evaluate_detections
from semidet.experiments.monitoring.final_evaluation import summarize_evaluation
from semidet.experiments.reserved_splits import ReservedSplits
from semidet.report import encode_annotated_image, save_report_data, write_report
from semidet.structures.detections import Detections
from semidet.structures.records import Classes

UNSAFE_NAMES = ["<img src=x onerror=alert(1)>", '"><b>{{ 7 * 7 }}', "$x_1$ 停止 & \udcff", "w" * 300]


def write_run(run_directory, scenes, classes):
    rng, names = np.random.default_rng(0), (*UNSAFE_NAMES, *(f"class {n}" for n in range(76)))[:classes]
    ground_truth = load_validation_records(scenes["val"], scenes["images"]).select(np.arange(48) % 12)
    labels = np.arange(len(ground_truth.labels)) % classes + 1
    ground_truth = replace(ground_truth, classes=Classes(names, tuple(range(classes))), labels=labels)

    def evaluate_noisy_boxes(error):
        boxes = [record.boxes + rng.uniform(-error, error, record.boxes.shape) for record in ground_truth]
        detections = [
            Detections(image_boxes, rng.random(len(image_boxes)), record.labels, ground_truth.classes)
            for image_boxes, record in zip(boxes, ground_truth, strict=True)
        ]
        return evaluate_detections(ground_truth, detections)

    run_directory.mkdir(exist_ok=True)
    data = TrainingData(ground_truth, ground_truth, ground_truth)
    save_report_data(run_directory, "data", DataSummary(data) | {"notes": data.format_notes()})
    annotated_image = encode_annotated_image(
        load_image(ground_truth[0])[0],
        ground_truth[0].boxes,
        [("trusted", names[0], 0.9)] * len(ground_truth[0].boxes),
    )
    samples = [{"name": UNSAFE_NAMES[1], "weak": annotated_image, "strong": annotated_image}]
    diagnostic = {"name": "class collapse", "evidence": names[0], "advice": "Label more.", "step": 40}
    monitoring = {
        "looks": [{"step": 20}],
        "pictures": {"early": samples, "late": samples},
        "conditions": [diagnostic],
    }
    save_report_data(run_directory, "teaching", monitoring)
    distribution = dict.fromkeys(
        ("class_shares", "labeled_shares", "thresholds"), dict.fromkeys(names, 1 / classes)
    )
    records = [{"step": n, "loss_box": 9 / n, "pseudo_boxes_per_image": 2.0} for n in range(10, 5000, 10)]
    records[-1] |= distribution
    (run_directory / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)) + '\n{"step": 50')
    semi, baseline = evaluate_noisy_boxes(6), evaluate_noisy_boxes(10)
    summary = summarize_evaluation(run_directory, ReservedSplits(), semi, semi, baseline) | {
        "steps": 4990,
        "seconds": 300,
        "val": semi.scores,
        "semi": semi.scores,
        "baseline": baseline.scores,
        "saved": "semi",
        "lineage": {
            "images": 48,
            "unknown": ["resnet18"],
            "parents": [{"role": "start", "name": "a", "images": 9}],
        },
        "generations": [
            {"generation": 1, "AP": 0.312, "saved": False},
            {"generation": 2, "AP": 0.4, "saved": True},
        ],
        "refit": {"images": 96},
    }
    (run_directory / "summary.json").write_text(json.dumps(summary))
    return summary


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("No chromium on the PATH, so the report was not opened in a browser.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.mark.parametrize("classes", [1, 80])
def test_page_is_self_contained_and_fits_the_viewport(browser, scenes, tmp_path, classes):
    summary, page, events = write_run(tmp_path, scenes, classes), browser.new_page(), []
    for event in ("console", "pageerror", "dialog", "request"):
        page.on(event, lambda message: events.append(getattr(message, "url", message)))
    path = write_report(tmp_path)
    page.goto(path.as_uri())
    assert [event for event in events if not str(event).startswith("data:")] == [path.as_uri()]
    assert path.stat().st_size < 5e6
    assert page.inner_text("h1") == "Did the unlabeled images help? Yes."
    assert page.inner_text(".lead") == summary["verdict"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    visible_names = page.locator("#classes th[scope]:visible").all_inner_texts()
    assert len(visible_names) == classes
    assert set(UNSAFE_NAMES[: min(2, classes)]) <= set(visible_names)
    assert page.locator(".class-errors th[scope]:visible").count() == classes
    assert page.locator(".matrix tr").count() == 2 + min(classes, 33)
    assert page.locator(".crop").count() > 3
    assert page.evaluate(
        """[...document.querySelectorAll('.crop')].every(crop => !crop.innerText.trim()
        && crop.querySelector('img').getBoundingClientRect().width > 200
        && crop.nextElementSibling.getBoundingClientRect().top >= crop.getBoundingClientRect().bottom)"""
    )
    for width in (1280, 340):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_page_shows_lineage_generations_and_refit(scenes, tmp_path):
    write_run(tmp_path, scenes, 3)
    text = " ".join(write_report(tmp_path).read_text("utf-8").split())
    for phrase in ("<code>resnet18</code> have an unknown lineage", "31.2", "is the earlier model's"):
        assert phrase in text
    assert UNSAFE_NAMES[0] not in text


def test_unfinished_run_gets_a_partial_report(scenes, tmp_path):
    write_run(tmp_path, scenes, 3)
    for name in ("summary.json", "evidence/validation.json", "evidence/teaching.json", "evidence/data.json"):
        (tmp_path / name).unlink()
        text = write_report(tmp_path).read_text("utf-8")
        assert "has not finished" in text
        assert "4,990 steps" in text
    (tmp_path / "metrics.jsonl").unlink()
    assert "0 steps" in write_report(tmp_path).read_text("utf-8")


def test_diagnostics_are_listed_with_symptom_and_status(scenes, tmp_path):
    write_run(tmp_path, scenes, 3)
    text = " ".join(write_report(tmp_path).read_text("utf-8").split())
    assert 'Class collapse</b>a few classes dominate</span> <a class="detected"' in text
