"""Draw a contact sheet of images with their boxes."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from numpy.typing import NDArray
from PIL import Image, ImageDraw

from semidet.data import Records, load_image
from semidet.structures.records import Classes, Record
from semidet.utils.drawing import FONT_SIZE, LINE_HEIGHT, draw_boxes, get_display_names, load_font
from semidet.utils.resize import compute_resized_size, resize_boxes

CELL_SIZE = 320
CELL_GAP = 6
MAX_COLUMNS = 4


def draw_contact_sheet(
    records: Records, boxes: Sequence[NDArray], captions: Sequence[Sequence[str]], path: Path
) -> None:
    """Save a grid with one cell per record, showing its (N, 4) boxes in original pixels and N captions.

    What follows a tab in a caption, such as a score, is shown but does not change the color. A class whose
    name the font cannot render is captioned with its id, and listed in a legend below the cells.
    """
    column_count = min(MAX_COLUMNS, len(records))
    row_count = math.ceil(len(records) / MAX_COLUMNS)
    display_names = get_display_names(records.classes.names, records.classes.ids) | {"": ""}
    parsed_captions = [
        [_split_caption(caption, records.classes) for caption in image_captions]
        for image_captions in captions
    ]
    names = sorted({name for image_captions in parsed_captions for name, _ in image_captions})
    cells = []
    for record, record_boxes, record_captions in zip(records, boxes, parsed_captions, strict=True):
        texts = [f"{display_names[name]} {suffix}" for name, suffix in record_captions]
        cells.append(
            _draw_cell(record, record_boxes, texts, [names.index(name) for name, _ in record_captions])
        )
    legend = [f"{display_names[name]} = {json.dumps(name)}" for name in names if display_names[name] != name]
    width, height = (CELL_GAP + max(sides) for sides in zip(*(cell.size for cell in cells), strict=True))
    sheet = Image.new(
        "RGB",
        (column_count * width + CELL_GAP, row_count * height + CELL_GAP + len(legend) * LINE_HEIGHT),
        "white",
    )
    for index, line in enumerate(legend):
        position = (CELL_GAP, row_count * height + index * LINE_HEIGHT)
        ImageDraw.Draw(sheet).text(position, line, "black", load_font(FONT_SIZE))
    for index, cell in enumerate(cells):
        row, column = divmod(index, MAX_COLUMNS)
        sheet.paste(cell, (CELL_GAP + column * width, CELL_GAP + row * height))
    sheet.save(path)


def _draw_cell(
    record: Record, boxes: NDArray, captions: Sequence[str], color_indices: list[int]
) -> Image.Image:
    image, size = load_image(record, partial(compute_resized_size, min_size=CELL_SIZE, max_size=CELL_SIZE))
    cell = Image.fromarray(image)
    draw_boxes(cell, resize_boxes(boxes, size, cell.size), captions, color_indices)
    return cell


def _split_caption(caption: str, classes: Classes) -> tuple[str, str]:
    """Return the class name, which may itself contain a tab, and the suffix."""
    name, _, suffix = caption.rpartition("\t")
    return (caption, "") if caption in classes.names else (name, suffix)
