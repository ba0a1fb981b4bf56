"""Reading small files, and writing atomically so that a reader finds a complete result or none."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import xxhash

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.storage.encodings import AmbiguousEncodingError, open_text

_MAX_YAML_BYTES = 200_000
SourceNames = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def compute_fingerprint(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(values, option=orjson.OPT_SORT_KEYS, default=str))


def read_json(path: Path) -> Any:
    try:
        return orjson.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError:
        raise VocabRayError(f"{path} is not valid JSON.") from None


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    stored = read_json(path)
    validate_format_version(path, stored.get("format_version") if isinstance(stored, dict) else None, version)
    return stored


def validate_format_version(path: Path, stored_version: object, max_version: int) -> None:
    if not isinstance(stored_version, int):
        raise VocabRayError(f"{path} was not written by vocab-ray.")
    if stored_version > max_version:
        raise VocabRayError(f"{path} was written by a newer vocab-ray (format {stored_version}); upgrade.")


@contextmanager
def write_file_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` only if the block succeeds."""
    partial_path = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial_path
        partial_path.replace(target)
    finally:
        partial_path.unlink(missing_ok=True)


def validate_output_file(out: str | os.PathLike[str], suffixes: Sequence[str]) -> Path:
    if "://" in os.fspath(out):
        raise VocabRayError("This command writes one file, so --out must be a path and not a URI.")
    path = Path(out).expanduser().resolve()
    if path.suffix.lower() not in suffixes:
        raise VocabRayError(f"--out {path} must end in {' or '.join(suffixes)}.")
    if path.exists():
        raise VocabRayError(f"{path} exists; choose a new --out.")
    parent = next(directory for directory in path.parents if directory.exists())
    if not os.access(parent, os.W_OK) or parent.is_file():
        raise VocabRayError(f"Cannot write to {parent}.")
    return path


def write_text(path: Path, text: str) -> None:
    with write_file_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY).decode() + "\n")


@contextmanager
def write_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary directory that replaces `target` only if the block succeeds."""
    partial_path, previous_path = (target.with_name(f".{target.name}.{state}") for state in ("partial", "old"))
    for path in (partial_path, previous_path):
        shutil.rmtree(path, ignore_errors=True)
    partial_path.mkdir(parents=True)
    try:
        yield partial_path
        if target.exists():
            os.replace(target, previous_path)
        os.replace(partial_path, target)
    finally:
        for path in (partial_path, previous_path):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def translate_read_errors(
    name: str,
    encoding: str | None,
    advice: str = "save it as UTF-8 or, if all files have one encoding, name that with --encoding, such as cp1252",
) -> Iterator[None]:
    with translate_errors(f"Cannot read {name}"):  # every codec and format has its own exceptions
        try:
            yield
        except AmbiguousEncodingError as error:
            raise VocabRayError(f"{name} {error}; {advice}.") from None
        except UnicodeError:
            problem = f"is not {encoding} text" if encoding else "is not text in one encoding throughout"
            raise VocabRayError(f"{name} {problem}; {advice}.") from None


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of a small list, such as terms or ids."""
    with translate_read_errors(str(path), None, "save it as UTF-8"), open_text(lambda: path.open("rb"), None) as text:
        return [line for raw in text.read().splitlines() if (line := raw.strip())]


def read_yaml(path: Path) -> Any:
    import yaml

    class UniqueKeyLoader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value]
            if duplicate := next((key for key in keys if keys.count(key) > 1), None):
                raise VocabRayError(f"{path} gives {duplicate} twice.")
            return super().construct_mapping(node, deep)

    with translate_read_errors(str(path), "utf-8", "save it as UTF-8"):
        if path.stat().st_size > _MAX_YAML_BYTES:
            raise VocabRayError(f"{path} is larger than the limit of {_MAX_YAML_BYTES // 1000} kB.")
        try:
            return yaml.load(path.read_text(encoding="utf-8-sig"), UniqueKeyLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise VocabRayError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None


def normalize_names(names: SourceNames) -> list[str]:
    return [os.path.expanduser(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]
