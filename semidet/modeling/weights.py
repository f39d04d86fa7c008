"""Downloading and loading of pretrained weights. A failure is an error, never a random initialization."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.hub import load_state_dict_from_url
from torchvision import models

from semidet.errors import UserError
from semidet.modeling.families import build_adapter
from semidet.modeling.timm_backbone import TimmBackbone, convert_classifier_weights, get_pretrained_config

# A longer HF_HUB_ETAG_TIMEOUT, as set for some mirrors, overflows httpcore's selector on a new connection.
MAX_HUB_TIMEOUT_SECONDS = 86_400
# In order of preference.
HUB_FILENAMES = ("model.safetensors", "pytorch_model.bin")
COCO_CLASS_COUNT = 91
RETINANET_ANCHOR_COUNT = 9


def download_weights(name: str, setting_name: str = "weights") -> dict[str, Tensor]:
    """Return a pretrained state dict, from the client's cache or else from the network.

    Args:
        name: A torchvision detection builder, for its COCO weights, or a timm model such as
            "resnet18.tv_in1k".
        setting_name: The setting that accepts a local file instead, for error messages.

    Raises:
        UserError: If `name` has no pretrained weights, or the download fails.
    """
    repository = None
    if name in models.list_models(models.detection):
        url = models.get_model_weights(name).COCO_V1.url
    else:
        config = get_pretrained_config(name)
        repository = config.hf_hub_id
        url = f"https://huggingface.co/{repository}" if repository else config.url
        if not url:
            raise UserError(
                f"timm has no pretrained weights for {name!r}. "
                f"Pass {setting_name}=FILE or {setting_name}=random."
            )
    try:
        if repository:
            filenames = [config.hf_hub_filename] if config.hf_hub_filename else HUB_FILENAMES
            return _load_file(_download_from_hub(repository, filenames))
        has_hash = url.endswith(".pth")  # the suffix in the name of a ".pth.tar" file is an epoch count
        return dict(
            load_state_dict_from_url(url, None, "cpu", progress=False, check_hash=has_hash, weights_only=True)
        )
    except Exception as error:  # The two clients have no common base exception.
        raise UserError(
            f"The pretrained weights {name!r} could not be downloaded ({type(error).__name__}). "
            f"Check the name and the network, or get them from {url} and pass {setting_name}=FILE."
        ) from error


def download_transformers_model(repository: str) -> Path:
    """Return a local directory with the `config.json` and `model.safetensors` of a hub `repository`.

    Raises:
        UserError: If the files are not cached and the download fails.
    """
    try:
        _download_from_hub(repository, ["config.json"])
        return _download_from_hub(repository, ["model.safetensors"]).parent
    except Exception as error:  # The hub client raises the exceptions of several libraries.
        raise UserError(
            f"It could not be downloaded ({type(error).__name__}). Check the network, or copy "
            f"https://huggingface.co/{repository} into the Hugging Face cache."
        ) from error


def _download_from_hub(repository: str, filenames: Sequence[str]) -> Path:
    """Return the local path of the first of `filenames` that the cache has, or else that the hub has."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    for filename in filenames:
        if isinstance(path := hub.try_to_load_from_cache(repository, filename), str):
            return Path(path)
    hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    # Without a network this request fails at once, whereas the download would retry for 20 s. Any HTTP
    # status proves that the hub is reachable, and the download retries the transient ones, such as 429.
    with suppress(HfHubHTTPError):
        hub.get_hf_file_metadata(
            hub.hf_hub_url(repository, filenames[0]), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT
        )
    for filename in filenames[:-1]:
        with suppress(RemoteEntryNotFoundError):
            return Path(hub.hf_hub_download(repository, filename))
    return Path(hub.hf_hub_download(repository, filenames[-1]))


def _load_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path, backend="pread")  # the mmap backend requires a UTF-8 path
    return torch.load(path, "cpu", weights_only=True)


def is_coco_detector(state_dict: Mapping[str, Tensor]) -> bool:
    """Return whether `state_dict` is a Faster R-CNN or RetinaNet with torchvision's COCO class layer."""
    row_counts = {
        "roi_heads.box_predictor.cls_score.bias": COCO_CLASS_COUNT,
        "head.classification_head.cls_logits.bias": COCO_CLASS_COUNT * RETINANET_ANCHOR_COUNT,
    }
    return any(key in state_dict and len(state_dict[key]) == count for key, count in row_counts.items())


def read_state_dict(path: Path, setting_name: str = "weights") -> dict[str, Tensor]:
    """Read a .safetensors or .pth file without running code from it.

    Raises:
        UserError: If `path` is not a readable state dict. The message names `setting_name`.
    """
    try:
        return {key: tensor.detach() for key, tensor in _load_file(path).items()}
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UserError(
            f"{setting_name}={path} can't be read ({reason}). "
            "Name a state dict saved as .safetensors or .pth."
        ) from error


