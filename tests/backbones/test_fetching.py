"""Fetching encoders from a hub on loopback, which serves tiny ones or says nothing."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save

import hirom_torch as hr
from hirom_torch._util import fetching

from .. import samples

REVISION = "a" * 40
TEXT, IMAGE = "makers/words", "timm/test_efficientnet.r160_in1k"
LABELS = hr.Hierarchy.from_paths(["a", "b"])


class Hub(ThreadingHTTPServer):
    """It has `files` at `REVISION` alone, so that whatever loads has asked for that."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Answer)
        self.files = {f"/{name}/resolve/{REVISION}/{file}": data for (name, file), data in files.items()}
        self.requests, self.is_silent, self.closing = [], False, threading.Event()

    def downloads(self):
        return [path.partition(f"{REVISION}/")[2] for method, path in self.requests if method == "GET"]


class Answer(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        if self.server.is_silent:
            self.server.closing.wait()
            return

        data = self.server.files.get(self.path, b"")
        self.send_response(200 if data else 404)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A sentence encoder that reads 16 of its 32 positions, and an image encoder."""
    folder = samples.write_transformer(tmp_path_factory.mktemp("words"))
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    configs = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 16},
    }
    files = {(TEXT, path.name): path.read_bytes() for path in folder.iterdir()}
    files |= {(TEXT, file): json.dumps(config).encode() for file, config in configs.items()}
    return files | {(IMAGE, fetching.WEIGHTS): save(timm.create_model(IMAGE.removeprefix("timm/")).state_dict())}


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    for name in (TEXT, IMAGE):
        sizes = {file: len(data) for (own, file), data in published.items() if own == name}
        monkeypatch.setitem(fetching.PINNED, name, fetching.Snapshot(REVISION, sizes))

    with Hub(published) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.closing.set()
        server.shutdown()


def encoder(name):
    return hr.HierarchicalClassifier.from_pretrained(name, LABELS)


@pytest.mark.parametrize("name", [TEXT, IMAGE])
def test_a_default_encoder_comes_once_at_its_revision_and_then_needs_no_hub(name, hub):
    first = encoder(name).backbone.state_dict()
    assert sorted(hub.downloads()) == sorted(fetching.PINNED[name].sizes)

    hub.requests.clear()
    torch.testing.assert_close(encoder(name).backbone.state_dict(), first, rtol=0, atol=0)
    assert hub.requests == []


@pytest.mark.parametrize("damage", ["missing", "dangling", "cut", "cut and unlinked"])
@pytest.mark.parametrize("file", ["sentence_bert_config.json", fetching.WEIGHTS])
def test_a_damaged_file_is_fetched_again(file, damage, hub, published):
    link = Path(fetching.fetched(TEXT), file)
    if "cut" in damage:
        link.write_bytes(link.read_bytes()[:10])
    if damage != "cut":
        (link.resolve() if damage == "dangling" else link).unlink()
    hub.requests.clear()

    assert encoder(TEXT).preprocessor.max_tokens == 16
    assert link.read_bytes() == published[TEXT, file]
    assert set(hub.downloads()) <= {file}


def test_another_file_than_the_published_one_is_refused(hub):
    hub.files[f"/{TEXT}/resolve/{REVISION}/sentence_bert_config.json"] = b"{}"
    with pytest.raises(hr.InputError, match="another sentence_bert_config.json"):
        encoder(TEXT)


@pytest.mark.parametrize("name", [fetching.SENTENCE_ENCODER, fetching.IMAGE_ENCODER, "makers/other", "timm/resnet18"])
def test_a_silent_hub_is_asked_only_once(name, hub, monkeypatch):
    hub.is_silent = True
    monkeypatch.setattr(fetching, "ANSWER_SECONDS", 0.5)
    with pytest.raises(hr.InputError, match="the cache lacks it, and the hub does not answer"):
        encoder(name)
    assert len(hub.requests) <= 1
