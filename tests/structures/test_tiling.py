import numpy as np
import pytest

from semidet.structures.tiling import Tiling, compute_tile_windows


def test_windows_cover_the_image_with_the_fewest_tiles():
    rng = np.random.default_rng(0)
    for _ in range(300):
        image_size = tuple(rng.integers(1, 3000, 2).tolist())
        tile_size = tuple(rng.integers(100, 900, 2).tolist())
        overlap = rng.choice([0, 0.1, 0.2, 0.5])
        windows = compute_tile_windows(image_size, tile_size, overlap).numpy()
        assert (windows[:, 2:] - windows[:, :2] == np.minimum(image_size, tile_size)).all()
        assert windows.min(0)[:2].tolist() == [0, 0]
        assert windows.max(0)[2:].tolist() == list(image_size)
        left, top = (np.unique(windows[:, axis]) for axis in (0, 1))
        assert windows[:, :2].tolist() == [[x, y] for y in top for x in left]
        for offsets, tile_side in zip((left, top), tile_size, strict=True):
            max_stride = int(tile_side * (1 - overlap))
            assert (np.diff(offsets) <= max_stride).all()
            assert (len(offsets) - 2) * max_stride < offsets[-1]


def test_tiles_have_the_aspect_ratio_of_the_input():
    assert Tiling.from_longer_side(640, (480, 384)).tile_size == (640, 512)
    assert Tiling.from_longer_side(640, (384, 480)).tile_size == (512, 640)


@pytest.mark.parametrize(("tile_size", "overlap"), [((0, 9), 0.2), ((9, 9), 1), ((9, 9), float("nan"))])
def test_invalid_tiling_is_rejected(tile_size, overlap):
    with pytest.raises(ValueError, match="positive tile_size"):
        Tiling(tile_size, overlap)
