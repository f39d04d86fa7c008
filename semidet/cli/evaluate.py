import json
from typing import Annotated, Any

import typer

import semidet
from semidet.cli.formatting import format_scores
from semidet.cli.options import Device, Images, JsonFlag
from semidet.cli.tiling_options import TileOverlap, TileSize
from semidet.utils.text import AGREEMENT_CAVEAT

CAVEATS = {
    "training_set": "Training-set score: the model learned from the labels of {images:,} of {of:,} images.",
    "agreement": AGREEMENT_CAVEAT,
}


def evaluate(
    data: Annotated[str, typer.Option(metavar="PATH", description="The ground-truth annotations.")],
    images: Images = None,
    model: Annotated[
        str | None, typer.Option(metavar="RUN", description="A run directory or its model file.")
    ] = None,
    detections: Annotated[
        str | None, typer.Option(metavar="FILE", description="A COCO results file.")
    ] = None,
    device: Device = "auto",
    training_score: Annotated[
        bool, typer.Option("--training-score", description="Allow images that the model was trained on.")
    ] = False,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE", description="The score for precision and recall. Default: the model's."
        ),
    ] = None,
    tile_size: TileSize = "auto",
    tile_overlap: TileOverlap = None,
    as_json: JsonFlag = False,
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", description="class_map and ignore_classes. Default: the model's."
        ),
    ] = None,
) -> None:
    """Evaluate a saved model or a results file with the COCO metrics, and analyze its errors.

    Example: semidet eval --data val.json --model runs/a
    """
    # Imported here to keep `--help` fast.
    from semidet.config.parsing import parse_overrides, validate_settings
    from semidet.data.settings import ClassSettings

    # Validated here too, since a key such as model= would collide with an argument.
    overrides = validate_settings(ClassSettings, parse_overrides(settings or [])).model_dump(
        exclude_unset=True
    )
    scores = semidet.evaluate(
        data,
        images,
        model,
        detections,
        device,
        training_score,
        threshold=threshold,
        tile_size=tile_size,
        tile_overlap=tile_overlap,
        **overrides,
    )
    print(json.dumps(scores) if as_json else _format_evaluation(scores))


def _format_evaluation(scores: dict[str, Any]) -> str:
    # Imported here so that `--help` does not import NumPy and OpenCV.
    from semidet.cli.error_tables import format_error_analysis

    headings = [text.format(**scores[key]) for key, text in CAVEATS.items() if key in scores]
    return "\n".join([*headings, format_scores(scores), "", format_error_analysis(scores)])
