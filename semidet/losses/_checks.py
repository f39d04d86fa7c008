"""Argument validation that neither synchronizes with the device nor breaks a compiled graph."""

import math
from numbers import Integral

import torch
from torch import Tensor

from semidet.errors import UserError


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise UserError(f"{name} must be a tensor; got {type(value).__name__}")


def check_logits(
    logits: Tensor, name: str = "logits", num_classes: int | None = None, *, allow_single_class: bool = False
) -> None:
    """Require floats of shape (N, C) or (N, C, ...), with C > 1 and C equal to `num_classes` if set."""
    check_tensor(logits, name)
    if logits.ndim < 2 or logits.shape[1] == 0 or not logits.is_floating_point():
        raise UserError(
            f"{name} must be floating point, of shape (N, C) or (N, C, ...); "
            f"got {logits.dtype} of shape {tuple(logits.shape)}"
        )
    if logits.shape[1] == 1 and not allow_single_class:
        raise UserError(
            f"{name} must have at least two classes in dimension 1, since a softmax over one class is always "
            f"1; got {tuple(logits.shape)}. For a binary classifier with one logit z, pass "
            "torch.cat([torch.zeros_like(z), z], 1), whose softmax is (1 - sigmoid(z), sigmoid(z))"
        )
    if num_classes is not None and logits.shape[1] != num_classes:
        raise UserError(f"{name} must have {num_classes} classes in dimension 1; got {tuple(logits.shape)}")


def check_shape(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    """Require exactly `shape`, because broadcasting (N, 1) against (N,) silently gives a wrong loss."""
    check_tensor(tensor, name)
    if tensor.shape != shape:
        raise UserError(f"{name} must have shape {tuple(shape)}; got {tuple(tensor.shape)}")


def check_per_example(tensor: Tensor, logits: Tensor, name: str) -> None:
    """Require one value per example: the shape of `logits` without its class dimension."""
    shape = logits.shape
    check_shape(tensor, (shape[0], *shape[2:]), name)


def check_fraction(value: float, name: str) -> None:
    if not 0 <= value <= 1:
        hint = f". For {value}%, pass {value / 100}" if 1 < value <= 100 else ""
        raise UserError(f"{name} must be between 0 and 1; got {value}{hint}")


def check_positive(value: float, name: str) -> None:
    if not 0 < value < math.inf:
        raise UserError(f"{name} must be positive and finite; got {value}")


def check_count(value: int, name: str) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise UserError(f"{name} must be an integer of at least 1; got {value!r}")


def check_not_negative(value: float, name: str) -> None:
    if not 0 <= value < math.inf:
        raise UserError(f"{name} must be finite and at least 0; got {value}")


def check_all(valid: Tensor, message: str) -> None:
    """Require every element of `valid` to be true. On CUDA this is a device-side assertion."""
    if torch.compiler.is_compiling():
        return
    if valid.is_cuda:
        torch._assert_async(valid.all(), message)
    elif valid.is_cpu:
        try:
            torch._assert_async(valid.all(), message)
        except RuntimeError:
            raise UserError(message) from None


def check_targets(targets: Tensor, logits: Tensor) -> None:
    """Require class indices (N, ...) or class probabilities (N, C, ...) for `logits`."""
    check_tensor(targets, "labels")
    if targets.is_floating_point():
        check_shape(targets, logits.shape, "floating-point labels are class probabilities, so they")
    else:
        check_per_example(targets, logits, "integer labels are class indices, so they")


def check_classes(labels: Tensor, num_classes: int) -> None:
    check_all(
        (labels >= 0) & (labels < num_classes), f"labels must be class indices from 0 to {num_classes - 1}"
    )
