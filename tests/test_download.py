"""Backbones come from a hub on loopback, which serves files by name and lists none."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers
from huggingface_hub import constants
from tiny import FP32

from diki import DikiError
from diki.backbone.checkpoint import Checkpoint
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone

NAME = "maker/tiny"
COMMIT = "a" * 40


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        self.server.asked.append(file.name)
        found = self.path.startswith(f"/{NAME}/resolve/") and file.is_file()
        content = file.read_bytes() if found else b""
        self.send_response(403 if file.name in self.server.refused else 200 if found else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        if not found and self.server.names_errors:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture(params=["the hub", "a mirror"])
def hub(request, siglip, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.folder = shutil.copytree(siglip, tmp_path / "model")
        server.asked, server.refused = [], set()
        server.names_errors = request.param == "the hub"
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_backbone_downloads_once(hub, siglip):
    ours, local = (Backbone.load(name, Hardware.choose(**FP32)) for name in (NAME, siglip))
    assert ours.checkpoint.revision == COMMIT
    assert ours.encode_texts(["dog"]).equal(local.encode_texts(["dog"]))
    hub.asked.clear()
    assert Checkpoint.find(NAME) == Checkpoint.find(NAME, COMMIT) == ours.checkpoint
    assert hub.asked == []


def test_a_download_of_shards_that_breaks_off_is_finished_next_time(hub, siglip):
    (hub.folder / "model.safetensors").unlink()
    model = transformers.AutoModel.from_pretrained(siglip)
    model.save_pretrained(hub.folder, max_shard_size="100KB")
    *_, last = sorted(hub.folder.glob("model-*.safetensors"))
    hub.refused.add(last.name)
    with pytest.raises(DikiError, match="could not be downloaded"):
        Checkpoint.find(NAME)
    hub.refused.clear()
    assert Checkpoint.find(NAME).fingerprint == Checkpoint.find(siglip).fingerprint


def test_an_unsupported_model_is_refused_before_its_weights_come(hub):
    transformers.BertConfig().save_pretrained(hub.folder)
    with pytest.raises(DikiError, match="is a 'bert' model"):
        Checkpoint.find(NAME)
    assert set(hub.asked) == {"config.json"}


def test_a_mistyped_name_says_so(hub):
    with pytest.raises(DikiError, match=r"maker/tyni .*no such model"):
        Checkpoint.find("maker/tyni")
