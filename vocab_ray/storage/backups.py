"""Detecting a user's changes to an output, so that a rerun moves them aside instead of deleting them."""

import hashlib
from itertools import count
from pathlib import Path

import xxhash

from vocab_ray.storage import remote
from vocab_ray.storage.output_directory import OS_METADATA_FILES


def compute_digests(root: Path) -> dict[str, str]:
    """Map each file and symlink under `root`, or `root` itself as '.', to a value that changes with its content."""
    if remote.get_uri(root):
        store, remote_root = remote.get_filesystem(root)
        # The store's object identity covers the ETag and modification time, and needs no download.
        return {name: store.ukey(f"{remote_root}/{name}".removesuffix("/.")) for name in _list_objects(root)}
    paths = [path for path in [root, *root.rglob("*")] if path.is_symlink() or path.is_file()]
    return {str(path.relative_to(root)): _hash_file(path) for path in paths if path.name not in OS_METADATA_FILES}


def find_backup_path(directory: Path, prefix: str) -> Path:
    """Return the first unused `directory/PREFIX-N`."""
    candidates = (directory / f"{prefix}-{number}" for number in count(1))
    return next(path for path in candidates if not remote.exists(path) and not path.is_symlink())


def _list_objects(root: Path) -> list[str]:
    return [name for name in remote.list_file_sizes(root) if Path(name).name not in OS_METADATA_FILES]


def _hash_file(path: Path) -> str:
    if path.is_symlink():
        return f"symlink:{path.readlink()}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
