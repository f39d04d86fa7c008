"""Shampoo (Gupta, Koren and Singer, 2018) for convolutions and linear layers.

A layer's channels are strongly correlated, so AdamW's updates have low rank. Preconditioning each
axis of the update makes a short run more sample-efficient.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
UPDATE_RMS = 0.2  # the root mean square of an update at lr=1, approximately that of AdamW
COVARIANCE_INTERVAL_STEPS = 4
COVARIANCE_EMA_WEIGHT = 0.1
PRECONDITIONER_INTERVAL_STEPS = 48
EARLY_PRECONDITIONER_STEPS = (4, 8, 16)
RMS_EMA_WEIGHT = 0.01
DAMPING = 0.03  # relative to the mean eigenvalue
MAX_PRECONDITIONER_DIM = 512  # The inverse root has cubic cost, so a longer axis is not preconditioned.


class Shampoo(torch.optim.AdamW):
    """Applies Shampoo to the parameter groups with a nonzero "places", and AdamW to the others.

    Each group has two extra keys, which checkpoints store. "places" is the number of spatial positions per
    input channel of a linear layer, or 1. "bf16" allows preconditioning in bfloat16. Shampoo overwrites the
    gradients of its groups.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["places"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            for weight in group["params"] if group["places"] else ():
                if weight.grad is not None:
                    _update_parameter(weight, weight.grad, self.state[weight], group)


def _update_parameter(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
) -> None:
    if weight.ndim == 4:  # Order the axes as in the channels-last memory format.
        weight = weight.permute(0, 2, 3, 1)
        gradient = gradient.permute(0, 2, 3, 1)
    last_dimension = group["places"] if group["places"] > 1 else weight.shape[-1]
    gradient = gradient.reshape(len(weight), -1, last_dimension)
    if not state:
        state.update(step=torch.zeros(()), size=gradient.new_zeros(()), momentum=torch.zeros_like(gradient))
    step = int(state["step"])
    state["step"] = torch.tensor(step + 1.0)  # Keep it on the CPU, also after `load_state_dict`.
    state["momentum"].lerp_(gradient, 1 - MOMENTUM)
    # Nesterov momentum.
    update = gradient.lerp_(state["momentum"], MOMENTUM).to(torch.bfloat16 if group["bf16"] else weight.dtype)

    axes = [axis for axis, length in enumerate(update.shape) if 1 < length <= MAX_PRECONDITIONER_DIM]
    if step % COVARIANCE_INTERVAL_STEPS == 0:
        weight.mul_(1 - COVARIANCE_INTERVAL_STEPS * group["lr"] * group["weight_decay"])
        for axis in axes:
            step_covariance = _compute_covariance(update, axis)
            covariance = state.setdefault(f"covariance_{axis}", step_covariance).lerp_(
                step_covariance, COVARIANCE_EMA_WEIGHT
            )
            if step % PRECONDITIONER_INTERVAL_STEPS == 0 or step in EARLY_PRECONDITIONER_STEPS:
                state[f"root_{axis}"] = _compute_inverse_root(covariance)
    for axis in axes:
        update = _precondition_axis(axis, state[f"root_{axis}"].to(update.dtype), update)

    flat_update = update.float().flatten()
    rms = (flat_update @ flat_update).div_(len(flat_update)).sqrt_()
    average_rms = state["size"].lerp_(rms, RMS_EMA_WEIGHT)
    # The lower bound makes the update decay with the momentum when the gradient vanishes.
    scale = torch.maximum(rms, average_rms / 2).add_(1e-8)
    weight.addcdiv_(flat_update.view(weight.shape), scale, value=-group["lr"] * UPDATE_RMS)


def _compute_covariance(update: Tensor, axis: int) -> Tensor:
    """Return the covariance of `update` along `axis`, scaled to a mean eigenvalue of 1."""
    rows = update.movedim(axis, 0).flatten(1)
    covariance = (rows @ rows.T).float()
    return covariance * (len(covariance) / covariance.trace().clamp(min=1e-30))


def _compute_inverse_root(covariance: Tensor) -> Tensor:
    """Return the inverse fourth root of the damped `covariance`."""
    # Damping before the decomposition also removes the zero eigenvalues of dead channels.
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.cpu() + DAMPING * torch.eye(len(covariance)))
    return ((eigenvectors * eigenvalues.clamp(min=DAMPING) ** -0.25) @ eigenvectors.T).to(covariance.device)


def _precondition_axis(axis: int, root: Tensor, update: Tensor) -> Tensor:
    """Multiply the 3-D `update` along `axis` by the symmetric `root`, without transposing it."""
    if axis == 0:
        return (root @ update.flatten(1)).view(update.shape)
    return root @ update if axis == 1 else update @ root
