"""Mirroring directories of an object store on the local disk.

Models, tokenizers and Arrow need real files, so a URI is mapped to a path that is the same on every node. A stage
downloads its inputs to that path and uploads its outputs. For an ordinary path, both do nothing.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vocab_ray.errors import VocabRayError, get_first_line
from vocab_ray.storage.temporary import format_owned_prefix

_PARENT, _PREFIX = Path("/var/tmp").resolve(), "vocab-ray-mirror-"
LOCAL_ROOT = _PARENT / f"{format_owned_prefix(_PREFIX)}{secrets.token_hex(8)}"
_TRANSFER_THREAD_COUNT = 8


def list_roots() -> list[Path]:
    """Return the local copies that any run has on this node."""
    return list(_PARENT.glob(f"{_PREFIX}*"))


def resolve_path(name: str | os.PathLike[str]) -> Path:
    """Return the local path for a user's path or URI."""
    protocol, is_uri, location = os.fspath(name).partition("://")
    if not is_uri or protocol == "file":
        return Path(location if is_uri else name).expanduser().resolve()
    if ".." in location.split("/") or not location.strip("/") or not protocol.isalnum():
        raise VocabRayError(f"{protocol}://… must name a bucket and a directory, without `..`.")
    if ":" in location.partition("/")[0].rpartition("@")[0]:
        raise VocabRayError(f"A password in {protocol}://… would show in messages; give it through the environment.")
    path = LOCAL_ROOT / protocol / location.strip("/")
    try:
        list_file_sizes(path)
    except Exception as error:  # each store's client has its own exceptions
        advice = ' (`pip install ".[s3]"` adds S3)' if isinstance(error, ImportError) else ""
        raise VocabRayError(f"Cannot use {format_path(path)}: {get_first_line(error)}{advice}.") from None
    return path


def get_uri(path: Path) -> str | None:
    parts = path.parts[len(_PARENT.parts) :]
    is_mirrored = path.is_relative_to(_PARENT) and len(parts) > 2 and parts[0].startswith(_PREFIX)
    return f"{parts[1]}://{'/'.join(parts[2:])}" if is_mirrored else None


def format_path(path: Path) -> str:
    return get_uri(path) or str(path)


def get_filesystem(path: Path) -> tuple[Any, str]:
    """Return the file system of a mirrored path, and the path within it."""
    import fsspec

    Path(*path.parts[: len(_PARENT.parts) + 1]).mkdir(mode=0o700, exist_ok=True)  # it will hold documents
    return fsspec.url_to_fs(get_uri(path), use_listings_cache=False)


def list_remote_files(path: Path) -> dict[str, dict[str, Any]]:
    """Return the metadata of each file under a mirrored directory, or of one file under the name '.'."""
    store, name = get_filesystem(path)
    entries = store.find(name, detail=True).items()
    return {str(Path(file).relative_to(name)): metadata for file, metadata in entries if not file.endswith("/")}


def _list_local_sizes(path: Path) -> dict[str, int]:
    files = (file for file in sorted([path, *path.rglob("*")]) if file.is_file())
    return {str(file.relative_to(path)): file.stat().st_size for file in files}


def list_file_sizes(path: Path) -> dict[str, int]:
    """Return each file's size: in the store for a mirrored path, and else on disk."""
    if get_uri(path):
        return {name: metadata["size"] for name, metadata in list_remote_files(path).items()}
    return _list_local_sizes(path)


def make_directory(path: Path) -> None:
    if get_uri(path):
        get_filesystem(path)
    path.mkdir(parents=True, exist_ok=True)


def exists(path: Path) -> bool:
    return bool(list_file_sizes(path)) if get_uri(path) else path.exists()


def _transfer_files(transfer: Callable[[Any, Path, str], object], paths: Iterable[Path]) -> None:
    def transfer_file(path: Path) -> None:
        store, name = get_filesystem(path)
        transfer(store, path, name)

    with ThreadPoolExecutor(_TRANSFER_THREAD_COUNT) as pool:
        list(pool.map(transfer_file, paths))


def _download_file(store: Any, path: Path, name: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{secrets.token_hex(8)}.partial")  # workers on one node may fetch the same file
    store.get_file(name, str(partial_path))
    partial_path.replace(path)


def download_files(path: Path, *, exclude_suffix: str | None = None) -> Path:
    """Download the missing files, and every JSON file, because those are small and get rewritten."""
    if get_uri(path):
        sizes = {
            path / name: size
            for name, size in list_file_sizes(path).items()
            if not (exclude_suffix and name.endswith(exclude_suffix))
        }
        _transfer_files(
            _download_file, [f for f in sizes if f.suffix == ".json" or not f.exists() or f.stat().st_size != sizes[f]]
        )
    return path


def upload_files(path: Path) -> None:
    if get_uri(path):
        _transfer_files(
            lambda store, file, name: store.put_file(str(file), name), [path / name for name in _list_local_sizes(path)]
        )


def delete_remote_files(path: Path) -> None:
    if get_uri(path):
        _transfer_files(lambda store, _, name: store.rm_file(name), [path / name for name in list_file_sizes(path)])


def remove_path(path: Path) -> None:
    delete_remote_files(path)
    _remove_local_path(path)


def _remove_local_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def move_directory(directory: Path, target: Path) -> None:
    if get_uri(directory):
        _remove_local_path(directory)  # `download_files` would keep a stale copy of equal size
    download_files(directory).rename(target)
    upload_files(target)
    delete_remote_files(directory)