def load_pretrained(detector: Any, state_dict: dict[str, Tensor], source: str) -> None:
    """Load a detector's weights except its class-specific layers, or a classifier's into the backbone body.

    Raises:
        UserError: If `state_dict` is for another architecture. The message calls it `source`.
    """
    if any(key.startswith("backbone.") for key in state_dict):
        return transfer_weights(detector, state_dict, {}, source)
    backbone = detector.backbone
    if isinstance(backbone, TimmBackbone):
        try:
            state_dict = convert_classifier_weights(backbone, state_dict)
        except (RuntimeError, KeyError) as error:
            raise _make_mismatch_error(source, _get_first_mismatch(error)) from error
    elif not hasattr(backbone, "body"):
        raise _make_mismatch_error(source, "SSD takes only a whole detector's weights.")
    else:
        absent_stages = [f"layer{stage}." for stage in (2, 3, 4) if f"layer{stage}" not in backbone.body]
        state_dict = {
            key.removeprefix("features."): tensor
            for key, tensor in state_dict.items()
            if not key.startswith(("fc.", "classifier.", *absent_stages))
        }
    _load_strictly(backbone.body, state_dict, source)


def transfer_weights(
    detector: nn.Module, state_dict: dict[str, Tensor], label_map: Mapping[int, int], source: str
) -> None:
    """Load the weights of a detector with the same architecture and other classes.

    A new class keeps the initial classification weights of `detector`, and starts from the mean box
    regression weights of the source's classes.

    Args:
        label_map: The label in `detector` of each source label to transfer.
        source: What error messages call `state_dict`.

    Raises:
        UserError: If `state_dict` is for another architecture, or lacks a label of `label_map`.
    """
    adapter = build_adapter(detector)
    initial_state = detector.state_dict()
    state_dict = dict(state_dict)
    assert adapter.num_classes
    outputs_per_class = adapter.class_layers
    for module_name, layer in detector.named_modules():
        if layer not in outputs_per_class:
            continue
        for key in (f"{module_name}.weight", f"{module_name}.bias"):
            shape = (-1, adapter.num_classes + 1, outputs_per_class[layer])
            new_rows = initial_state[key].clone().unflatten(0, shape)
            if label_map:
                max_label = max(label_map)
                source_rows = _unflatten_by_class(state_dict.get(key), new_rows, max_label)
                if source_rows is None:
                    reason = f"{key} is missing, or has no rows for the label {max_label}."
                    raise _make_mismatch_error(source, reason)
                row_map = dict(label_map)
                if outputs_per_class[layer] > 1:  # box regression, whose background rows may be untrained
                    new_rows[:] = source_rows[:, 1:].double().mean(1, keepdim=True)
                elif adapter.has_background_logit:
                    row_map[0] = 0
                new_rows[:, list(row_map.values())] = source_rows[:, list(row_map)]
            state_dict[key] = new_rows.flatten(0, 2)
    _load_strictly(detector, state_dict, source)


def _unflatten_by_class(tensor: Tensor | None, template: Tensor, max_label: int) -> Tensor | None:
    """Reshape `tensor` to (anchors, classes, outputs, ...) like `template`, with any number of classes.

    Return None if its shape is incompatible, or it has no rows for `max_label`.
    """
    if tensor is None or tensor.shape[1:] != template.shape[3:]:
        return None
    class_count, remainder = divmod(len(tensor), template.shape[0] * template.shape[2])
    if remainder or class_count <= max_label:
        return None
    return tensor.to(template).unflatten(0, (-1, class_count, template.shape[2]))


def _load_strictly(module: nn.Module, state_dict: dict[str, Tensor], source: str) -> None:
    try:
        # Loading, unlike comparing keys, lets torchvision translate the keys of its older releases.
        missing_keys, unexpected_keys = module.load_state_dict(state_dict, strict=False)
    except RuntimeError as error:
        raise _make_mismatch_error(source, _get_first_mismatch(error)) from error
    if keys := missing_keys + unexpected_keys:
        raise _make_mismatch_error(source, f"{len(keys)} keys are missing or unexpected, such as {keys[0]}.")


def _get_first_mismatch(error: Exception) -> str:
    """Return the line after the heading of a `load_state_dict` error, or the only line of another."""
    return f"{str(error).splitlines()[:2][-1].strip():.200}"


def _make_mismatch_error(source: str, reason: str) -> UserError:
    return UserError(
        f"The weights {source} do not fit this model: {reason} Set model= and backbone= to match."
    )
