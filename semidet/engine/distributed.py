"""Collective operations between the ranks of a run. A single process has a world size of 1."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import Tensor, distributed, nn

from semidet.utils.tensors import apply_flattened


class DistributedContext:
    """One rank's view of the process group. Every rank must call the methods in the same order."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.rank = fabric.global_rank
        self.world_size = fabric.world_size
        self.is_main_process = fabric.is_global_zero
        if self.world_size > 1:  # Augmentation seeds depend on RANK, which only torchrun sets.
            os.environ["RANK"] = str(self.rank)

    def barrier(self) -> None:
        """Wait until every rank has called this method."""
        self.all_gather(None)

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of each rank, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def gather_on_main[Value](self, value: Value) -> list[Value]:
        """Return the `value` of each rank on the main rank, and an empty list on the others."""
        values = [value] * self.world_size if self.is_main_process else []
        if self.world_size > 1:
            distributed.gather_object(value, values or None, dst=0)
        return values

    @torch.no_grad()
    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Average `tensors` over the ranks in place, with one collective call."""
        if self.world_size > 1 and tensors:
            apply_flattened(tensors, lambda flat: self.fabric.strategy.all_reduce(flat, reduce_op="mean"))

    def wrap_ddp(self, parameters: Sequence[nn.Parameter]) -> Callable[[Callable[[], Any]], Any]:
        """Return a function that runs a forward pass whose gradients of `parameters` DDP then averages."""
        return self.fabric.setup_module(_ParameterContainer(parameters), move_to_device=False)


class _ParameterContainer(nn.Module):
    """Exposes only parameters to DDP, which would otherwise broadcast the buffers and move the inputs."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.parameter_list = nn.ParameterList(parameters)

    def forward(self, forward_pass: Callable[[], Any]) -> Any:
        return forward_pass()
