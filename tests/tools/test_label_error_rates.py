import json

from tests.evaluation.test_coco import make_ground_truth, make_perfect_results
from tools import label_error_rates


def test_perfect_model_finds_most_corrupted_labels_and_no_others(tmp_path, capsys):
    image_ids = range(120)
    boxes = [(image_id, 1 + image_id % 2, [50, 50, 40, 40]) for image_id in image_ids]
    ground_truth = make_ground_truth(boxes, image_ids, (1, 2))
    paths = [tmp_path / "truth.json", tmp_path / "results.json"]
    for path, content in zip(paths, (ground_truth, make_perfect_results(ground_truth)), strict=True):
        path.write_text(json.dumps(content))
    label_error_rates.main(list(map(str, paths)))
    *cells, recall = capsys.readouterr().out.splitlines()[-1].strip("| %").split(" | ")
    assert cells == ["100.0", "0 of 120", "100%"]
    assert int(recall) > 70
