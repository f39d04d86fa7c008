"""Write predictions as annotations, with copies of their images and optional visualizations."""

import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data import load_image
from semidet.data.annotations.provenance import ModelProvenance
from semidet.data.annotations.writers import WRITERS, AnnotationWriter, CocoResultsWriter, CocoWriter
from semidet.data.io.files import PathLike, get_absolute_path, get_stem, is_image_path
from semidet.data.io.image_stream import LoadedImage, swap_red_blue
from semidet.data.io.output_names import OutputNamer
from semidet.data.io.sources import flatten_sources
from semidet.errors import UserError
from semidet.inference.result_ids import read_result_ids
from semidet.inference.video_writer import open_video_writer
from semidet.structures.detections import Detections, Thresholds
from semidet.structures.records import Classes
from semidet.utils.output_staging import stage_output
from semidet.utils.prefetch import prefetch_map
from semidet.utils.signals import DeferredSignals
from semidet.utils.text import CONTROL_CHARACTERS, escape_controls, format_count

logger = logging.getLogger("semidet")

JPEG_QUALITY = 92
SINGLE_FILE_FORMATS = ("coco", "coco-results")


@dataclass
class PredictionSummary:
    """What `predict` or `suggest` wrote. It is path-like, and refers to the annotations."""

    path: Path
    thresholds: Thresholds
    images: int = 0
    boxes: int = 0
    skipped: list[str] = field(default_factory=list)  # one error message per unreadable file

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        skipped = f" Skipped {format_count(len(self.skipped), 'unreadable file')}." if self.skipped else ""
        per_class_note = " (less in some classes)" * bool(self.thresholds.by_class)
        return escape_controls(
            f"Wrote {format_count(self.images, 'model-labelled image')} with "
            f"{format_count(self.boxes, 'box')} "
            f"that score {self.thresholds.shared:.2g} or more{per_class_note} to {self.path}.{skipped}"
        )


class _NullWriter(AnnotationWriter):
    """Discards the annotations."""

    def _write_header(self) -> None:
        pass

    def _write_image(self, file_name: str, detections: Detections) -> None:
        pass


