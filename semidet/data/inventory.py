"""Input accounting: every file and frame under the named paths has exactly one outcome.

The inventory starts from directory listings, not from what a reader reports. A file that no stage assigns
is therefore still counted, as skipped.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from semidet.data.io.files import is_image_path, is_unsupported_image
from semidet.data.io.multi_page import count_extra_pages
from semidet.data.records import Records
from semidet.utils.text import format_count, format_list

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
UNLABELED = "unlabeled"
READ = "read"  # a label, metadata or video file
# Every other outcome is the reason for skipping.
UNREADABLE = "unreadable"
UNREFERENCED = "no label file refers to the image"

_IMAGE_OUTCOMES = (TRAIN, VALIDATION, TEST, UNLABELED)
_EXTRA_PAGE = "after the first page of a multi-page file; save the pages as files to use them"
_UNASSIGNED = ""


@dataclass
class Inventory:
    """The outcome of each input, keyed by path. A later assignment replaces an earlier one."""

    images: dict[str, str] = field(default_factory=dict)
    other_files: dict[str, str] = field(default_factory=dict)
    # Video frames and pages that have no path: their number, by container file and reason for skipping.
    skipped_frames: dict[tuple[str, str], int] = field(default_factory=dict)

    def add_files(self, paths: Iterable[str]) -> None:
        """Register `paths` without changing an outcome that is already assigned."""
        for path in paths:
            outcomes = self.images if is_image_path(path) or is_unsupported_image(path) else self.other_files
            outcomes.setdefault(path, _UNASSIGNED)

    def add_extra_pages(self, image_paths: Iterable[str]) -> None:
        for path, page_count in count_extra_pages(image_paths).items():
            self.skipped_frames[path, _EXTRA_PAGE] = page_count

    def assign_images(self, images: Records | Iterable[str], outcome: str) -> None:
        paths = images.paths if isinstance(images, Records) else images
        self.images.update(dict.fromkeys(paths, outcome))

    def assign_other_files(self, paths: Iterable[str], outcome: str) -> None:
        self.other_files.update(dict.fromkeys(paths, outcome))

    def update(self, other: Inventory) -> None:
        """Add the inputs of `other`, whose assigned outcomes take precedence."""
        for target, source in ((self.images, other.images), (self.other_files, other.other_files)):
            for path, outcome in source.items():
                target[path] = outcome or target.get(path, _UNASSIGNED)
        self.skipped_frames |= other.skipped_frames

    def resolve(self, used_images: Mapping[str, Records | None]) -> Inventory:
        """Return a copy in which every input has an outcome.

        Args:
            used_images: The images in use, by outcome. An image in several of them gets the last outcome.
        """
        resolved = Inventory(
            {path: outcome or UNREFERENCED for path, outcome in self.images.items()},
            {path: outcome or _describe_unused_file(path) for path, outcome in self.other_files.items()},
            self.skipped_frames,
        )
        for outcome, records in used_images.items():
            resolved.assign_images(records or (), outcome)
        return resolved

    def count_outcomes(self) -> dict[str, Any]:
        """Return the `outcomes` object of `check --json`."""
        image_counts = Counter(self.images.values())
        for (_, reason), frame_count in self.skipped_frames.items():
            image_counts[reason] += frame_count
        return {
            "images": _nest_skip_counts(image_counts, _IMAGE_OUTCOMES),
            "other_files": _nest_skip_counts(Counter(self.other_files.values()), (READ,)),
        }

    def group_skipped_paths(self) -> dict[str, list[str]]:
        """Return the skipped paths by reason. A video or multi-page image stands for its skipped frames."""
        groups = defaultdict(list)
        for path, outcome in (*self.images.items(), *self.other_files.items(), *self.skipped_frames):
            if outcome not in (*_IMAGE_OUTCOMES, READ):
                groups[outcome].append(path)
        return groups

    def describe_totals(self) -> str:
        counts = self.count_outcomes()["images"]
        terms = [f"{counts[outcome]:,} {outcome}" for outcome in _IMAGE_OUTCOMES]
        skipped_count = sum(counts["skipped"].values())
        return (
            f"Of {format_count(counts['total'], 'input image')}: {', '.join(terms)}, {skipped_count:,} "
            "skipped."
        )

    def describe_skipped(self, max_examples: int = 3) -> list[str]:
        """Return one line for each skip reason, with up to `max_examples` paths."""
        paths = self.group_skipped_paths()
        counts = self.count_outcomes()
        return [
            f"Skipped {format_count(skipped_count, noun)} ({reason}): "
            f"{format_list(paths[reason], max_examples)}."
            for key, noun in (("images", "image"), ("other_files", "file"))
            for reason, skipped_count in counts[key]["skipped"].items()
        ]


def _describe_unused_file(path: str) -> str:
    return f"not read as an image, a video or labels, suffix {os.path.splitext(path)[1].lower() or 'none'}"


def _nest_skip_counts(counts: Counter[str], used_outcomes: tuple[str, ...]) -> dict[str, Any]:
    skip_counts = {reason: value for reason, value in counts.items() if reason not in used_outcomes}
    used_counts = {outcome: counts[outcome] for outcome in used_outcomes}
    return {"total": counts.total(), **used_counts, "skipped": skip_counts}
