"""Validating and locking an output directory."""

import re
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vocab_ray.errors import VocabRayError
from vocab_ray.storage import remote
from vocab_ray.storage.files import read_versioned_json, write_json, write_text
from vocab_ray.storage.remote import format_path, get_filesystem

FORMAT_VERSION = 1
METRICS_FILE, REPORT_FILE = "metrics.json", "report.html"
_LOCK_FILE = ".vocab-ray.lock"
# Each library raises its own exception for a full disk, and torch's has no errno.
_DISK_FULL_PATTERN = re.compile(r"No space left|disk is full|requested and \d+ written")
# File managers create these in any directory that they display.
OS_METADATA_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}
_RENEWAL_INTERVAL_SECONDS, _LEASE_TTL_SECONDS = 10, 60
RUN_MARKER_FILE = ".vocab-ray.json"


def validate_output_directory(out: str | PathLike[str], command: str, model: Path) -> Path:
    """Reject a non-empty directory that `command` did not create. Writes nothing."""
    directory = remote.resolve_path(out)
    name = remote.format_path(directory)
    if model.is_relative_to(directory):
        raise VocabRayError(f"--out {name} holds the model that is being adapted; choose another --out.")
    if "working_dir_files" in directory.parts:
        raise VocabRayError("Ray deletes a job's working directory when it ends; give an --out on shared storage.")
    if remote.exists(directory / RUN_MARKER_FILE):
        marker = read_versioned_json(remote.download_files(directory / RUN_MARKER_FILE), FORMAT_VERSION)
        if (owner := marker["command"]) != command:
            raise VocabRayError(f"{name} holds the output of `{owner}`; choose another --out.")
    elif directory.is_file() or _list_entries(directory) - OS_METADATA_FILES - {
        _LOCK_FILE,
        f".{RUN_MARKER_FILE}.partial",
    }:
        raise VocabRayError(f"{name} exists and vocab-ray did not make it; choose a new or empty --out.")
    return directory


def _list_entries(directory: Path) -> set[str]:
    return (
        set(remote.list_file_sizes(directory))
        if remote.get_uri(directory)
        else {path.name for path in directory.glob("*")}
    )


@contextmanager
def _acquire_file_lock(directory: Path) -> Iterator[None]:
    """Hold a file lock, and afterwards remove the directory if it is new and still has no content."""
    is_new = not directory.exists()
    lock = FileLock(directory / _LOCK_FILE)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise VocabRayError(f"Another run is using {directory}.") from None
    except OSError as error:
        raise VocabRayError(f"Cannot write to {directory}: {error.strerror}.") from None
    try:
        yield
    finally:
        if is_new and all(
            path.name in (_LOCK_FILE, RUN_MARKER_FILE) for path in directory.rglob("*") if path.is_file()
        ):
            shutil.rmtree(directory, ignore_errors=True)
        lock.release()


@contextmanager
def lock_output_directory(directory: Path, command: str) -> Iterator[None]:
    """Lock a validated directory for one run, and mark it as the output of `command`."""
    with acquire_lease(directory / _LOCK_FILE) if remote.get_uri(directory) else _acquire_file_lock(directory):
        write_json(directory / RUN_MARKER_FILE, {"format_version": FORMAT_VERSION, "command": command})
        remote.upload_files(directory / RUN_MARKER_FILE)
        try:
            yield
        except Exception as error:
            if _DISK_FULL_PATTERN.search(str(error)) or shutil.disk_usage(directory).free < 2**16:
                raise VocabRayError("The disk is full. Free some space, and the same command continues.") from None
            raise


def write_results(output_directory: Path, metrics: Mapping[str, Any], report: str) -> list[Path]:
    write_text(output_directory / REPORT_FILE, report)
    write_json(output_directory / METRICS_FILE, metrics)
    for path in (paths := [output_directory / REPORT_FILE, output_directory / METRICS_FILE]):
        remote.upload_files(path)
    return paths


@contextmanager
def acquire_lease(path: Path) -> Iterator[None]:
    """Lock through a timestamp in an object store. It expires unless renewed, so a killed run releases it."""
    store, name = get_filesystem(path)
    if store.exists(name) and time.time() - float(store.cat_file(name)) > _LEASE_TTL_SECONDS:
        store.rm_file(name)
    try:
        if store.exists(name):  # not every store honors "create"
            raise FileExistsError
        store.pipe_file(name, str(time.time()).encode(), mode="create")
    except FileExistsError:
        raise VocabRayError(
            f"Another run is using {format_path(path.parent)}; if it was killed, the directory is free a minute later."
        ) from None
    stop_event = threading.Event()

    def renew_lease() -> None:
        while not stop_event.wait(_RENEWAL_INTERVAL_SECONDS):
            with suppress(OSError):
                store.pipe_file(name, str(time.time()).encode())

    (thread := threading.Thread(target=renew_lease, daemon=True)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        store.rm_file(name)
