"""Assigns each output image a flat, sanitized file name with a unique stem."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable
from itertools import count

from semidet.data.io.files import get_stem, is_image_path, is_video_path
from semidet.utils.text import CONTROL_CHARACTERS

_MAX_STEM_BYTES = 200  # leaves space for a frame index and a suffix within a 255-byte file name
_FRAME_SUFFIX = re.compile(r"_\d{6,}$")


class OutputNamer:
    """A file keeps its stem unless another has the same one; then both are prefixed with their directories.

    Args:
        sources: Absolute paths, or names of in-memory images.
        directories: The directories that the user passed, which the common root must contain.
        verbatim: The sources whose stems are not sanitized, so that label files match the originals.
    """

    def __init__(
        self, sources: Iterable[str], directories: Iterable[str] = (), verbatim: Container[str] = ()
    ) -> None:
        sources = sorted(sources, key=is_video_path)
        parents = {os.path.dirname(source) for source in sources} - {""}
        self.root = os.path.commonpath([*parents, *directories]) if parents else ""
        stems = {
            source: get_stem(source) if source in verbatim else _sanitize_name(get_stem(source))
            for source in sources
        }
        stem_counts = Counter(map(_get_collision_key, stems.values()))
        self._stems: dict[str, str] = {}
        used_keys: set[str] = set()
        frame_prefix_keys: set[str] = set()  # a video with such a stem could collide with an image
        counter = count(2)
        for source in sources:
            stem = base_stem = stems[source]
            if stem_counts[_get_collision_key(stem)] > 1:
                stem = base_stem = _sanitize_name(os.path.splitext(self.get_relative_path(source))[0])
            while _get_collision_key(stem) in used_keys or (
                is_video_path(source) and _get_collision_key(stem) in frame_prefix_keys
            ):
                stem = f"{base_stem}-{next(counter)}"
            self._stems[source] = stem
            used_keys.add(_get_collision_key(stem))
            frame_prefix_keys.add(_get_collision_key(_FRAME_SUFFIX.sub("", stem)))

    def get_relative_path(self, source: str) -> str:
        return source.removeprefix(self.root).lstrip(os.sep).replace(os.sep, "/")

    def get_output_stem(self, source: str) -> str:
        return self._stems[source]

    def get_file_name(self, source: str, frame: int | None) -> str:
        if frame is not None:
            return f"{self.get_output_stem(source)}_{frame:06d}.jpg"
        return self.get_output_stem(source) + (
            os.path.splitext(source)[1] if is_image_path(source) else ".png"
        )


def _sanitize_name(name: str) -> str:
    """Replace the characters that are special in a file system or a label format, and limit the length."""
    name = re.sub(r'[/\\:*?"<>|]', "_", CONTROL_CHARACTERS.sub("_", name))
    name = name.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore")
    return re.sub(r"^[. ]|^$", "_", name)


def _get_collision_key(name: str) -> str:
    """Return a key that is equal for names that some file system treats as the same."""
    return unicodedata.normalize("NFC", name).casefold()
