"""Downloads through the real hub client, from a mock hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

import vocab_ray
from vocab_ray.storage.base_files import list_companion_files
from vocab_ray.storage.files import read_json
from vocab_ray.storage.model_files import find_model

NAME, FIRST_COMMIT, SECOND_COMMIT = "owner/model", "a" * 40, "b" * 40
COMPANION_FILES = ["LICENSE", "Notice-and-License.md", "USAGE_POLICY", "additional_chat_templates/tools.jinja"]


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in models["llama"].iterdir() if "generation" not in path.name}
    files |= {name: name.encode() for name in [*COMPANION_FILES, "mtp.safetensors", "original/params.json"]}
    state = SimpleNamespace(main=FIRST_COMMIT, request_count=0, is_available=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.request_count += 1
            path = self.path.partition("?")[0]
            commit = next((commit for commit in (FIRST_COMMIT, SECOND_COMMIT) if commit in path), state.main)
            if "/resolve/" in path:
                body = files[path.split("/", 5)[5]]
            elif "/tree/" in path:
                entries = [(name, len(data), hashlib.sha1(data).hexdigest()) for name, data in files.items()]
                body = json.dumps([{"type": "file", "path": n, "size": s, "oid": h} for n, s, h in entries]).encode()
            else:
                body = json.dumps({"id": NAME, "sha": commit}).encode()
            self.send_response(200 if state.is_available else 403)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        overrides = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (overrides | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield state
        server.shutdown()


def cache_like_from_pretrained():
    for name in "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors":
        huggingface_hub.hf_hub_download(NAME, name)


def test_partial_cache_is_completed_at_its_revision_and_then_needs_no_request(hub):
    cache_like_from_pretrained()
    hub.main = SECOND_COMMIT
    files = find_model(NAME, with_weights=False).download(weights="safetensors")
    assert (files.revision, list_companion_files(files)) == (FIRST_COMMIT, COMPANION_FILES)
    assert files.list_shard_names() == ["model.safetensors", "mtp.safetensors"]
    assert not (files.directory / "original").exists()
    hub.request_count = 0
    assert (find_model(NAME, with_weights=True), hub.request_count) == (files, 0)


def test_partial_cache_is_used_when_the_hub_refuses(hub):
    cache_like_from_pretrained()
    hub.is_available = False
    assert find_model(NAME, with_weights=True).revision == FIRST_COMMIT


def test_revision_is_recorded_and_verify_uses_it(hub, documents, write_corpus, tmp_path):
    hub.main, output_directory = SECOND_COMMIT, tmp_path / "out"
    vocab_ray.vocab(f"{NAME}@{FIRST_COMMIT}", write_corpus(documents[:100]), output_directory, budget=10)
    record = read_json(output_directory / "base_model.json")
    assert (record["name"], record["revision"]) == (NAME, FIRST_COMMIT)
    assert (output_directory / "additional_chat_templates/tools.jinja").exists()
    assert vocab_ray.verify(output_directory, NAME)["passed"]
    assert not vocab_ray.verify(output_directory, f"{NAME}@{SECOND_COMMIT}")["passed"]
