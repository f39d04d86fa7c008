"""The arguments that override a saved model's tiling, and the warning that recommends them."""

import logging
import math
from dataclasses import replace
from numbers import Integral, Real

from semidet.data.io.image_stream import LoadedImage
from semidet.deploy import SavedModel
from semidet.errors import UserError
from semidet.modeling import DetectorSpec
from semidet.structures.tiling import MAX_TILE_OVERLAP, MIN_TILE_SIZE, Tiling
from semidet.utils.text import escape_controls

logger = logging.getLogger("semidet")

MAX_RELATIVE_SHRINK = 2  # in multiples of the training images' shrink factor
MAX_SHRINK_WITHOUT_TRAINING_SIZE = 4


def override_tiling(model: SavedModel, tile_size: int | str, tile_overlap: float | None) -> SavedModel:
    """Return `model` with the tiling that the arguments select.

    Args:
        tile_size: A tile's longer side in original pixels, "auto" for the model's tiling, or "none".
        tile_overlap: The fraction of a tile's side that neighbors share. None keeps the model's.

    Raises:
        UserError: If an argument is invalid, or `tile_overlap` is set and there are no tiles.
    """
    spec = model.spec
    tiling = None if tile_size == "none" else spec.tiling
    if tile_size not in ("auto", "none"):
        longer_side = _parse_tile_size(tile_size)
        if tiling:
            tiling = Tiling.from_longer_side(
                longer_side, tiling.tile_size, tiling.overlap, tiling.include_whole_image
            )
        else:
            # A tile of the training images' size then has exactly their scale.
            shape = spec.training_image_size or spec.fixed_size or (spec.max_size, spec.min_size)
            tiling = Tiling.from_longer_side(longer_side, shape)
    if tile_overlap is not None:
        if not (isinstance(tile_overlap, Real) and 0 <= tile_overlap <= MAX_TILE_OVERLAP):
            raise UserError(f"`tile_overlap` is {tile_overlap!r}. It must be from 0 to {MAX_TILE_OVERLAP}.")
        if tiling is None:
            raise UserError("`tile_overlap` is set, but there are no tiles. Set `tile_size` to a number.")
        tiling = replace(tiling, overlap=float(tile_overlap))
    return replace(model, spec=spec.model_copy(update={"tiling": tiling}))


def warn_if_shrunk(spec: DetectorSpec, image: LoadedImage) -> bool:
    """Warn if `image` is shrunk far more than the training images were, and return whether it is.

    Whether tiles would help is unknown: the image may show a wider scene, or the same one in more pixels.
    """
    shrink_factor = _compute_shrink_factor(spec, image.original_size)
    if spec.training_image_size:
        min_factor = MAX_RELATIVE_SHRINK * max(1, _compute_shrink_factor(spec, spec.training_image_size))
        width, height = spec.training_image_size
        remedy = f"The model was trained on up to {width} x {height}. If objects span as many pixels here"
        tile_size = f"`tile_size={max(width, height, MIN_TILE_SIZE)}`"
    else:
        min_factor = MAX_SHRINK_WITHOUT_TRAINING_SIZE
        remedy = "If the model was trained on smaller images, and objects span as many pixels here"
        tile_size = "their longer side as `tile_size`"
    if shrink_factor < min_factor:
        return False
    logger.warning(
        "%s is %d x %d and is shrunk %.1f-fold, so small objects will be missed. %s, pass %s.",
        escape_controls(image.source) or "An image",
        *image.original_size,
        shrink_factor,
        remedy,
        tile_size,
    )
    return True


def _compute_shrink_factor(spec: DetectorSpec, size: tuple[int, int]) -> float:
    return math.sqrt(math.prod(size) / math.prod(spec.get_resized_size(*size)))


def _parse_tile_size(tile_size: int | str) -> int:
    is_integer = isinstance(tile_size, Integral) or (isinstance(tile_size, str) and tile_size.isdecimal())
    if not is_integer or int(tile_size) < MIN_TILE_SIZE:
        raise UserError(
            f"`tile_size` is {tile_size!r}. Use auto, none, or at least {MIN_TILE_SIZE} whole pixels."
        )
    return int(tile_size)
