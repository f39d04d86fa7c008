"""Reads a video container's mirror flag, of which OpenCV applies only the rotation."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_MATROSKA_HEADER_BYTES = 2**16
# The element ProjectionPoseYaw, holding a half turn as a float of 4 or 8 bytes.
_MATROSKA_MIRROR_ELEMENTS = [
    b"\x76\x73" + size + struct.pack(layout, yaw)
    for size, layout in ((b"\x84", ">f"), (b"\x88", ">d"))
    for yaw in (180, -180)
]


def is_mirrored(path: str) -> bool:
    """Whether the display matrix of an MP4, QuickTime or Matroska file includes a reflection."""
    try:
        with open(path, "rb") as file:
            header = file.read(_MATROSKA_HEADER_BYTES)
            if header.startswith(_MATROSKA_MAGIC):
                return any(element in header for element in _MATROSKA_MIRROR_ELEMENTS)
            for end in _find_boxes(file, 0, file.seek(0, os.SEEK_END), (b"moov", b"trak", b"tkhd")):
                file.seek(end - 44)  # a track header ends with its 3 x 3 matrix, width and height
                a, b, _, c, d, *_, width, _ = struct.unpack(">11i", file.read(44))
                if width:  # 0 in an audio track
                    return a * d < b * c
    except OSError, struct.error:  # the decoder reports an unreadable file
        pass
    return False


def _find_boxes(file: BinaryIO, start: int, end: int, box_path: tuple[bytes, ...]) -> Iterator[int]:
    """Yield the end offset of each ISO base media box at `box_path` between two offsets."""
    while start + 16 <= end:
        file.seek(start)
        size, box_type, large_size = struct.unpack(">I4sQ", file.read(16))
        header_size = 16 if size == 1 else 8
        size = large_size if size == 1 else size or end - start
        if size < header_size or start + size > end:
            return
        if box_path == (box_type,):
            yield start + size
        elif box_type == box_path[0]:
            yield from _find_boxes(file, start + header_size, start + size, box_path[1:])
        start += size
