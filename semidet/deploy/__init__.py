"""The model file and its migrations, ONNX export and the standalone script."""

from semidet.deploy.model_file import (
    MODEL_FILE,
    SavedModel,
    get_model_name,
    get_model_path,
    is_external_weights_file,
    load_model,
    read_header,
    save_model,
)

__all__ = [
    "MODEL_FILE",
    "SavedModel",
    "get_model_name",
    "get_model_path",
    "is_external_weights_file",
    "load_model",
    "read_header",
    "save_model",
]
