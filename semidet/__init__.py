"""Semi-supervised object detection on torchvision."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from semidet.api.attach_pseudo_labels import attach_pseudo_labels
    from semidet.api.autolabel import autolabel
    from semidet.api.check import check
    from semidet.api.crossval import crossval
    from semidet.api.demo import demo
    from semidet.api.evaluate import evaluate
    from semidet.api.evaluate import evaluate as eval  # noqa: F401
    from semidet.api.export import export
    from semidet.api.mark_reviewed import mark_reviewed
    from semidet.api.predict import load, predict
    from semidet.api.save import save
    from semidet.api.suggest import suggest
    from semidet.api.train import train
    from semidet.errors import UserError
    from semidet.semisup import TeacherStudent

__version__ = "0.1.0"
__all__ = [
    "TeacherStudent",
    "UserError",
    "attach_pseudo_labels",
    "autolabel",
    "check",
    "crossval",
    "demo",
    "evaluate",
    "export",
    "load",
    "mark_reviewed",
    "predict",
    "save",
    "suggest",
    "train",
]

# These are imported on first use, so that `import semidet.losses` and `semidet --help` stay fast.
_LAZY_ATTRIBUTES = {
    "TeacherStudent": "semisup",
    "UserError": "errors",
    "attach_pseudo_labels": "api.attach_pseudo_labels",
    "autolabel": "api.autolabel",
    "check": "api.check",
    "crossval": "api.crossval",
    "demo": "api.demo",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "load": "api.predict",
    "mark_reviewed": "api.mark_reviewed",
    "predict": "api.predict",
    "save": "api.save",
    "suggest": "api.suggest",
    "train": "api.train",
}
_LAZY_SUBPACKAGES = ("augment", "ema", "evaluation", "losses", "report")


def __getattr__(name: str) -> Any:
    # `eval` is the command's name. It stays out of `__all__`, where it would shadow the builtin.
    name = "evaluate" if name == "eval" else name
    if name in _LAZY_ATTRIBUTES:
        return getattr(import_module(f"semidet.{_LAZY_ATTRIBUTES[name]}"), name)
    if name in _LAZY_SUBPACKAGES:
        return import_module(f"semidet.{name}")
    raise AttributeError(f"module 'semidet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_SUBPACKAGES, "eval"]
