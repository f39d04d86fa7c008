"""Draw captioned boxes on a PIL image."""

import colorsys
from collections.abc import Sequence
from functools import cache, lru_cache

from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

# More captions than this would occlude the image. The colors still distinguish the classes.
MAX_CAPTIONS = 12
FONT_SIZE = 11
LINE_HEIGHT = 13
UNMAPPED_CHARACTER = "\uffff"  # rendered as the font's .notdef glyph


def draw_boxes(
    image: Image.Image, boxes: NDArray, captions: Sequence[str], color_indices: list[int], scale: float = 1
) -> None:
    draw = ImageDraw.Draw(image)
    font = load_font(round(FONT_SIZE * scale))
    annotations = list(zip(boxes.tolist(), captions, map(_get_color, color_indices), strict=True))
    for box, _, color in annotations:
        draw.rectangle(box, outline=color, width=round(2 * scale))
    # The first captions have the highest scores, so they are drawn last.
    for (left, top, _, _), caption, color in reversed(annotations[:MAX_CAPTIONS]):
        text = " ".join(caption.split())
        corner = (
            max(0, min(left, image.width - draw.textlength(text, font))),
            max(0, top - LINE_HEIGHT * scale),
        )
        draw.rectangle(draw.textbbox(corner, text, font), fill=color)
        draw.text(corner, text, "black", font)


load_font = lru_cache(8)(ImageFont.load_default)


@lru_cache(8)
def get_display_names(names: tuple[str, ...], class_ids: tuple[int | str, ...]) -> dict[str, str]:
    """Map each class name to itself, or to `#id` if the font lacks one of its glyphs."""
    display_names = {}
    for index, (name, class_id) in enumerate(zip(names, class_ids, strict=True)):
        # A string id may be as unrenderable as the name.
        display_names[name] = next(filter(_is_renderable, (name, f"#{class_id}", f"#{index}")))
    return display_names


def _is_renderable(text: str) -> bool:
    return all(char.isspace() or _render_glyph(char) != _render_glyph(UNMAPPED_CHARACTER) for char in text)


@cache
def _render_glyph(char: str) -> bytes:
    image = Image.new("L", (2 * FONT_SIZE, 2 * FONT_SIZE))
    ImageDraw.Draw(image).text((0, 0), char, 255, load_font(FONT_SIZE))
    return image.tobytes()


def _get_color(color_index: int) -> tuple[int, ...]:
    hue = 0.382 * color_index % 1  # golden-angle steps keep consecutive colors distinct
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.6, 1))
