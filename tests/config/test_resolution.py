import numpy as np
import pytest
import torch
import yaml

from semidet.config.resolution import build_tiler, describe_resolution, resolve_resolution
from semidet.config.sections import ResolutionSettings
from semidet.config.train_config import TrainConfig, load_config
from semidet.errors import UserError
from semidet.utils.device import DeviceConfig
from tests.data.box_records import make_box_records

CPU = DeviceConfig(torch.device("cpu"), "float32")
CUDA = DeviceConfig(torch.device("cuda"), "bf16")


def make_labeled(image_sizes, min_side, max_side):
    boxes = np.geomspace(min_side, max_side, 20)[:, None] * (0, 0, 1, 1)
    return make_box_records(image_sizes, [boxes] * len(image_sizes))


def resolve(labeled, device_config=CPU, **settings):
    return resolve_resolution(ResolutionSettings(**settings), labeled, device_config)


@pytest.mark.parametrize("device_config", [CPU, CUDA])
@pytest.mark.parametrize(
    ("image_size", "min_side", "max_side"),
    [((256, 256), 4, 100), ((640, 512), 7, 40), ((1920, 1080), 40, 400), ((4000, 3000), 150, 900)],
)
def test_auto_leaves_large_objects_and_small_images_untiled(image_size, min_side, max_side, device_config):
    labeled = make_labeled([image_size], min_side, max_side)
    assert resolve(labeled, device_config) == resolve(labeled, device_config, tile_size="none")


@pytest.mark.parametrize(("device_config", "min_input_size"), [(CPU, 11), (CUDA, 18)])
@pytest.mark.parametrize(
    ("image_sizes", "min_side", "max_side"),
    [
        ([(1920, 1080)], 11, 60),
        ([(4000, 3000)], 10, 40),
        ([(6000, 4000)], 40, 150),
        ([(8000, 300)], 11, 60),
        ([(4000, 3000), (640, 480), (1080, 1920)], 11, 60),
    ],
)
def test_auto_tiles_small_objects_at_a_detectable_size(
    image_sizes, min_side, max_side, device_config, min_input_size
):
    labeled = make_labeled(image_sizes, min_side, max_side)
    resolution = resolve(labeled, device_config)
    scale = max(resolution.image_size) / resolution.tile_size
    assert min_input_size <= scale * np.percentile(labeled.boxes[:, 2], 10) <= 2 * min_input_size
    assert resolve(labeled, device_config, **dict(resolution)) == resolution


def test_given_sizes_are_kept_and_described():
    labeled = make_labeled([(4000, 3000)], 40, 40)
    assert resolve(labeled, image_size=(320, 256)).image_size == (320, 256)
    assert resolve(labeled, model="ssd300_vgg16").image_size == (300, 300)
    assert resolve(labeled, tile_size=800).image_size == (352, 352)
    resolution = resolve(labeled, tile_size=2000, tile_overlap=0, image_size=500)
    assert describe_resolution(resolution, labeled) == (
        "Images are cut into tiles of 2000 x 2000 (tile_size=2000, tile_overlap=0), and also seen whole for "
        "the larger boxes: 5 inputs for 4000 x 3000. At the input of 500 x 500, the median box is 10 px and "
        "the 10th percentile 10 px."
    )


@pytest.mark.parametrize(("max_side", "expected"), [(100, False), (101, True)])
def test_the_whole_image_pass_needs_a_box_larger_than_the_overlap(max_side, expected):
    labeled = make_labeled([(4000, 3000)], 10, max_side)
    assert build_tiler(resolve(labeled, tile_size=500), labeled).tiling.include_whole_image == expected


def test_a_version_1_run_config_stays_untiled(tmp_path):
    path = tmp_path / "config.yaml"
    settings = TrainConfig().model_dump(mode="json", exclude={"tile_size", "tile_overlap"})
    path.write_text(yaml.safe_dump(settings | {"labeled": "x"}))
    assert load_config(path, {}).tile_size == load_config(None, {}, path).tile_size == "none"
    assert load_config(path, {"tile_size": "auto"}).tile_size == "auto"
    path.write_text("labeled: x\nimage_size: 512")
    assert load_config(path, {}).tile_size is None


@pytest.mark.parametrize("tile_size", [0, 31, 64.5, "large", True])
def test_an_invalid_tile_size_is_rejected(tile_size):
    with pytest.raises(UserError, match="Use auto, none, or at least 32 whole pixels"):
        load_config(None, {"labeled": "x", "tile_size": tile_size})
