"""Argument names from Ultralytics and YOLOv5, which errors translate into semidet's."""

NAMES_BY_FOREIGN_NAME = {
    "batch": ("batch_size",),
    "conf": ("threshold",),
    "conf_thres": ("threshold",),
    "epochs": ("steps", "minutes"),
    "fliplr": ("flip",),
    "freeze": ("frozen_stages",),
    "img": ("image_size",),
    "img_size": ("image_size",),
    "imgsz": ("image_size",),
    "iou_thres": ("iou",),
    "lr0": ("lr",),
    "max_det": ("max_detections",),
    "project": ("out",),
    "vid_stride": ("video_fps",),
}


def translate_foreign_name(name: str) -> tuple[str, ...]:
    """Return semidet's alternatives for an option or a key such as "--imgsz", or none if it is unknown."""
    return NAMES_BY_FOREIGN_NAME.get(name.removeprefix("--").replace("-", "_").lower(), ())
