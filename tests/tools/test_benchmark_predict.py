import json

from tests.api.trained_model import trained
from tools import benchmark_predict


def test_both_implementations_find_about_the_same_boxes(scenes, tmp_path):
    model_path, source = trained(scenes).path, scenes["unlabeled"]
    assert benchmark_predict.predict_with_torchvision(model_path, source, tmp_path / "stock.json") == 12
    assert benchmark_predict.predict_with_semidet(model_path, source, tmp_path / "semidet.json") == 12
    stock_count = sum(len(image["boxes"]) for image in json.loads((tmp_path / "stock.json").read_text()))
    box_count = len(json.loads((tmp_path / "semidet.json").read_text())["annotations"])
    assert 0 < stock_count / 2 < box_count < 2 * stock_count
