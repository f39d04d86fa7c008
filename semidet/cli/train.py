from typing import Any

import semidet
from semidet.cli.formatting import format_run
from semidet.cli.options import Settings, build_keyword_arguments
from semidet.cli.train_options import add_options_of
from semidet.utils.cluster import is_main_process


@add_options_of(semidet.train)
def train(settings: Settings = None, **options: Any) -> None:
    """Train a detector on labeled and unlabeled images, and compare it with a supervised baseline.

    Example: semidet train --labeled labels.json --unlabeled frames/ --minutes 5 --out runs/a flip=false
    """
    run = semidet.train(**build_keyword_arguments(settings, **options))
    if is_main_process():
        print(format_run(run.summary, f"The run and its report.html are in {run.path}"))
