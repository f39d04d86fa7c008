"""One module for each torchvision detector architecture, discovered automatically. Each defines

- `FAMILY`, the name that model files store as `spec.family`, which therefore never changes;
- `ADAPTER`, its `DetectorAdapter` class;
- `get_constructor_kwargs(spec)`, the keyword arguments for torchvision's class or builder;
- `build_model(spec, backbone)`, which builds torchvision's class on an FPN backbone.
"""

from importlib import import_module
from pkgutil import iter_modules

from torch import nn

from semidet.errors import UserError
from semidet.modeling.adapter import DetectorAdapter

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
FAMILIES = {module.FAMILY: module for module in _MODULES}


def build_adapter(detector: nn.Module) -> DetectorAdapter:
    """Return the adapter for `detector`. It is cheap: build one per use, so that it sees replaced modules.

    Raises:
        UserError: If the architecture is not supported.
    """
    adapters = [family.ADAPTER for family in FAMILIES.values()]
    for adapter in adapters:
        if adapter.accepts(detector):
            return adapter(detector)
    raise UserError(
        f"semidet does not support a {type(detector).__name__}. Pass one of torchvision's "
        f"{', '.join(adapter.torchvision_class.__name__ for adapter in adapters)}, without mask or "
        "keypoint heads."
    )
