"""The options of `train` and `crossval`, which are derived from the signatures of their Python functions."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from semidet.cli.options import DEVICE_OPTION, LABELED_OPTION, ImageDirectories, Unlabeled, Val


def build_option(value_type: Any, metavar: str, help_text: str) -> Any:
    """Return the annotation from which typer builds an option that takes a value."""
    return Annotated[value_type, typer.Option(metavar=metavar, description=help_text)]


def build_flag(name: str, help_text: str) -> Any:
    """Return the annotation from which typer builds a flag without a negated form."""
    return Annotated[bool, typer.Option(name, description=help_text)]


OPTIONS_BY_PARAMETER = {
    "labeled": Annotated[list[str] | None, LABELED_OPTION],
    "unlabeled": Unlabeled,
    "val": Val,
    "images": ImageDirectories,
    "out": build_option(str, "DIR", "A new or empty directory for the run."),
    "minutes": build_option(
        float | None, "N", "Wall time, with loading, the baseline and evaluation. Default: 10."
    ),
    "steps": build_option(int | None, "N", "Optimizer steps for each model, in place of --minutes."),
    "seed": build_option(int | None, "N", "Default: 0."),
    "device": Annotated[str | None, DEVICE_OPTION],
    "devices": build_option(int | None, "N", "GPUs, or CPU processes, on this machine. Default: 1."),
    "resume": build_flag("--resume", "Continue the interrupted run in --out."),
    "no_baseline": build_flag("--no-baseline", "Skip the supervised baseline."),
    "start_from": build_option(str | None, "RUN", "Initialize from this model or torchvision state dict."),
    "teacher": build_option(list[str] | None, "RUN", "A model that pseudo-labels the images. Repeatable."),
    "generations": build_option(int | None, "N", "Self-training rounds, each teaching the next. Default: 1."),
    "config": build_option(str | None, "FILE", "A YAML file of settings."),
}
# Each key is a valid KEY=VALUE argument.
COMMON_SETTINGS = {
    "model=compact_fcos": "A compact model, or the name of a torchvision detector.",
    "backbone=resnet50.a1_in1k": "A timm model with its weight tag, for a compact model.",
    "image_size=640": "The input size, as one number or [width,height].",
    "batch_size=8": "The images in a step.",
    "lr=0.001": "The peak learning rate.",
    "flip=false": "No horizontal flips, for classes such as left and right arrows.",
    "video_fps=5": "The frames to sample per second of video.",
    "offline_labeler=none": "No foundation models for labeling.",
    "precision=float32": "No bf16 arithmetic.",
}


def format_common_settings() -> str:
    """Return the help's epilog, which is marked as preformatted."""
    width = max(map(len, COMMON_SETTINGS))
    rows = (f"  {example:{width}}  {meaning}" for example, meaning in COMMON_SETTINGS.items())
    return "\n".join(["\b", "Common settings, with examples (docs/settings.md lists all):", *rows])


def add_options_of(
    api_function: Callable[..., Any], **overrides: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that expands a command's `**options` into the parameters of `api_function`.

    Args:
        **overrides: Annotations that replace or extend `OPTIONS_BY_PARAMETER` for this command.
    """
    annotations = OPTIONS_BY_PARAMETER | overrides

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        options = [
            parameter.replace(annotation=annotations[parameter.name])
            for parameter in _get_named_parameters(api_function)
        ]
        parameters = options + _get_named_parameters(command)
        # The help lists options in this order, with the required ones first.
        parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _get_named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]
