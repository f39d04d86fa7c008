"""`semidet crossval`."""

import inspect
import os
import time
from typing import Any

from semidet.api.train import collect_overrides, train
from semidet.engine.run_directory import CONFIG_FILE, Run, lock_output_directory
from semidet.errors import UserError
from semidet.utils.file_io import expand_user_path
from semidet.utils.logger import setup_logging

# Each fold is its own validation set, and always has a baseline.
TRAIN_ONLY_PARAMETERS = ("val", "no_baseline")


def crossval(
    labeled: Any = None,
    unlabeled: Any = None,
    images: Any = None,
    *,
    out: str | os.PathLike[str],
    folds: int | None = None,
    resume: bool = False,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Run:
    """Measure the gain from unlabeled images by k-fold cross-validation. Other arguments are `train`'s.

    Args:
        out: A new or empty directory, or that of an interrupted cross-validation, which then continues.
        folds: The number of runs. Each labeled image is evaluated in one of them. The default is 5.
        resume: Take the settings from the cross-validation in `out`.
        minutes: The wall time for all folds together. The default is 10.

    Returns:
        The directory, and the summary of each fold and of all folds pooled.

    Raises:
        UserError: If an argument or the data is invalid, or a setting is unknown.
    """
    overrides = collect_overrides(crossval, locals())
    start_time = time.monotonic()
    # Imported here to keep `semidet --help` fast, and because the imports count against `minutes`.
    from semidet.config.parsing import read_config_file

    setup_logging()
    saved_config_path = expand_user_path(out) / CONFIG_FILE
    if saved_config_path.is_file() and "folds" not in read_config_file(saved_config_path):
        raise UserError(
            f"`out` {os.fspath(out)} holds a run that is not a cross-validation. Choose a new directory."
        )
    with lock_output_directory(out, resume=True) as directory:
        from semidet.config.train_config import load_config
        from semidet.experiments.cross_validation import CrossvalConfig, train_folds

        config_path = None if config is None else expand_user_path(config)
        resumed_config_path = saved_config_path if resume and saved_config_path.is_file() else None
        crossval_config = load_config(config_path, overrides, resumed_config_path, CrossvalConfig)
        assert isinstance(crossval_config, CrossvalConfig)
        return train_folds(crossval_config, directory, start_time)


def _build_public_signature() -> inspect.Signature:
    """Return the signature of `crossval` with the parameters of `train` that it accepts as `**settings`."""
    signature = inspect.signature(crossval)
    parameters = {**inspect.signature(train).parameters, **signature.parameters}
    supported = [parameter for name, parameter in parameters.items() if name not in TRAIN_ONLY_PARAMETERS]
    return signature.replace(parameters=sorted(supported, key=lambda parameter: parameter.kind))


vars(crossval)["__signature__"] = _build_public_signature()
