"""Reruns reuse only current results and never delete a user's changes."""

import subprocess
import sys
from unittest import mock

import fsspec
import pytest

import vocab_ray
from vocab_ray.cluster.connection import Cluster
from vocab_ray.storage import remote
from vocab_ray.storage.cache_versions import CACHE_VERSIONS
from vocab_ray.storage.output_directory import lock_output_directory
from vocab_ray.storage.stage_cache import StageCache, make_json_stage
from vocab_ray.storage.temporary import create_temporary_directory

KILLED_RUN = """
import os, pathlib, sys
from vocab_ray.storage import remote
from vocab_ray.storage.temporary import create_temporary_directory
with create_temporary_directory(pathlib.Path(sys.argv[1])) as directory:
    remote.LOCAL_ROOT.mkdir()
    print(directory, remote.LOCAL_ROOT, sep="\\n", flush=True)
    os._exit(0)
"""


@pytest.fixture(params=["local", "object store"])
def output_uri(request, tmp_path):
    with Cluster(None):  # removes the local copy of an object store
        yield str(tmp_path / "out") if request.param == "local" else f"memory://{tmp_path.name}/out"


def export_weights(output_uri, content):
    with lock_output_directory(output_directory := remote.resolve_path(output_uri), "adapt"):
        StageCache(output_directory).run_stage(
            "model",
            content,
            lambda path: (path / "weights").write_text(content),
            output_directory=output_directory / "model",
        )


def test_cache_requires_a_version_and_misses_when_it_changes(tmp_path):
    with lock_output_directory(tmp_path, "adapt"):
        stages = StageCache(tmp_path)
        assert [
            stages.run_stage("text-0", [], make_json_stage(lambda v=value: v)).read_result() for value in (1, 2)
        ] == [1, 1]
        with mock.patch.dict(CACHE_VERSIONS, text=CACHE_VERSIONS["text"] + 1):
            assert stages.run_stage("text-0", [], make_json_stage(lambda: 3)).read_result() == 3
        for method in (stages.run_stage, stages.resume_stage):
            with pytest.raises(KeyError, match="undeclared"):
                method("undeclared", [], make_json_stage(lambda: 4))


def test_cache_backs_up_only_an_edited_export_even_at_equal_size(output_uri):
    store, root = fsspec.url_to_fs(output_uri)
    export_weights(output_uri, "aaaa")
    export_weights(output_uri, "bbbb")
    assert not store.exists(f"{root}/model-kept-1")
    store.pipe_file(f"{root}/model/weights", b"user")
    export_weights(output_uri, "cccc")
    assert [store.cat_file(f"{root}/{name}/weights") for name in ("model", "model-kept-1")] == [b"cccc", b"user"]


@pytest.mark.parametrize("target", [".", "missing"])
def test_cache_backs_up_a_symlink_in_an_export(tmp_path, target):
    export_weights(tmp_path / "out", "aaaa")
    (tmp_path / "out/model/link").symlink_to(tmp_path / target)
    export_weights(tmp_path / "out", "bbbb")
    assert (tmp_path / "out/model-kept-1/link").readlink() == tmp_path / target


def test_vocab_backs_up_added_and_edited_files(models, corpus, output_uri):
    store, root = fsspec.url_to_fs(output_uri, auto_mkdir=True)
    for _ in range(2):
        vocab_ray.vocab(models["llama"], corpus, output_uri, budget=20, weights=False)
    assert not store.exists(f"{root}/kept-1")
    names = ["chat_template.jinja", "additional_chat_templates/user.jinja", "vocabulary_edit.csv"]
    for name in [*names, "notes.txt"]:
        store.pipe_file(f"{root}/{name}", b"user")
    vocab_ray.vocab(models["llama"], corpus, output_uri, budget=20, weights=False)
    assert store.cat(store.find(f"{root}/kept-1")) == {f"{root}/kept-1/{name}": b"user" for name in names}
    assert store.cat_file(f"{root}/notes.txt") == b"user" != store.cat_file(f"{root}/vocabulary_edit.csv")


def test_cleanup_removes_only_directories_of_exited_processes(tmp_path):
    with create_temporary_directory(tmp_path) as live_directory:
        output = subprocess.check_output([sys.executable, "-c", KILLED_RUN, tmp_path], text=True)
        stale_directory, stale_mirror = map(type(tmp_path), output.splitlines())
        assert stale_directory.exists()
        with Cluster(None), create_temporary_directory(tmp_path):
            assert live_directory.exists()
            assert not stale_directory.exists()
            assert not stale_mirror.exists()
