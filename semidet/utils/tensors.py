"""Tensor helpers, mostly for padded batches. None needs a host-device synchronization."""

import pickle
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Upload from pinned memory, without blocking."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Gather the entries at (B, N) `index` from each row of a (B, M) or (B, M, C) tensor."""
    if rows.ndim == 3:
        index = index[..., None].expand(-1, -1, rows.shape[2])
    return rows.gather(1, index)


def pad_rows(rows: Sequence[Tensor]) -> Tensor:
    """Zero-pad B tensors of shape (N_i, ...) to one (B, M, ...) tensor, with M >= 1 even if all are empty."""
    return pad_sequence([*rows, rows[0].new_zeros(1, *rows[0].shape[1:])], batch_first=True)[:-1]


def apply_flattened(tensors: Sequence[Tensor], function: Callable[[Tensor], Tensor]) -> None:
    """Apply `function` to `tensors` in place as one flat vector, so that a collective runs only once."""
    chunks = function(parameters_to_vector(tensors)).split([tensor.numel() for tensor in tensors])
    for tensor, chunk in zip(tensors, chunks, strict=True):
        tensor.copy_(chunk.view_as(tensor))


def pickle_to_tensor(value: object) -> Tensor:
    """Return the pickled `value` as a uint8 tensor, which reaches a worker process through shared memory."""
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8).clone()
