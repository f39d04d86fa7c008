from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from semidet.data import Records, cache, compute_fingerprints, load_image, tiles
from semidet.data.io import images, tile_cache
from semidet.data.sampler import TileSampler
from semidet.data.tile_order import TILES_PER_GROUP, order_tiles
from semidet.data.tiles import Tiler
from semidet.errors import UserError
from semidet.structures.tiling import Tiling
from semidet.utils.rgb import MEAN_COLOR
from tests.data.box_records import make_box_records

TILER = Tiler(Tiling((200, 160), 0.25, include_whole_image=False), (200, 160))
WHOLE_IMAGE_TILER = replace(TILER, tiling=Tiling((200, 160), 0.25))


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def decoded_paths(monkeypatch):
    paths = []
    open_image = images._open_image
    monkeypatch.setattr(images, "_open_image", lambda path: paths.append(path) or open_image(path))
    return paths


def write_image(path, size=(700, 520), seed=0, orientation=1):
    """Write a smooth random image, and return its record and its upright pixels."""
    noise = np.random.default_rng(seed).integers(0, 256, (20, 25, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save(path, exif=exif)
    pixels, upright_size = load_image(path)
    return Records.from_paths([str(path)], [upright_size]), pixels


def crop_window(pixels, tile):
    origin = tile.tile_origin
    return pixels[origin.top : origin.top + tile.height, origin.left : origin.left + tile.width]


@pytest.mark.parametrize(("name", "max_error"), [("a#b.png", 0), ("a.jpg", 2)])
def test_tiles_show_their_windows_after_one_decode(tmp_path, decoded_paths, name, max_error):
    records, pixels = write_image(tmp_path / name, orientation=6)
    decoded_paths.clear()
    for tile in TILER.cut_grid(records):
        image, size = load_image(tile)
        assert size == (200, 160)
        assert np.abs(image.astype(int) - crop_window(pixels, tile)).mean() <= max_error
    assert decoded_paths == records.paths


# JPEG rounds a reduced size up, which stretches the image by less than one reduced pixel.
@pytest.mark.parametrize(("width", "height", "max_error"), [(1500, 1000, 1), (1503, 1001, 3)])
def test_reduced_tiles_stay_aligned_with_their_boxes(tmp_path, width, height, max_error):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[900:960, 1400:1480] = 255
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    records = make_box_records([(width, height)], [[(1400, 900, 1480, 960)]], [str(tmp_path / "a.jpg")])
    training_tiles = Tiler(Tiling((600, 600)), (128, 128)).cut_training_tiles(records)
    assert training_tiles[0].tile_origin.reduction == 4
    for tile in training_tiles.select(training_tiles.image_indices[training_tiles.not_ignored]):
        rows, columns = (load_image(tile)[0].min(2) > 127).nonzero()
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(extent, tile.boxes[0], atol=max_error)


def test_an_image_smaller_than_a_tile_is_padded_and_not_enlarged(tmp_path):
    records, pixels = write_image(tmp_path / "a.png", (90, 70))
    (tile,) = WHOLE_IMAGE_TILER.cut_grid(records)
    expected = np.full((160, 200, 3), MEAN_COLOR, np.uint8)
    expected[:70, :90] = pixels
    np.testing.assert_array_equal(load_image(tile)[0], expected)


def test_tiles_of_a_dataset_item_are_cut_in_memory():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    records = replace(Records.from_paths(["items[0]"], [(400, 300)]), datasets={"items": lambda _: pixels})
    for tile in TILER.cut_grid(records):
        np.testing.assert_array_equal(load_image(tile)[0], crop_window(pixels, tile))


def test_pixels_do_not_depend_on_the_cache(tmp_path, monkeypatch, decoded_paths):
    tile = TILER.cut_grid(write_image(tmp_path / "a.jpg")[0])[3]
    decoded_paths.clear()
    with monkeypatch.context() as patch:
        patch.setattr(tile_cache, "MIN_FREE_DISK_BYTES", 2**62)
        results = [load_image(tile)[0] for _ in range(2)]
    results += [load_image(tile)[0] for _ in range(2)]
    assert len(decoded_paths) == 3  # Nothing is written to a disk that is nearly full.
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path / "a.jpg" / "not a directory"))
    for result in results:
        np.testing.assert_array_equal(result, load_image(tile)[0])


