"""A loopback mock of the Hugging Face Hub's repository, commit and Git LFS endpoints."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

from huggingface_hub import ModelCard

TOKEN, _COMMIT = "hf_not_a_real_token", "0" * 40


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.respond({"error": "Invalid credentials"}, 401)
        routes = {
            "/api/validate-yaml": lambda: self.respond({}),
            "/api/repos/create": self.create_repository,
            "/api/models/(.+)/tree/main": self.list_files,
            "/api/models/(.+)/preupload/main": self.select_upload_modes,
            "/api/models/(.+)/commit/main": self.apply_commit,
            "/api/models/(.+)": self.describe_repository,
            "/(.+).git/info/lfs/objects/batch": self.list_lfs_actions,
            "/lfs/(.+)": self.store_lfs_object,
            "/(.+)/resolve/[^/]+/(.+)": self.send_file,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, urlparse(self.path).path):
                return route(*match.groups())
        self.respond({"error": "Not found"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def respond(self, content, status=200):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("X-Repo-Commit", _COMMIT)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def create_repository(self):
        request = json.loads(self.body)
        name, repositories = "{organization}/{name}".format(**request), self.server.repositories
        status = 409 if name in repositories else 200
        repositories.setdefault(name, {"private": request.get("visibility") == "private", "files": {}})
        self.respond({"url": f"{self.server.url}/{name}"}, status)

    def describe_repository(self, name):
        repository = self.server.repositories[name]
        files = [{"rfilename": path} for path in repository["files"]]
        card = ModelCard(repository["files"].get("README.md", b"---\n{}\n---\n").decode())
        self.respond({"id": name, "private": repository["private"], "siblings": files, "cardData": card.data.to_dict()})

    def list_files(self, name):
        files = self.server.repositories[name]["files"]
        self.respond([{"type": "file", "path": path, "size": len(files[path]), "oid": _COMMIT} for path in files])

    def send_file(self, name, path):
        self.respond(self.server.repositories[name]["files"][path])

    def select_upload_modes(self, _):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.respond({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def list_lfs_actions(self, _):
        objects = json.loads(self.body)["objects"]
        for lfs_object in objects:
            lfs_object["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{lfs_object['oid']}"}}
        self.respond({"objects": objects})

    def store_lfs_object(self, _):
        self.server.lfs_objects[hashlib.sha256(self.body).hexdigest()] = self.body
        self.respond({})

    def apply_commit(self, name):
        files = self.server.repositories[name]["files"]
        for operation in map(json.loads, self.body.splitlines()):
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.lfs_objects[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        self.respond({"commitUrl": f"{self.server.url}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT})

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub():
    """Yield the server, whose `repositories` maps each name to its `private` flag and its `files`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.repositories, server.lfs_objects = f"http://127.0.0.1:{server.server_port}", {}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
