"""`semidet train`. Its signature is the one argument list that `crossval` and both commands derive from."""

import inspect
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from semidet.engine.run_directory import CHECKPOINT_FILE, CONFIG_FILE, Run, lock_output_directory
from semidet.utils.file_io import expand_user_path
from semidet.utils.logger import setup_logging

log = logging.getLogger("semidet")

# The parameters of `train` that are not keys of `TrainConfig`.
NON_SETTING_PARAMETERS = ("out", "resume", "no_baseline", "config", "settings")


def train(
    labeled: Any = None,
    unlabeled: Any = None,
    val: Any = None,
    images: Any = None,
    *,
    out: str | os.PathLike[str],
    minutes: float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    devices: int | None = None,
    resume: bool = False,
    no_baseline: bool = False,
    start_from: str | os.PathLike[str] | None = None,
    teacher: Any = None,
    generations: int | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Run:
    """Train a detector on labeled and unlabeled images, and compare it with a supervised baseline.

    Args:
        labeled: An annotation file, an export directory or a torch Dataset, or a list of sources.
        unlabeled: A directory, glob, video or Dataset, or a list of them.
        val: The validation annotations. By default, the export's validation split or a holdout.
        images: The directory that the annotations' file names are relative to, or one for each source.
        out: A new or empty directory for the run.
        minutes: The wall time for the whole run. The default is 10.
        steps: The optimizer steps for each model, in place of `minutes`.
        seed: The random seed. The default is 0.
        device: "auto", "cpu", "cuda" or "mps". The default is "auto".
        devices: The number of GPUs or CPU processes on this machine. The default is 1.
        resume: Continue the run in `out`, whose settings need not be repeated.
        no_baseline: Skip the baseline. Otherwise the better of the two models is saved.
        start_from: A run, model file or torchvision state dict that initializes the model.
        teacher: A saved model that pseudo-labels the images, or a list of them.
        generations: The number of models to train in sequence, each as the teacher of the next.
        config: A YAML file of settings, which the other arguments override.
        **settings: Any key of docs/settings.md.

    Returns:
        The run's directory and summary.

    Raises:
        UserError: If an argument or the data is invalid, or a setting is unknown.
    """
    overrides = collect_overrides(train, locals())
    start_time = time.monotonic()
    if no_baseline:
        overrides["baseline"] = False
    setup_logging()
    with lock_output_directory(out, resume) as directory:
        if resume and not (directory / CONFIG_FILE).exists() and not (directory / CHECKPOINT_FILE).exists():
            log.info("There is nothing to resume in %s, so the run starts from the beginning.", directory)
        config_path = None if config is None else expand_user_path(config)
        return train_in_directory(directory, config_path, overrides, start_time)


def collect_overrides(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the config overrides in a call of `function`, given its `locals()` on entry as `arguments`.

    None means "not given" for a parameter of the signature. For any other setting it is a value, and
    overrides the config file.
    """
    parameters = inspect.signature(function).parameters
    values = {name: value for name, value in arguments.items() if name not in NON_SETTING_PARAMETERS}
    values |= arguments["settings"]
    return {key: value for key, value in values.items() if value is not None or key not in parameters}


def train_in_directory(
    output_directory: Path, config_path: Path | None, overrides: dict[str, Any], start_time: float
) -> Run:
    """Load the config and the data, and train in `output_directory`, which the caller has locked.

    If the directory holds a run, its settings apply unless `config_path` or `overrides` replace them.
    """
    # Importing torch takes seconds, which count against `minutes` too.
    from semidet.config.train_config import load_config
    from semidet.config.warm_start import inherit_class_settings
    from semidet.data import prepare_training_data
    from semidet.experiments.checkpointer import restore_settings
    from semidet.experiments.parent_models import merge_parent_lineages, read_parents
    from semidet.experiments.run_context import validate_config
    from semidet.experiments.self_training import train_generations

    saved_config_path = output_directory / CONFIG_FILE
    config = load_config(config_path, overrides, saved_config_path if saved_config_path.is_file() else None)
    config = restore_settings(config, output_directory)
    validate_config(config)
    config = inherit_class_settings(config)
    # The holdout must not contain images that a parent model has trained on.
    get_exclusion_mask = merge_parent_lineages(read_parents(config)).get_exclusion_mask
    data = prepare_training_data(
        config.labeled, config.unlabeled, config.val, config.images, config, get_exclusion_mask
    )
    return train_generations(config, data, output_directory, start_time)
