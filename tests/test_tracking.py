"""MLflow's stores, and the helper process that writes the embedded one."""

import json
import os
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import s3fs
from alembic import command
from mlflow.server.security_utils import get_default_allowed_hosts, is_allowed_host_header
from mlflow.store.db import utils as database_utils

from mlflow import MlflowClient
from tests.support.processes import ROOT, find_free_port, is_listening, run_background_process, wait_until
from vocab_ray import VocabRayError
from vocab_ray.background import submit_background_call
from vocab_ray.storage import remote
from vocab_ray.tracking import Tracker


def test_tracker_writes_nothing_before_the_first_run(tmp_path):
    tracker = Tracker(None, tmp_path)
    assert not list(tmp_path.iterdir())
    with tracker.start_run("key", {}):
        assert (tmp_path / "mlflow.db").stat().st_size


def test_tracker_leaves_no_database_if_its_creation_is_interrupted(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("vocab_ray.tracking.submit_background_call", interrupt)
    with pytest.raises(KeyboardInterrupt), Tracker(None, tmp_path).start_run("key", {}):
        pass
    assert not list(tmp_path.iterdir())


def test_helper_process_survives_errors_and_restarts_after_exit():
    pid = submit_background_call(os.getpid).result()
    assert pid != os.getpid()
    with pytest.raises(VocabRayError, match="invalid literal"):
        submit_background_call(int, "x").result()
    submit_background_call(os.write, 1, b"library output").result()
    assert submit_background_call(os.getpid).result() == pid
    with pytest.raises(VocabRayError, match="status 3"):
        submit_background_call(os._exit, 3).result()
    assert submit_background_call(os.getpid).result() != pid


def record_run(directory, key="key", uri=None):
    with Tracker(uri, directory).start_run(key, {}):
        pass
    return f"sqlite:///{directory}/mlflow.db"


def read_schema_revision(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT version_num FROM alembic_version").fetchone()


def test_tracker_rejects_a_deleted_experiment_before_the_run(tmp_path):
    client = MlflowClient(record_run(tmp_path))
    client.delete_experiment("1")
    with pytest.raises(VocabRayError, match=r"is deleted; restore it with .* --experiment-id 1"):
        Tracker(None, tmp_path)
    client.restore_experiment("1")
    record_run(tmp_path, "second key")
    assert len(client.search_runs(["1"])) == 2


def test_tracker_upgrades_the_database_of_an_earlier_mlflow(tmp_path):
    (original_directory := tmp_path / "original").mkdir()
    record_run(original_directory)
    # MLflow caches each opened store, so the older database needs a path that it has not opened.
    path = shutil.copytree(original_directory, tmp_path / "100% older") / "mlflow.db"
    command.downgrade(database_utils._get_alembic_config(f"sqlite:///{tmp_path}/100%25 older/mlflow.db"), "-1")
    assert read_schema_revision(path) != read_schema_revision(original_directory / "mlflow.db")
    record_run(path.parent)
    assert read_schema_revision(path) == read_schema_revision(original_directory / "mlflow.db")
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT status FROM runs").fetchall() == [("FINISHED",)] * 2


@pytest.mark.skipif(not shutil.which("minio"), reason="needs minio")
def test_embedded_store_logs_artifacts_to_s3(tmp_path, monkeypatch):
    port, password = find_free_port(), "not-a-real-password"
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER"), "off"),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"), "tester"),
        **dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"), password),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)  # a cached client would keep this endpoint
    server_command = ["minio", "server", tmp_path / "s3", f"--address=127.0.0.1:{port}"]
    with run_background_process(server_command, tmp_path / "minio.log", env=os.environ | {"HOME": str(tmp_path)}):
        wait_until(lambda: is_listening(port))
        (store := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
        (tmp_path / "report.html").write_text("report")
        directory = remote.resolve_path("s3://bucket/run")
        try:
            with (tracker := Tracker(None, directory)).start_run("key", {}):
                tracker.log_result({"loss": 1}, [tmp_path / "report.html"])
        finally:
            shutil.rmtree(remote.LOCAL_ROOT, ignore_errors=True)
        assert list(store.cat("bucket/run/mlflow-artifacts/*/artifacts/report.html").values()) == [b"report"]


@pytest.fixture
def tracking_mock():
    """Yield the URL of a server that has no experiment and can only create one, and the names that it received."""
    created_names = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(404, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "not implemented by the mock"})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not self.path.endswith("/experiments/create"):
                return self.do_GET()
            created_names.append(body["name"])
            self.send_json(200, {"experiment_id": "7"})

        def send_json(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", created_names
        server.shutdown()


def test_databricks_needs_and_uses_an_absolute_experiment_name(tracking_mock, tmp_path, monkeypatch):
    url, created_names = tracking_mock
    monkeypatch.setenv("DATABRICKS_HOST", url)
    monkeypatch.setenv("DATABRICKS_TOKEN", "not-a-real-token")
    monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")  # no other credential provider is tried
    with pytest.raises(VocabRayError, match="MLFLOW_EXPERIMENT_NAME set to a workspace path"):
        Tracker("databricks", tmp_path)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/tester/notes")
    Tracker("databricks", tmp_path)
    assert created_names == ["/Users/tester/notes"]


def test_outage_message_gives_the_cause_without_the_password(tracking_mock, tmp_path, capsys):
    url, created_names = tracking_mock
    record_run(tmp_path, uri=url)
    assert created_names == ["vocab-ray"]
    assert "not implemented by the mock" in capsys.readouterr().err
    with pytest.raises(VocabRayError, match=r"127\.0\.0\.1") as error:
        Tracker(f"nonsense://tester:secret@127.0.0.1:{find_free_port()}", tmp_path)
    assert "secret" not in str(error.value)


def test_start_script_allows_the_host_names_of_this_machine(tmp_path):
    (tmp_path / "mlflow").write_text('#!/bin/sh\nprintf %s "$MLFLOW_SERVER_ALLOWED_HOSTS"')
    (tmp_path / "mlflow").chmod(0o755)
    patterns = subprocess.check_output(
        [ROOT / "mlflow" / "start.sh", tmp_path, "5000", "tracking.example"],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    ).split(",")
    for host in ("tracking.example:5000", "ip-10-0-0-7.ec2.internal:5000"):
        assert is_allowed_host_header(patterns, host)
        assert not is_allowed_host_header(get_default_allowed_hosts(), host)
    for host in (f"{os.uname().nodename}:5000", "localhost:5000", "[::1]:5000", "172.20.0.1:5000", "10.0.0.7"):
        assert is_allowed_host_header(patterns, host), host
    for host in ("other.example:5000", "10.example", "tracking.example.other.example"):
        assert not is_allowed_host_header(patterns, host), host
