import json
from pathlib import Path

import numpy as np

from tests.data.samples import save_image

VERSION_1_MODEL = Path(__file__).parents[1] / "deploy/saved/v1.safetensors"


def test_version_1_model_recommends_and_accepts_tile_size(command, tmp_path, caplog):
    image = save_image(tmp_path / "a.png", np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8))

    def predict(name, *options):
        caplog.clear()
        output_path = tmp_path / name
        arguments = ("--model", VERSION_1_MODEL, image, "--out", output_path, "--threshold", 0, *options)
        assert command("predict", *arguments)[0] == 0
        return len(json.loads(output_path.read_text())["annotations"]), "tile_size" in caplog.text

    whole_count, has_warning = predict("whole.json")
    assert has_warning
    tiled_count, has_warning = predict("tiled.json", "--tile-size", 400, "--tile-overlap", 0.1)
    assert tiled_count > 2 * whole_count > 0 and not has_warning
