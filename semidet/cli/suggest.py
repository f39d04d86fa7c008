from typing import Annotated

import typer

import semidet
from semidet.cli.options import (
    Device,
    Draw,
    Format,
    ImageDirectories,
    Out,
    SampledVideoFps,
    Sources,
    Threshold,
)
from semidet.cli.tiling_options import TileOverlap, TileSize


def suggest(
    source: Sources,
    count: Annotated[int, typer.Option(metavar="N", description="The number of images to select.")],
    out: Out,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="RUN", description="A run directory or its model file. Omit it if there is none."
        ),
    ] = None,
    format: Format = "coco",
    draw: Draw = None,
    labeled: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", description="Annotations besides the run's. Repeatable."),
    ] = None,
    images: ImageDirectories = None,
    threshold: Threshold = None,
    video_fps: SampledVideoFps = None,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", description="Without --model: ResNet-18's weights, instead of a download."
        ),
    ] = None,
    device: Device = "auto",
    tile_size: TileSize = "auto",
    tile_overlap: TileOverlap = None,
) -> None:
    """Select the images to label next: varied ones at first, and with a model its uncertain ones.

    Example: semidet suggest frames/ clip.mp4 --count 50 --out to-label
    """
    print(semidet.suggest(**locals()))
