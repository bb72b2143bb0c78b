"""Backbones come from a hub on loopback, which serves files by name and lists none."""

import errno
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import tiny
import transformers
from huggingface_hub import constants
from tiny import FP32

from diki import Bank, DikiError
from diki.backbone.checkpoint import Checkpoint
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone

NAME = "maker/tiny"
COMMIT = "a" * 40


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        self.server.asked.append(file.name)
        is_known = self.path.startswith(f"/{NAME}/resolve/")
        found = is_known and file.is_file()
        content = file.read_bytes() if found else b""
        self.send_response(403 if file.name in self.server.refused else 200 if found else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        if self.server.is_gated:
            self.send_header("X-Error-Code", "GatedRepo")
        elif not found and self.server.names_errors:
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture(params=["the hub", "a mirror"])
def hub(request, siglip, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.folder = shutil.copytree(siglip, tmp_path / "model")
        server.asked, server.refused, server.is_gated = [], set(), False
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


def test_a_gated_model_says_how_to_get_in(hub):
    hub.is_gated, hub.refused = True, {"config.json"}
    with pytest.raises(DikiError, match=r"is gated.*HF_TOKEN"):
        Checkpoint.find(NAME)


def test_a_model_for_another_library_says_so(hub):
    (hub.folder / "config.json").unlink()
    with pytest.raises(DikiError, match=r"has no config\.json.*open_clip"):
        Checkpoint.find(NAME)


def test_naflex_is_refused_by_that_name(hub):
    (hub.folder / "config.json").write_text('{"model_type": "siglip2"}')
    with pytest.raises(DikiError, match=r"NaFlex.*siglip2-base-patch16-224"):
        Checkpoint.find(NAME)


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "full"), RuntimeError("Data processing: No space left on device (28)")],
)
def test_a_full_disk_is_not_blamed_on_the_network(monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(DikiError, match=r"disk is full.*HF_HOME"):
        Checkpoint.find(NAME)


def cache_the_image_tower():
    for file in ("config.json", "model.safetensors", "preprocessor_config.json"):
        huggingface_hub.hf_hub_download(NAME, file)


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_a_cache_without_the_tokenizer_gets_it(hub, family, request):
    hub.folder = request.getfixturevalue(family)
    cache_the_image_tower()
    ours, local = (Backbone.load(name, Hardware.choose(**FP32)) for name in (NAME, hub.folder))
    assert ours.encode_texts(["cat", "dog"]).equal(local.encode_texts(["cat", "dog"]))


def test_offline_a_cache_without_the_tokenizer_answers_only_taught_labels(hub, bank, monkeypatch):
    cache_the_image_tower()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shipped = Bank.create(bank.path.with_name("shipped"), backbone=NAME, **FP32)
    shutil.copy(bank.path / "tasks/warm.safetensors", shipped.path / "tasks")
    assert shipped.predict(tiny.images("warm"))[0].label == "red"
    with pytest.raises(DikiError, match=r"lacks the tokenizer.*go online"):
        shipped.predict(tiny.images("warm"), labels=["cat", "dog"])


def test_a_folder_without_a_tokenizer_is_not_given_an_empty_one(clip, tmp_path):
    folder = shutil.copytree(clip, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(DikiError, match="has no tokenizer"):
        Backbone.load(folder, Hardware.choose(**FP32)).encode_texts(["cat", "dog"])


def test_a_cache_with_some_of_the_shards_gets_the_rest(hub, siglip):
    (hub.folder / "model.safetensors").unlink()
    model = transformers.AutoModel.from_pretrained(siglip)
    model.save_pretrained(hub.folder, max_shard_size="100KB")
    first = min(hub.folder.glob("model-*.safetensors")).name
    for file in ("config.json", "preprocessor_config.json", "model.safetensors.index.json", first):
        huggingface_hub.hf_hub_download(NAME, file)
    assert Checkpoint.find(NAME).fingerprint == Checkpoint.find(siglip).fingerprint
