"""The exponential moving average (EMA) update of a teacher's weights."""

import torch
from torch import Tensor, nn

from semidet.errors import UserError


@torch.no_grad()
def ema_update(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    """Set `teacher = decay * teacher + (1 - decay) * student` in place, with fused kernels.

    This covers the parameters and buffers of the state dict. Floats are averaged, and integers, such as
    BatchNorm's batch count, are copied. Infinities average to NaN, so register a constant mask of -inf with
    `persistent=False`. Either model may be wrapped by DDP or `torch.compile`.

    Args:
        teacher: The model to update, in float32 or float64.
        student: A model of the same architecture, in any precision and on any device.
        decay: The weight of the teacher's current values, in [0, 1].

    Raises:
        UserError: If an argument violates these requirements. The teacher is then unchanged.
    """
    if not 0 <= decay <= 1:
        raise UserError(f"decay must be between 0 and 1, such as 0.999; got {decay}")
    teacher_state, student_state = _collect_state_tensors(teacher), _collect_state_tensors(student)
    if teacher_state.keys() != student_state.keys():
        name = min(teacher_state.keys() ^ student_state.keys())
        model_name = "teacher" if name in teacher_state else "student"
        raise UserError(
            f"teacher and student must be the same model, but only the {model_name} has {name!r}. "
            "Create the teacher with copy.deepcopy"
        )

    # Keyed by identity, so that a tied weight is updated once.
    averaged: dict[int, tuple[Tensor, Tensor]] = {}
    copied: dict[int, tuple[Tensor, Tensor]] = {}
    for name, target in teacher_state.items():
        source = student_state[name]
        dtype = target.dtype
        if target.shape != source.shape:
            raise UserError(
                f"teacher and student must be the same model, but {name!r} has shape "
                f"{tuple(target.shape)} in the teacher and {tuple(source.shape)} in the student"
            )
        if dtype.is_floating_point and dtype.itemsize < 4:
            raise UserError(
                f"the teacher's {name!r} is {dtype}, in which small EMA updates round to zero. "
                "Keep the teacher in float32 and run it under autocast"
            )
        if source.dtype != dtype or source.device != target.device:
            source = source.to(target)
        group = averaged if dtype.is_floating_point or dtype.is_complex else copied
        group[id(target)] = target, source

    if averaged:
        targets, sources = zip(*averaged.values(), strict=True)
        torch._foreach_lerp_(targets, sources, 1 - decay)
    if copied:
        targets, sources = zip(*copied.values(), strict=True)
        torch._foreach_copy_(targets, sources)


def _collect_state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict's tensors, without the hooks and detaching that make `state_dict` slow."""
    tensors: dict[str, Tensor] = {}
    pending = [("", model)]
    while pending:
        prefix, module = pending.pop()
        for name, parameter in module._parameters.items():
            if parameter is not None:
                tensors[prefix + name] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                tensors[prefix + name] = buffer
        for name, child in module._modules.items():
            if child is not None:
                # The names under which DDP and torch.compile keep the model that they wrap.
                is_wrapper = name in ("module", "_orig_mod") and len(module._modules) == 1
                pending.append((prefix if is_wrapper else f"{prefix}{name}.", child))
    return tensors
