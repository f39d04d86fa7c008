"""One tiny trained model, shared by all tests of inference and deployment."""

from functools import cache

import semidet
from tests.support import TINY


def trained(scenes):
    return _train(scenes["labeled"], scenes["val"], scenes["images"])


@cache
def _train(labeled, val, images):
    return semidet.train(labeled, None, val, images, **TINY, steps=160, out=images / "trained")
