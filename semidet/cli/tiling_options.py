"""The tiling options of the commands that run a saved model."""

from typing import Annotated

import typer

TileSize = Annotated[
    str,
    typer.Option(metavar="PIXELS", description="A tile's longer side, none, or auto for the model's tiling."),
]
TileOverlap = Annotated[
    float | None,
    typer.Option(metavar="FRACTION", description="The overlap of tiles. Default: the model's, or 0.2."),
]
