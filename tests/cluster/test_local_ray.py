import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import find_free_port, is_listening, run_background_process, wait_until

USER, PASSWORD = "tester", "not-a-real-password"
# A subprocess, because another test module may leave this process connected to Ray.
WRITE_FROM_WORKERS = """
import fsspec
from vocab_ray.cluster.executor import open_executor
from vocab_ray.cluster.settings import ClusterSettings
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.data.sources import find_sources

def write_object(name):
    fsspec.filesystem("s3").pipe(f"bucket/{name}.txt", b"content")
    return name

fsspec.filesystem("s3").mkdir("bucket")
write_object("a")
assert len(find_sources("s3://bucket/*", CorpusSettings())) == 1
with open_executor(ClusterSettings(address="local")) as executor:
    assert list(executor.map(write_object, iter("abc"))) == ["a", "b", "c"]
assert len(find_sources("s3://bucket/*", CorpusSettings())) == 3  # not the cached listing
"""


@pytest.mark.skipif(not shutil.which("minio"), reason="needs minio, an S3 server")
def test_workers_use_the_credentials_in_the_home_directory(tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws" / "credentials").write_text(
        f"[default]\naws_access_key_id = {USER}\naws_secret_access_key = {PASSWORD}\n"
    )
    port = find_free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    server = ["minio", "server", tmp_path / "s3", f"--address=127.0.0.1:{port}"]
    with run_background_process(server, tmp_path / "s3.log", env=environment):
        wait_until(lambda: is_listening(port))
        result = subprocess.run(
            [sys.executable, "-c", WRITE_FROM_WORKERS], env=environment, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "ray_bootstrap_config.yaml").exists()
