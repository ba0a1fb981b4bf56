"""Starting and stopping a local Ray instance that opens no connection outside this machine."""

import logging
import os
import secrets
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from vocab_ray.cluster.memory import MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES
from vocab_ray.cluster.ray_patches import restrict_ray_to_loopback, set_worker_environment
from vocab_ray.errors import translate_errors
from vocab_ray.progress import log_progress
from vocab_ray.storage.temporary import create_temporary_directory

# Ray reads its token once a process, so every private cluster of this process shares one.
_TOKEN = secrets.token_hex(32)
_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Despite its name, this keeps Ray on loopback on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # For speed on a CPU: Ray's housekeeping runs less often and never first, and glibc reuses freed tensors' pages.
    "RAY_worker_niceness": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD_BYTES),
}


@contextmanager
def start_local_ray() -> Iterator[None]:
    log_progress("Starting Ray")
    with (
        create_temporary_directory(Path("/tmp"), "vr-") as home,  # sockets need short paths
        mock.patch.dict(os.environ, _PRIVATE_ENVIRONMENT),
    ):
        import ray

        # Ray's head asks three cloud metadata addresses who it is, unless its home holds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        services: list[psutil.Process] = []
        try:
            with (
                _record_services(home, services),
                set_worker_environment({"HOME": str(Path.home())}),  # for ~/.aws and the libraries' caches
                mock.patch.dict(os.environ, {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}),
                restrict_ray_to_loopback(),
                translate_errors("Ray did not start"),
            ):
                ray.init(
                    "local",
                    include_dashboard=False,
                    _temp_dir=str(home),
                    _node_ip_address="127.0.0.1",
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            yield
        finally:
            processes = _list_with_descendants(services)
            ray.shutdown()
            _kill_processes(processes)  # workers outlive the shutdown by some seconds


@contextmanager
def _record_services(home: Path, services: list[psutil.Process]) -> Iterator[None]:
    """Append to `services` the child processes that the block starts for the Ray in `home`, even if it fails."""
    try:
        yield
    finally:
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if any(str(home) in argument for argument in child.cmdline()):
                    services.append(child)


def _list_with_descendants(services: list[psutil.Process]) -> list[psutil.Process]:
    processes = list(services)
    for service in services:
        with suppress(psutil.NoSuchProcess):
            processes += service.children(recursive=True)
    return processes


def _kill_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # psutil also raises it for a reused pid
            process.kill()
    psutil.wait_procs(processes, timeout=0.5)
