"""Options that several commands share."""

from typing import Annotated, Any

import typer

from semidet.errors import UserError

LABELED_OPTION = typer.Option(
    metavar="PATH", description="An annotation file or export directory. Repeatable."
)
Unlabeled = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", description="Unlabeled images: a directory, glob or video. Repeatable."),
]
Val = Annotated[
    str | None, typer.Option(metavar="PATH", description="Validation annotations. Default: a holdout.")
]
Images = Annotated[
    str | None,
    typer.Option(metavar="DIR", description="The directory that annotated file names are relative to."),
]
ImageDirectories = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DIR", description="The annotated images' directory: one, or one for each --labeled."
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", description="Print one JSON object.")]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", description="Further settings.")
]
Model = Annotated[str, typer.Option(metavar="RUN", description="A run directory or its model file.")]
Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE...", description="Images, directories, globs, videos or .txt lists."),
]
Out = Annotated[
    str,
    typer.Option(
        metavar="PATH", description="A new directory for annotations and images, or a new .json file."
    ),
]
Format = Annotated[
    str,
    typer.Option(
        metavar="NAME", description="coco, coco-results, cvat, label-studio, labelme, voc, yolo or yolo-cvat."
    ),
]
Draw = Annotated[str | None, typer.Option(metavar="DIR", description="A new directory for visualizations.")]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="SCORE", description="The minimum score to keep. Default: the model's."),
]
SampledVideoFps = Annotated[
    float | None, typer.Option(metavar="N", description="Frames to sample per second. Default: 2.")
]
LabelsOnly = Annotated[
    bool, typer.Option("--labels-only", description="Write no image copies and no video frames.")
]
DEVICE_OPTION = typer.Option(metavar="NAME", description="auto, cpu, cuda or mps.")
Device = Annotated[str, DEVICE_OPTION]


def build_keyword_arguments(settings: list[str] | None, **options: Any) -> dict[str, Any]:
    """Return the arguments of a command's Python function: its settings, and the options that were given."""
    from semidet.config.parsing import UNREPEATABLE_KEYS, parse_overrides

    overrides = parse_overrides(settings or [])
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    # A single path stays a scalar in the run's config.yaml.
    options |= {key: options[key][0] for key in ("labeled", "images") if len(options.get(key, ())) == 1}
    if key := min(overrides.keys() & options.keys() & UNREPEATABLE_KEYS, default=None):
        raise UserError(f"{key} is given twice: as --{key.replace('_', '-')} and as {key}=. Keep one.")
    return overrides | options
