"""Downloads from a mock of the Hugging Face hub on the loopback interface."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save

from semidet import UserError
from semidet.modeling import weights

STATE = {"weight": torch.arange(3.0)}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = self.server.files.get(self.path)
        status = self.server.error_statuses.pop() if self.server.error_statuses else 200 if body else 404
        self.send_response(status)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", '"etag"')
        self.send_header("Content-Length", len(body) if status == 200 else 0)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.error_statuses = {}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)  # beyond the range of a selector
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_download_retries_after_http_429_and_is_cached(hub):
    hub.files["/timm/resnet18.tv_in1k/resolve/main/model.safetensors"] = save(STATE)
    hub.error_statuses = [429, 429]
    torch.testing.assert_close(weights.download_weights("resnet18.tv_in1k"), STATE)
    hub.files.clear()
    torch.testing.assert_close(weights.download_weights("resnet18.tv_in1k"), STATE)


def test_download_uses_the_repository_that_timm_names_and_falls_back_to_a_pickle(hub):
    repositories = {name: timm.models.get_pretrained_cfg(name).hf_hub_id for name in timm.list_pretrained()}
    name = next(name for name, path in repositories.items() if path and not path.startswith("timm/"))
    torch.save(STATE, buffer := io.BytesIO())
    hub.files[f"/{repositories[name]}/resolve/main/pytorch_model.bin"] = buffer.getvalue()
    torch.testing.assert_close(weights.download_weights(name), STATE)


def test_missing_weights_raise_an_error_that_names_the_file_option(hub):
    with pytest.raises(UserError, match=r"timm/resnet18\.tv_in1k and pass weights=FILE"):
        weights.download_weights("resnet18.tv_in1k")
