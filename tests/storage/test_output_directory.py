"""The lease that locks an output directory in an object store."""

import time

import pytest

from vocab_ray import VocabRayError
from vocab_ray.cluster.executor import open_executor
from vocab_ray.cluster.settings import ClusterSettings
from vocab_ray.storage import output_directory, remote
from vocab_ray.storage.output_directory import acquire_lease


@pytest.fixture
def lease_path(tmp_path):
    with open_executor(ClusterSettings()):  # removes the local mirror
        yield remote.resolve_path(f"memory://{tmp_path.name}/out") / "lease"


def test_lease_excludes_a_second_holder_until_released(lease_path):
    with acquire_lease(lease_path):
        for _ in range(2):  # a failed attempt must not release it
            with pytest.raises(VocabRayError, match="Another run is using memory://"), acquire_lease(lease_path):
                pass
    assert not remote.exists(lease_path)
    with acquire_lease(lease_path):
        assert remote.exists(lease_path)


def test_lease_is_taken_over_only_after_it_expires(lease_path):
    store, name = remote.get_filesystem(lease_path)
    store.pipe_file(name, str(time.time() - 30).encode())
    with pytest.raises(VocabRayError, match="Another run"), acquire_lease(lease_path):
        pass
    store.pipe_file(name, str(time.time() - 61).encode())
    with acquire_lease(lease_path):
        assert float(store.cat_file(name)) > time.time() - 30


def test_lease_is_renewed_while_held(lease_path, monkeypatch):
    monkeypatch.setattr(output_directory, "_RENEWAL_INTERVAL_SECONDS", 0.01)
    store, name = remote.get_filesystem(lease_path)
    with acquire_lease(lease_path):
        initial, deadline = store.cat_file(name), time.monotonic() + 30
        while store.cat_file(name) == initial:
            assert time.monotonic() < deadline
            time.sleep(0.01)
