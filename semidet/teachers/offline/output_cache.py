"""A disk cache of the frozen models' outputs, keyed by the content of their weights and inputs."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from semidet.data.cache import DiskCache

# Increment when the same weights and inputs would give other outputs.
CACHE_VERSION = 1


class OutputCache:
    """Caches the outputs of one frozen `model`, so that resumed runs, reruns and folds share them."""

    def __init__(self, model: nn.Module) -> None:
        self._model_digest = _hash_tensors(str(CACHE_VERSION).encode(), model.state_dict().values())

    def load_or_compute(
        self, inputs: Sequence[Sequence[Tensor]], compute: Callable[[list[int]], Iterable[Tensor]]
    ) -> list[Tensor]:
        """Return one output for each entry of `inputs`.

        Args:
            inputs: The tensors that determine each output.
            compute: Maps the indices of the entries that are not cached to their outputs.
        """
        keys = [_hash_tensors(self._model_digest, tensors) for tensors in inputs]
        with closing(DiskCache("foundation-models")) as cache:
            serialized = {key: value for key in keys if (value := cache.get(key))}
            if missing := [index for index, key in enumerate(keys) if key not in serialized]:
                computed = {
                    keys[index]: save({"output": output.contiguous()})
                    for index, output in zip(missing, compute(missing), strict=True)
                }
                cache.update(computed)
                serialized |= computed
        return [load(serialized[key])["output"] for key in keys]


def _hash_tensors(prefix: bytes, tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256(prefix)
    for tensor in tensors:
        digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
