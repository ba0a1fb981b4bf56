"""Temporary directories whose names identify their process, so that a later run can remove those of a killed one."""

import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import xxhash

_PID_NAMESPACE = Path("/proc/self/ns/pid")
# A pid is meaningful only within one host and pid namespace, and containers may share a host name and a directory.
_HOST_ID = xxhash.xxh32_hexdigest(
    f"{socket.gethostname()} {os.path.realpath(_PID_NAMESPACE).rpartition('/')[2]}".encode()
)


def format_owned_prefix(prefix: str) -> str:
    return f"{prefix}{_HOST_ID}-{os.getpid()}-"


def select_stale_directories(paths: Iterable[Path]) -> list[Path]:
    """Return the paths that were named by a process of this host that no longer exists."""
    matches = {path: re.search(rf"{_HOST_ID}-(\d+)-", path.name) for path in paths}
    return [path for path, match in matches.items() if match and not psutil.pid_exists(int(match[1]))]


def remove_directories(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)  # another user's directory is not removable


def remove_stale_directories(parent: Path, prefix: str) -> None:
    remove_directories(select_stale_directories(parent.glob(f"{prefix}*")))


@contextmanager
def create_temporary_directory(parent: Path | None = None, prefix: str = ".vocab-ray-") -> Iterator[Path]:
    """Yield an owner-only directory in `parent` (default: TMPDIR), after removing those that killed runs left there."""
    parent = parent or Path(tempfile.gettempdir())
    remove_stale_directories(parent, prefix)
    with tempfile.TemporaryDirectory(
        prefix=format_owned_prefix(prefix), dir=parent, ignore_cleanup_errors=True
    ) as name:
        yield Path(name)
