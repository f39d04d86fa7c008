from typing import Annotated

import typer

import semidet


def mark_reviewed(
    labeled: Annotated[
        str, typer.Argument(metavar="PATH", description="The corrected annotation file or directory.")
    ],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[IMAGE]...", description="The images to mark. Default: all."),
    ] = None,
) -> None:
    """Mark corrected labels as reviewed, so that they no longer count as model-labelled.

    Example: semidet mark-reviewed to-label
    """
    print(semidet.mark_reviewed(labeled, names or None))
