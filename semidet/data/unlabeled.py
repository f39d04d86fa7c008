"""Loading of the unlabeled sources."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from semidet.data.dedup.fingerprints import FingerprintedImages, compute_fingerprints
from semidet.data.inventory import READ, UNREADABLE, Inventory
from semidet.data.io import files
from semidet.data.io.sources import Sources, is_media_file
from semidet.data.io.video import UnreadableVideoError
from semidet.data.io.video_cache import Clip, VideoCache
from semidet.data.records import Records
from semidet.data.settings import DataSettings
from semidet.errors import UserError


@dataclass(frozen=True)
class UnlabeledImages:
    images: FingerprintedImages
    clips: list[Clip]
    repairs: Counter[str]
    skipped: list[str]  # the error message of each unreadable file
    inventory: Inventory


def load_unlabeled_images(
    sources: Sources, extra_records: Records, settings: DataSettings
) -> UnlabeledImages:
    """Return the readable images of `sources`, each path once, followed by those of `extra_records`."""
    paths = dict.fromkeys(path for source in sources.values() if isinstance(source, list) for path in source)
    errors = {
        path: f"{path} is in a format that can't be read. Convert it to JPEG or PNG."
        for path in paths
        if files.is_unsupported_image(path)
    }
    cache = VideoCache(settings.video_fps, settings.video_cache_gb)
    clips = []
    for path in filter(files.is_video_path, paths):
        try:
            clips.append(cache.get_clip(path))
        except UnreadableVideoError as error:
            errors[path] = str(error)
    shards = [Records.from_paths(list(filter(files.is_image_path, paths))), *(clip.records for clip in clips)]
    records = Records.concatenate(
        [*shards, *(source for source in sources.values() if isinstance(source, Records)), extra_records]
    )
    records = records.select(np.sort(np.unique(records.packed_paths, return_index=True)[1]))
    images, unreadable = compute_fingerprints(records)
    errors |= {records.get_path(index): message for index, message in unreadable.items()}
    _validate_readable(sources, errors)
    video_error_count = sum(map(files.is_video_path, errors))
    repairs = {
        "unreadable unlabelled images skipped": len(errors) - video_error_count,
        "unreadable videos skipped": video_error_count,
        "videos that end early read as far as they go": sum(clip.is_truncated for clip in clips),
    }
    inventory = Inventory()
    inventory.add_files(paths)
    inventory.assign_images((path for path in errors if not files.is_video_path(path)), UNREADABLE)
    inventory.assign_other_files(filter(files.is_video_path, errors), "unreadable video")
    inventory.assign_other_files((clip.path for clip in clips), READ)
    for clip in clips:
        if unsampled_count := len(clip.times) - len(clip.sampled_indices):
            inventory.skipped_frames[clip.path, f"not sampled at video_fps={settings.video_fps:g}"] = (
                unsampled_count
            )
    return UnlabeledImages(images, clips, +Counter(repairs), list(errors.values()), inventory)


def _validate_readable(sources: Sources, errors: dict[str, str]) -> None:
    """Raise UserError for a directory, video or Dataset with no readable image, but not for one bad file."""
    unreadable_sources = []
    for name, source in sources.items() if errors else ():
        paths = list(filter(is_media_file, source)) if isinstance(source, list) else source.paths
        if paths and all(path in errors for path in paths):
            unreadable_sources.append((name, paths))
    for name, paths in unreadable_sources:
        if len(paths) > 1 or files.is_video_path(paths[0]) or len(unreadable_sources) == len(sources):
            raise UserError(f"Nothing in {name} can be read. {errors[paths[0]]}")
