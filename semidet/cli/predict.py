from typing import Annotated

import typer

import semidet
from semidet.cli.options import Device, Draw, Format, LabelsOnly, Model, Sources, Threshold
from semidet.cli.tiling_options import TileOverlap, TileSize


def predict(
    source: Sources,
    model: Model,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", description="A new directory or .json file. Optional with --draw."),
    ] = None,
    format: Format = "coco",
    draw: Draw = None,
    threshold: Threshold = None,
    iou: Annotated[
        float | None, typer.Option(metavar="IOU", description="The NMS threshold. Default: the model's.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", description="The class names or ids to keep, as in car,bus. Repeatable."
        ),
    ] = None,
    max_detections: Annotated[
        int | None, typer.Option(metavar="N", description="The most boxes to keep in an image.")
    ] = None,
    video_fps: Annotated[
        float | None, typer.Option(metavar="N", description="Frames to sample per second. Default: all.")
    ] = None,
    labels_only: LabelsOnly = False,
    ids_from: Annotated[
        str | None,
        typer.Option(metavar="FILE", description="For coco-results: the COCO file whose ids to use."),
    ] = None,
    device: Device = "auto",
    tile_size: TileSize = "auto",
    tile_overlap: TileOverlap = None,
) -> None:
    """Detect objects in images, directories and videos, and write them as annotations.

    Example: semidet predict --model runs/a photos/ clip.mp4 --out labels --format yolo --draw preview
    """
    print(semidet.predict(**locals()))
