"""Predicates that select between an optimized operator and the module's own `forward`."""

from functools import cache

from torch import Tensor, nn


@cache
def _get_method_names(base_class: type) -> frozenset[str]:
    """Return the names of the methods that define what `base_class` computes."""
    return frozenset(
        name
        for name in dir(base_class)
        if callable(getattr(base_class, name))
        and (name in ("forward", "__call__") or not hasattr(nn.Module, name))
    )


@cache
def _has_overrides(cls: type, base_class: type) -> bool:
    return any(getattr(cls, name) is not getattr(base_class, name) for name in _get_method_names(base_class))


def is_unmodified_instance(instance: object, base_class: type) -> bool:
    """Return whether `instance` is a `base_class` with no method overridden or monkey-patched."""
    cls: type = type(instance)
    return (
        isinstance(instance, base_class)
        and not _has_overrides(cls, base_class)
        and _get_method_names(base_class).isdisjoint(vars(instance))
    )


def inherits_method(instance: object, base_class: type, name: str) -> bool:
    """Return whether `instance` is a `base_class` that does not override the method `name`."""
    return isinstance(instance, base_class) and getattr(getattr(instance, name), "__func__", None) is getattr(
        base_class, name
    )


def is_unmodified_module(module: nn.Module, base_class: type) -> bool:
    """Return whether `module` is an unmodified `base_class` without hooks, which a fast path would skip."""
    return is_unmodified_instance(module, base_class) and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_unmodified_conv(layer: nn.Module, kernel_size: int) -> bool:
    """Return whether `layer` is a plain convolution of `kernel_size` with stride 1 and 'same' padding."""
    if not is_unmodified_module(layer, nn.Conv2d):
        return False
    geometry = (
        layer.kernel_size,
        layer.padding,
        layer.stride,
        layer.dilation,
        layer.groups,
        layer.padding_mode,
    )
    return geometry == ((kernel_size,) * 2, (kernel_size // 2,) * 2, (1, 1), (1, 1), 1, "zeros")


def is_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"
