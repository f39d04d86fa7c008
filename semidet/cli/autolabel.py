import re
from pathlib import Path
from typing import Annotated

import typer

import semidet
from semidet.cli.options import (
    DEVICE_OPTION,
    LABELED_OPTION,
    Draw,
    Format,
    ImageDirectories,
    LabelsOnly,
    Out,
    SampledVideoFps,
    build_keyword_arguments,
)
from semidet.errors import UserError

SETTING_PATTERN = re.compile(r"[\w.]+=")
# The options that are no settings. The setting `threshold` is that of training's pseudo-labels.
OUTPUT_OPTIONS = ("out", "format", "draw", "threshold", "labels_only", "store")


def autolabel(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE... [KEY=VALUE]...",
            description="Images, directories, globs, videos or .txt lists, "
            "and settings for the burn-in detector.",
        ),
    ],
    labeled: Annotated[list[str], LABELED_OPTION],
    out: Out,
    images: ImageDirectories = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="N", description="Training time of the burn-in detector. Default: 3."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", description="Its optimizer steps, in place of --minutes.")
    ] = None,
    format: Format = "coco",
    draw: Draw = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="SCORE", description="The minimum score to keep. Default: from the labels."),
    ] = None,
    video_fps: SampledVideoFps = None,
    labels_only: LabelsOnly = False,
    device: Annotated[str | None, DEVICE_OPTION] = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="DIR", description="A new directory for labels for your own training loop."),
    ] = None,
) -> None:
    """Label images and videos with foundation models and a few labels, and write them as annotations.

    Example: semidet autolabel --labeled labels.json frames/ clip.mp4 --out review --draw preview
    """
    options = {name: value for name, value in locals().items() if name != "arguments"}
    settings = list(filter(_is_setting, arguments))
    for setting in settings:
        if (key := setting.partition("=")[0]) in (*OUTPUT_OPTIONS, "source"):
            remedy = "Omit source=" if key == "source" else f"Use `{key}`"
            raise UserError(f"autolabel has no setting {key}. {remedy}.")
    source = [argument for argument in arguments if argument not in settings]
    print(semidet.autolabel(source=source, **build_keyword_arguments(settings, **options)))


def _is_setting(argument: str) -> bool:
    """A directory such as date=2024-05-01 is a source, although it has the form of a setting."""
    if not SETTING_PATTERN.match(argument):
        return False
    return not (Path(argument).exists() or any(Path().glob(argument)))
