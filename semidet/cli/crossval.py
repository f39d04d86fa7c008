import json
from typing import Any

import semidet
from semidet.cli.formatting import format_crossval
from semidet.cli.options import JsonFlag, Settings, build_keyword_arguments
from semidet.cli.train_options import add_options_of, build_flag, build_option
from semidet.utils.cluster import is_main_process


@add_options_of(
    semidet.crossval,
    out=build_option(str, "DIR", "A new or empty directory, or an interrupted cross-validation's."),
    folds=build_option(int | None, "K", "Default: 5."),
    minutes=build_option(float | None, "N", "Wall time for all the folds together. Default: 10."),
    resume=build_flag("--resume", "Take the settings from the cross-validation in --out."),
)
def crossval(as_json: JsonFlag = False, settings: Settings = None, **options: Any) -> None:
    """Measure the gain from unlabeled images by k-fold cross-validation, where a holdout is too small.

    Example: semidet crossval --labeled labels.json --unlabeled frames/ --folds 5 --minutes 30 --out runs/cv
    """
    run = semidet.crossval(**build_keyword_arguments(settings, **options))
    if is_main_process():
        output_paths = f"The report.html and each fold's run are in {run.path}"
        print(json.dumps(run.summary) if as_json else format_crossval(run.summary, output_paths))
