import json

import pytest

from tests.evaluation.test_coco import make_ground_truth, make_perfect_results


@pytest.mark.parametrize("class_count", [1, 31, 1000])
def test_tables_stay_short_and_escape_names(command, tmp_path, class_count):
    ids = range(1, class_count + 1)
    ground_truth = make_ground_truth([(index, index, [0, 0, 20, 20]) for index in ids], ids, ids)
    ground_truth["categories"][0]["name"] = "a\x1b[1m"
    results = make_perfect_results(ground_truth)
    results[0] |= {"category_id": class_count, "score": 0.95}
    for name, content in (("truth", ground_truth), ("results", results)):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    status, stdout, _ = command(
        "eval",
        "--data",
        tmp_path / "truth.json",
        "--detections",
        tmp_path / "results.json",
        "--threshold",
        0.3,
    )
    lines = [" ".join(line.split()) for line in stdout.splitlines()]
    assert status == 0 and "\x1b" not in stdout
    assert len(lines) < 85 and max(map(len, lines)) <= 100
    expected_cells = "100.0 100.0 100.0 100.0" if class_count == 1 else "0.0 0.0 - 0.0"
    assert rf"{expected_cells} 0.3 1 a\x1b[1m" in lines
    assert any(line.startswith(f"{int(class_count > 1)} ") and line.endswith("Wrong class") for line in lines)
    assert ("1 label to check" in stdout) == (class_count == 1000)
