import numpy as np
import pytest
from PIL import Image

from semidet.structures.detections import Detections
from semidet.structures.records import Classes


def render_caption(name, class_id=7):
    image, classes = Image.new("RGB", (96, 64)), Classes((name,), (class_id,))
    detections = Detections(np.array([[9.0, 20, 40, 50]]), np.ones(1), np.ones(1, int), classes)
    return detections.plot(image).tobytes()


@pytest.mark.parametrize("name", ["кот", "猫", "Bär", "a\x1b"])
def test_a_name_without_glyphs_is_captioned_with_its_class_id(name):
    assert render_caption(name) == render_caption("#7") != render_caption(name, class_id=8)


def test_an_ascii_name_is_captioned_as_typed():
    name = "".join(map(chr, range(32, 127)))
    assert render_caption(name) == render_caption(name, class_id=8) != render_caption("#7")
