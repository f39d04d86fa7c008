from typing import Annotated

import typer

import semidet
from semidet.cli.options import Images, Model
from semidet.cli.tiling_options import TileOverlap, TileSize
from semidet.utils.text import escape_controls


def export(
    model: Model,
    format: Annotated[str, typer.Option(metavar="NAME", description="torchvision or onnx.")],
    out: Annotated[str, typer.Option(metavar="PATH", description="A new directory, or for onnx a new file.")],
    tile_size: TileSize = "auto",
    tile_overlap: TileOverlap = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", description="The images per ONNX call. Default: no batch axis.")
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", description="Quantize the ONNX graph. It needs --data.")
    ] = False,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", description="Annotations that calibrate and score --int8.")
    ] = None,
    images: Images = None,
) -> None:
    """Export a model that runs without semidet, and verify it against the saved one.

    Example: semidet export --model runs/a --format onnx --out model.onnx
    """
    print(escape_controls(str(semidet.export(**locals()))))
