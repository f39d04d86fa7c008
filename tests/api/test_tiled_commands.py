import json
from dataclasses import replace

import pytest
import torch

import semidet
from semidet.data import load_validation_records
from semidet.deploy import SavedModel, save_model
from semidet.inference.evaluator import count_max_objects
from semidet.structures.tiling import Tiling
from tests.support import SPEC, build_tiny_detector

TILING = Tiling((48, 32))


@pytest.fixture
def val(scenes):
    return load_validation_records(scenes["val"], scenes["images"])


def save_tiny_model(path, classes, tiling):
    torch.manual_seed(0)
    overrides = {"num_classes": len(classes), "tiling": tiling, "max_detections": 5, "score_floor": 0.001}
    save_model(SavedModel(build_tiny_detector(**overrides), SPEC.model_copy(update=overrides), classes), path)
    return path


def test_saved_tiling_equals_the_argument_in_predict_and_suggest(val, tmp_path):
    tiled = save_tiny_model(tmp_path / "tiled.safetensors", val.classes, TILING)
    plain = save_tiny_model(tmp_path / "plain.safetensors", val.classes, None)

    def get_boxes(command, model, name, **options):
        command(model, val.paths[:2], out=tmp_path / f"{name}.json", threshold=0, **options)
        return [row["bbox"] for row in json.loads((tmp_path / f"{name}.json").read_text())["annotations"]]

    for index, (command, options) in enumerate([(semidet.predict, {}), (semidet.suggest, {"count": 1})]):
        expected = get_boxes(command, tiled, f"saved-{index}", **options)
        assert get_boxes(command, plain, f"argument-{index}", tile_size=48, **options) == expected
        assert len(get_boxes(command, tiled, f"none-{index}", tile_size="none", **options)) < len(expected)


def test_eval_uses_the_tiling(scenes, val, tmp_path):
    content = json.loads(scenes["val"].read_text())
    content["images"] = content["images"][:2]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] in image_ids]
    (tmp_path / "val.json").write_text(json.dumps(content))
    tiled = save_tiny_model(tmp_path / "tiled.safetensors", val.classes, TILING)
    plain = save_tiny_model(tmp_path / "plain.safetensors", val.classes, None)

    def evaluate(model, **options):
        return semidet.evaluate(tmp_path / "val.json", scenes["images"], model, threshold=0, **options)

    assert evaluate(tiled) == evaluate(plain, tile_size=48) != evaluate(plain)
    with pytest.raises(semidet.UserError, match="need `model`"):
        evaluate(None, detections="results.json", tile_size=48)


def test_detection_limit_follows_the_most_crowded_tile(val):
    assert count_max_objects(val, None) == count_max_objects(val, Tiling((999, 999))) == val.box_counts.max()
    assert 0 < count_max_objects(val, Tiling((12, 12), 0)) < val.box_counts.max()


def test_ignore_regions_do_not_raise_the_detection_limit(val):
    regions = replace(val, crowd=val.labels > 0, areas=0 * val.areas)
    assert count_max_objects(regions, None) == count_max_objects(regions, Tiling((48, 48))) == 0
