import pickle

import numpy as np
import pytest
from PIL import Image

import semidet
from semidet import UserError
from semidet.inference import originals
from tests.data.samples import write_video
from tests.support import build_tiny_detector

IMAGES = list(np.random.default_rng(0).integers(0, 256, (3, 96, 128, 3), np.uint8))


@pytest.fixture
def predictor():
    return semidet.load(build_tiny_detector(), max_detections=2)


def test_plot_draws_on_the_original_of_a_file_or_an_array(predictor, tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    from_file, from_array = predictor.predict([tmp_path / "a.png", IMAGES[0]], threshold=0)
    assert from_file.plot() == from_array.plot() == from_array.plot(IMAGES[0])
    assert pickle.loads(pickle.dumps(from_file)).plot() == from_file.plot()
    assert 0 < (np.asarray(from_file.plot()) != IMAGES[0]).mean() < 0.5
    assert np.array_equal(from_array.filter_by_score(1).plot(), IMAGES[0])


def test_frame_is_decoded_again_after_leaving_the_cache(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(originals, "MAX_CACHED_BYTES", 0)
    write_video(tmp_path / "clip.mp4", IMAGES, codec="mp4v")
    streamed_plots = [detections.plot() for detections in predictor.stream(tmp_path / "clip.mp4")]
    assert streamed_plots[0] != streamed_plots[1]
    assert [detections.plot() for detections in predictor.predict(tmp_path / "clip.mp4")] == streamed_plots


def test_results_do_not_accumulate_in_memory_images(predictor, monkeypatch):
    monkeypatch.setattr(originals, "MAX_CACHED_BYTES", 2 * IMAGES[0].nbytes)
    first, second, _ = predictor.predict(IMAGES)
    assert second.plot() == second.plot(IMAGES[1])
    with pytest.raises(UserError, match="Pass it as `image`"):
        first.plot()
    with pytest.raises(UserError, match="Pass the original"):
        first.plot(IMAGES[0][:50])
