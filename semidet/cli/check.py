import json
import sys
from typing import Annotated

import typer

import semidet
from semidet.cli.option_names import translate_argument_names
from semidet.cli.options import (
    LABELED_OPTION,
    ImageDirectories,
    JsonFlag,
    Settings,
    Unlabeled,
    Val,
    build_keyword_arguments,
)


def check(
    labeled: Annotated[list[str], LABELED_OPTION],
    unlabeled: Unlabeled = None,
    val: Val = None,
    images: ImageDirectories = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", description="For the contact sheet. Default: in the cache.")
    ] = None,
    as_json: JsonFlag = False,
    settings: Settings = None,
) -> None:
    """Summarize the training data: counts, box sizes, repairs, leaks and a contact sheet.

    Example: semidet check --labeled labels.json --unlabeled clip.mp4 video_fps=5
    """
    arguments = build_keyword_arguments(
        settings, labeled=labeled, unlabeled=unlabeled, val=val, images=images, out=out
    )
    summary = semidet.check(**arguments)
    print(translate_argument_names(str(summary)), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(summary))
