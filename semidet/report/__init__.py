"""Rendering of a run directory as one self-contained HTML page."""

from semidet.report.page import write_report
from semidet.report.report_data import (
    REPORT_DATA_DIRECTORY,
    encode_annotated_image,
    encode_crop,
    get_crop_scale,
    get_thumbnail_size,
    load_report_data,
    save_report_data,
)

__all__ = [
    "REPORT_DATA_DIRECTORY",
    "encode_annotated_image",
    "encode_crop",
    "get_crop_scale",
    "get_thumbnail_size",
    "load_report_data",
    "save_report_data",
    "write_report",
]