def test_the_cache_stays_within_its_bound(tmp_path, monkeypatch):
    sizes = []
    for index in range(6):
        load_image(TILER.cut_grid(write_image(tmp_path / f"{index}.jpg", seed=index)[0])[0])
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()))
        monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1.5 * sizes[0])
    assert max(sizes) <= 2.5 * sizes[0]


def test_a_changed_or_deleted_source_is_noticed(tmp_path):
    grid = TILER.cut_grid(write_image(tmp_path / "a.png")[0])
    load_image(grid[0])
    digests = compute_fingerprints(grid)[0].digests
    _, pixels = write_image(tmp_path / "a.png", seed=1)
    np.testing.assert_array_equal(load_image(grid[0])[0], crop_window(pixels, grid[0]))
    assert len(np.unique([*digests, *compute_fingerprints(grid)[0].digests], axis=0)) == 2 * len(grid)
    Path(grid.get_source_path(0)).unlink()
    assert len(compute_fingerprints(grid)[1]) == len(grid)
    with pytest.raises(UserError, match=r"a\.png can't be read"):
        load_image(grid[0])


def test_a_cut_box_is_kept_or_ignored_by_its_visible_fraction():
    # The two tiles span x = 0 to 200 and 100 to 300.
    records = make_box_records([(300, 160)], [[(170, 0, 210, 20), (190, 50, 230, 70), (10, 90, 30, 99)]])
    left, right = TILER.cut_grid(records)
    assert left.boxes.tolist() == [[170, 0, 200, 20], [190, 50, 200, 70], [10, 90, 30, 99]]
    assert left.difficult.tolist() == [False, True, False]
    assert right.boxes.tolist() == [[70, 0, 110, 20], [90, 50, 130, 70]]
    assert not right.difficult.any()


def test_a_box_larger_than_a_tile_is_trained_in_the_whole_image():
    records = make_box_records([(1000, 800)], [[(100, 100, 600, 500), (900, 700, 910, 710)]])
    samples = WHOLE_IMAGE_TILER.cut_training_tiles(records)
    whole_images = samples.select(samples.sizes[:, 0] == 1000)
    assert len(whole_images) > len(samples) / 5
    assert all(image.difficult.tolist() == [False, True] for image in whole_images)


def test_training_tiles_favor_objects_and_keep_all_background():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 700, (5, 2, 2))
    records = make_box_records([(1000, 800)] * 5, np.concatenate([corners, corners + 20], 2))
    samples = TILER.cut_training_tiles(records)
    assert len(np.unique(samples.image_indices[samples.not_ignored])) / len(samples) == pytest.approx(0.75)
    assert set(TILER.cut_grid(records).paths) <= set(samples.paths)
    assert (samples.tile_origins[:, :2] >= 0).all()
    assert (samples.tile_origins[:, :2] + samples.sizes <= (1000, 800)).all()
    assert samples.paths == TILER.cut_training_tiles(records).paths


def test_a_large_pool_keeps_some_tiles_of_every_image_without_reading_any(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_GRID_TILES", 3000)
    grid = TILER.cut_grid(Records.from_paths([f"{index}.jpg" for index in range(1000)], [(900, 700)] * 1000))
    assert len(set(grid.paths)) == len(grid) <= 3000
    assert len(grid.get_source_images()) == 1000


def test_the_sampler_draws_several_tiles_per_image_and_each_tile_once_per_epoch():
    source_indices = np.repeat(np.arange(500), 30)
    sampler = TileSampler(source_indices, seed=0, stream_id=0)
    sampler.batch_size = 600
    first_indices = [key.image_index for key in next(iter(sampler))]
    assert len(set(source_indices[first_indices])) < 1.3 * 600 / TILES_PER_GROUP
    assert (np.diff(source_indices[first_indices]) != 0).mean() > 0.8
    sampler.image_indices = np.arange(0, 1200, 2)
    for batch in islice(sampler, 2):
        assert sorted(key.image_index for key in batch) == sampler.image_indices.tolist()


def test_tiles_are_ordered_one_group_per_image_at_a_time():
    source_indices = np.repeat(np.arange(3), 2 * TILES_PER_GROUP)
    order = order_tiles(source_indices, np.array([2, 0]))
    assert source_indices[order].tolist() == np.repeat([2, 0, 2, 0], TILES_PER_GROUP).tolist()
