"""The annotation writers, by format name."""

from semidet.data.annotations.base_writer import AnnotationWriter
from semidet.data.annotations.formats.coco import CocoWriter
from semidet.data.annotations.formats.cvat import CvatWriter
from semidet.data.annotations.formats.label_studio import LabelStudioWriter
from semidet.data.annotations.formats.labelme import LabelmeWriter
from semidet.data.annotations.formats.voc import VocWriter
from semidet.data.annotations.formats.yolo import CvatYoloWriter, YoloWriter
from semidet.data.annotations.results_writer import CocoResultsWriter

WRITERS: dict[str, type[AnnotationWriter]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "voc": VocWriter,
    "yolo-cvat": CvatYoloWriter,
    "cvat": CvatWriter,
    "labelme": LabelmeWriter,
    "label-studio": LabelStudioWriter,
    "coco-results": CocoResultsWriter,
}

__all__ = ["WRITERS", "AnnotationWriter", "CocoResultsWriter", "CocoWriter"]