class PredictionWriter:
    """Writes a directory of annotations and images, or one COCO file that references the original images.

    As a context manager, it holds the locks on all of its paths. Call `open` and then `write` inside it.

    Args:
        out: A new directory, a new `.json` file, or None to write only the visualizations.
        format: A key of `WRITERS`.
        draw: A new directory for visualizations, or None.
        labels_only: Write no copies of the images.
        ids_from: The annotations whose image and category ids a results list uses, or None.
    """

    def __init__(
        self,
        out: PathLike | None,
        format: str,
        draw: PathLike | None,
        labels_only: bool = False,
        ids_from: PathLike | None = None,
    ) -> None:
        if format not in WRITERS:
            raise UserError(f"`format` is {format!r}. Use one of: {', '.join(WRITERS)}.")
        if ids_from is not None and format != "coco-results":
            raise UserError('`ids_from` applies only to a results list. Set `format` to "coco-results".')
        self._ids_from = ids_from
        self._writes_annotations = out is not None
        if out is None:
            if draw is None:
                raise UserError("There is no output path. Pass `out`, `draw` or both.")
            out = draw
            labels_only = True
        self._is_file = self._writes_annotations and os.fspath(out).lower().endswith(".json")
        if self._is_file and format not in SINGLE_FILE_FORMATS:
            raise UserError(f"`out` {os.fspath(out)} names a file, but {format} needs a directory. Name one.")
        self.path = Path(get_absolute_path(out))
        self._format = format
        self._draw_directory = None if draw is None else Path(get_absolute_path(draw))
        self._labels_only = labels_only
        self._image_directory = self.path / WRITERS[format].IMAGE_DIRECTORY
        if self._is_file:
            self._image_directory = self.path.with_name(f"{self.path.stem}-frames")
        # In a directory that annotation readers search, the visualizations would become training images.
        image_directories = (self._image_directory, self.path / AnnotationWriter.IMAGE_DIRECTORY)
        if (
            self._writes_annotations
            and self._draw_directory
            and (
                self._draw_directory == self.path
                or any(map(self._draw_directory.is_relative_to, image_directories))
            )
        ):
            raise UserError(
                f"`draw` {self._draw_directory} is searched for the annotations' original images. "
                f"Name another directory, such as {self.path.with_name('drawn')}."
            )

    def __enter__(self) -> Self:
        outputs = [(self.path, "`out`", self._is_file)] if self._writes_annotations else []
        outputs += [(self._draw_directory, "`draw`", False)] if self._draw_directory else []
        with ExitStack() as stack:
            # If one path is inside the other, the outer one must be validated while it is still empty.
            self._staged = {
                path: stack.enter_context(stage_output(path, option_name, is_file=is_file))
                for path, option_name, is_file in sorted(outputs)
            }
            self._exit_stack = stack.pop_all()
        self._staged_draw_directory = (
            self._staged[self._draw_directory].staging_path if self._draw_directory else None
        )
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    @property
    def needs_original_frames(self) -> bool:
        """Whether `write` needs video frames and in-memory images at their original size."""
        return self._draw_directory is not None or not self._labels_only

    def open(self, sources: Any, paths: Sequence[str], classes: Classes, provenance: ModelProvenance) -> None:
        """Start the annotation writer.

        Args:
            sources: The user's argument. Output names are relative to its directories.
            paths: Every image and video that `write` may receive.
            classes: The model's classes.
            provenance: Marks the annotations as model-labelled. With an empty `model_id`, a directory
                receives only the images, and a COCO file only lists them.
        """
        source_paths = (
            get_absolute_path(source)
            for source in flatten_sources(sources)
            if isinstance(source, str | os.PathLike)
        )
        # Only COCO can reference images that are not copied. The other formats match them by stem.
        references_originals = self._is_file or (self._labels_only and self._format in SINGLE_FILE_FORMATS)
        self._referenced_paths = {path for path in paths if references_originals and is_image_path(path)}
        verbatim_paths = {path for path in paths if self._labels_only and is_image_path(path)}
        if self._format != "yolo":  # XML and image lists cannot contain control characters
            verbatim_paths = {
                path for path in verbatim_paths if not CONTROL_CHARACTERS.search(get_stem(path))
            }
        self._namer = OutputNamer(paths, filter(os.path.isdir, source_paths), verbatim_paths)
        staging_path = self._staged[self.path].staging_path
        self._staged_image_directory = staging_path / WRITERS[self._format].IMAGE_DIRECTORY
        self._annotation_writer = self._build_annotation_writer(staging_path, paths, classes, provenance)
        self.reserve_frame_directory(paths)
        if self._is_file and self._image_directory in self._staged:
            self._staged_image_directory = self._staged[self._image_directory].staging_path

    def _build_annotation_writer(
        self, staging_path: Path, paths: Sequence[str], classes: Classes, provenance: ModelProvenance
    ) -> AnnotationWriter:
        # Without a model, empty label files would read as negatives, and conflict with the user's own.
        if not self._writes_annotations or not (provenance.model_id or self._is_file):
            return _NullWriter(staging_path, classes, provenance)
        directory, file_name = (
            (staging_path.parent, staging_path.name) if self._is_file else (staging_path, None)
        )
        if self._format == "coco-results":
            image_ids = None
            if self._ids_from is not None:
                image_ids, classes = read_result_ids(self._ids_from, paths, classes)
            return CocoResultsWriter(directory, classes, provenance, file_name, image_ids)
        if self._format == "coco" and (self._is_file or self._labels_only):
            file_name = file_name or CocoWriter.FILE_NAME
            return CocoWriter(directory, classes, provenance, file_name, self._referenced_paths)
        return WRITERS[self._format](directory, classes, provenance)

    def reserve_frame_directory(self, paths: Sequence[str]) -> None:
        """Lock the directory beside a COCO file, if `paths` need it. Call it before `open` to fail early."""
        is_needed = self._is_file and not self._labels_only and not all(map(is_image_path, paths))
        if is_needed and self._image_directory not in self._staged:
            staged_frames = self._exit_stack.enter_context(
                stage_output(self._image_directory, "The frame directory")
            )
            self._staged = {self._image_directory: staged_frames} | self._staged  # committed first

    def write(
        self, results: Iterable[tuple[LoadedImage, Detections]], thresholds: Thresholds
    ) -> PredictionSummary:
        """Write and commit `results`.

        After Ctrl-C, SIGTERM or an error, the images that were completed are committed with their labels.
        """
        summary = PredictionSummary(self.path, thresholds)
        self._pending_images: set[Path] = set()
        with DeferredSignals() as signals:
            try:
                self._write_results(takewhile(lambda _: not signals.signal_number, results), summary)
            except BaseException:
                if self._draw_directory:
                    del self._staged[self._draw_directory]  # the last visualization may be truncated
                with suppress(OSError):  # the first error is the one to report
                    self._annotation_writer.close()
                    if summary.images and self._writes_annotations:
                        self._commit()
                        logger.warning("Stopped early. %s", summary)
                raise
            self._annotation_writer.close()
            self._commit()
            if signals.signal_number:
                logger.warning("Stopped early. %s", summary)
        return summary

    def _commit(self) -> None:
        for path in self._pending_images:
            path.unlink(missing_ok=True)
        for staged in self._staged.values():
            staged.commit()

    def _write_results(
        self, results: Iterable[tuple[LoadedImage, Detections]], summary: PredictionSummary
    ) -> None:
        write_frame = None
        saved_images = prefetch_map(self._save_images, results, lambda saved: saved[0].nbytes)
        with closing(saved_images), ExitStack() as video_stack:
            for image, detections, name, drawn_frame in saved_images:
                self._annotation_writer.add(name, detections)
                self._pending_images.discard(self._staged_image_directory / Path(name).name)
                summary.images += 1
                summary.boxes += len(detections)
                if drawn_frame is not None and self._staged_draw_directory:
                    if write_frame is None or image.frame == 0:
                        video_stack.close()
                        stem = self._namer.get_output_stem(detections.source)
                        path = self._staged_draw_directory / f"{stem}.mp4"
                        write_frame = video_stack.enter_context(
                            open_video_writer(path, image.original_size, image.fps)
                        )
                    write_frame(drawn_frame)

    def _save_images(
        self, result: tuple[LoadedImage, Detections]
    ) -> tuple[LoadedImage, Detections, str, NDArray | None]:
        """Return `result` with its file name in the annotations and, for a video, the drawn frame."""
        image, detections = result
        name = self._namer.get_file_name(detections.source, detections.frame)
        drawn_frame = self._draw_detections(image, detections, name)
        if detections.source in self._referenced_paths:
            return image, detections, self._namer.get_relative_path(detections.source), drawn_frame
        if not self._labels_only:
            self._staged_image_directory.mkdir(parents=True, exist_ok=True)
            self._pending_images.add(self._staged_image_directory / name)
            if image.original_bgr is None:
                shutil.copyfile(image.source, self._staged_image_directory / name)
            else:
                _write_image(image.original_bgr, self._staged_image_directory / name)
        annotated_name = f"{self._image_directory.name}/{name}" if self._is_file else name
        return image, detections, annotated_name, drawn_frame

    def _draw_detections(self, image: LoadedImage, detections: Detections, name: str) -> NDArray | None:
        """Save the visualization of a still image, or return that of a video frame in BGR."""
        if self._staged_draw_directory is None:
            return None
        self._staged_draw_directory.mkdir(parents=True, exist_ok=True)
        pixels = (
            load_image(image.source, intensity=image.intensity)[0]
            if image.original_bgr is None
            else swap_red_blue(image.original_bgr)
        )
        visualization = detections.plot(pixels)
        if image.fps:
            return swap_red_blue(np.asarray(visualization))
        visualization.save(self._staged_draw_directory / f"{get_stem(name)}.jpg", quality=JPEG_QUALITY)
        return None


def _write_image(bgr: NDArray[np.uint8], path: Path) -> None:
    options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY] if path.suffix == ".jpg" else []
    path.write_bytes(cv2.imencode(path.suffix, bgr, options)[1].tobytes())
