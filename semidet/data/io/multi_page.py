"""Multi-page and animated image files, of which only the first page is decoded."""

import os
from collections.abc import Iterable
from contextlib import closing, suppress

from PIL import Image

from semidet.data.cache import DiskCache, get_file_signature

_MULTI_PAGE_SUFFIXES = (".tif", ".tiff", ".gif", ".webp", ".png", ".avif")
_MULTI_PAGE_FORMATS = ("TIFF", "GIF", "WEBP", "PNG", "AVIF")


def count_extra_pages(paths: Iterable[str]) -> dict[str, int]:
    """Return the number of pages after the first, for each file of `paths` that has any."""
    extra_page_counts = {}
    new_entries = {}
    with closing(DiskCache("page-counts-1")) as cache:
        for path in paths:
            if not path.lower().endswith(_MULTI_PAGE_SUFFIXES):
                continue
            with suppress(OSError):  # a missing file is reported where it is decoded
                key = os.fsencode(f"{path} {get_file_signature(path)}")
                if (page_count := cache.get(key)) is None:
                    page_count = new_entries[key] = b"%d" % _read_page_count(path)
                if int(page_count) > 1:
                    extra_page_counts[path] = int(page_count) - 1
        cache.update(new_entries)
    return extra_page_counts


def _read_page_count(path: str) -> int:
    # Pillow raises many exception types for a corrupt file, which is reported where it is decoded.
    with suppress(Exception), Image.open(path, formats=_MULTI_PAGE_FORMATS) as image:
        return getattr(image, "n_frames", 1)
    return 1
