"""Resolving a file, directory, glob, URI or data set name to the files that it denotes."""

import glob
import os
import posixpath
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from vocab_ray.data.settings import CorpusSettings
from vocab_ray.errors import VocabRayError, find_memory_error, get_first_line, translate_errors
from vocab_ray.progress import log_progress
from vocab_ray.storage.encodings import open_text
from vocab_ray.storage.files import SourceNames, normalize_names
from vocab_ray.storage.output_directory import RUN_MARKER_FILE

FORMAT_BY_SUFFIX = {
    ".txt": "text", ".text": "text", ".md": "text",
    ".docx": "document", ".pdf": "document",
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json",
    ".csv": "csv", ".tsv": "csv", ".xlsx": "xlsx", ".xlsm": "xlsx",
    ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow", ".ipc": "arrow",
}  # fmt: skip
_DATASET_NAME = re.compile(r"[\w-]+/[\w.-]+")
# Dot files, Office's lock files, macOS's resource forks, and Spark's markers and uncommitted output.
_HIDDEN_NAME = re.compile(
    r"\.(?!\.?$)|~\$|__MACOSX$|_(temporary|SUCCESS|(common_|spark_)?metadata)$|_(started|committed)_\d"
)
_SAVED_SHARD_NAME = re.compile(r"(?!cache-).*\.arrow")  # `Dataset.map` writes its cache beside the shards
_ZIP_ENCRYPTED_FLAG = 1
_VERSION_FIELDS = ("size", "mtime", "ETag", "etag", "LastModified", "Last-Modified", "blob_id")


def redact_uri(name: str) -> str:
    """Remove a URI's query and credentials, which must not appear in messages."""
    return re.sub(r"(?<=://)[^/]*@", "", name.split("?")[0]) if "://" in name else name


def _infer_compression(name: str) -> str | None:
    # A zip archive contains many files, and fsspec would read only the first.
    return None if redact_uri(name).lower().endswith(".zip") else infer_compression(redact_uri(name))


def get_format_suffix(name: str) -> str:
    """Return the lower-case suffix that precedes any compression suffix."""
    path = PurePosixPath(redact_uri(name).lower())
    return (path.with_suffix("") if _infer_compression(name) else path).suffix


@dataclass(frozen=True)
class SourceFile:
    filesystem: Any
    path: str

    @property
    def name(self) -> str:
        return redact_uri(self.path)

    @cached_property
    def suffix(self) -> str:
        return get_format_suffix(self.path)

    @property
    def format(self) -> str | None:
        return FORMAT_BY_SUFFIX.get(self.suffix)

    @property
    def is_table(self) -> bool:
        return self.format not in ("text", "document")

    def open(self) -> IO[bytes]:
        return self.filesystem.open(self.path, "rb", compression=_infer_compression(self.path))

    def open_text(self, encoding: str | None) -> IO[str]:
        return open_text(self.open, encoding)

    def get_size(self) -> int:
        return self.filesystem.size(self.path) or 0

    def get_version(self) -> list[str]:
        """Return metadata that changes when the file does, without reading the file."""
        info = self.filesystem.info(self.path)
        return [self.name, *(str(info.get(field)) for field in _VERSION_FIELDS)]


@dataclass(frozen=True)
class _ZipMember(SourceFile):
    """Its `path` is that of `archive`, followed by the member's name."""

    archive: SourceFile
    archive_version: tuple[str, ...]
    info: zipfile.ZipInfo

    def open(self) -> IO[bytes]:
        if self.info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise VocabRayError(f"{self.archive.name} needs a password; extract it first.")
        stream = _open_archive(self.archive, self.archive_version).open(self.info)
        compression = _infer_compression(self.path)
        return compr[compression](stream, mode="rb") if compression else stream

    def get_size(self) -> int:
        return self.info.file_size

    def get_version(self) -> list[str]:
        return [self.name, str(self.info.file_size), str(self.info.CRC)]


@lru_cache(maxsize=2)
def _open_archive(archive: SourceFile, _version: tuple[str, ...]) -> zipfile.ZipFile:
    """Parse the list of members once, and not for each member."""
    return zipfile.ZipFile(archive.open())


def find_sources(
    corpus: SourceNames,
    settings: CorpusSettings,
    description: str = "corpus",
    suffixes: Collection[str] = FORMAT_BY_SUFFIX,
) -> list[SourceFile]:
    """Return the files with one of `suffixes`, those in zip archives included."""
    listed = (file for name in normalize_names(corpus) for file in _expand_name(name, settings, description))
    files = {member.path: member for file in listed for member in _expand_archive(file, settings)}
    readable = [file for file in files.values() if file.suffix in suffixes]
    unknown_counts = Counter(file.suffix or "no extension" for file in files.values() if file.suffix not in suffixes)
    unknown_summary = ", ".join(f"{count} × {suffix}" for suffix, count in unknown_counts.most_common())
    if not readable:
        raise VocabRayError(
            f"The {description} has no file of a known type ({', '.join(suffixes)}); found {unknown_summary or 'none'}."
        )
    if unknown_counts:
        log_progress(f"Not read, because their type is unknown: {unknown_summary}.")
    return readable


def find_tables(names: SourceNames, description: str = "table") -> list[SourceFile]:
    """Like `find_sources`, but skip Word and PDF documents."""
    suffixes = [suffix for suffix, name in FORMAT_BY_SUFFIX.items() if name != "document"]
    return find_sources(names, CorpusSettings(), description, suffixes)


def _expand_name(name: str, settings: CorpusSettings, description: str) -> list[SourceFile]:
    if "://" in name:
        return _list_remote_files(name, settings, description)
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    if matches:
        visible = [Path(match) for match in matches if not _has_hidden_part(match, pattern=name)]
        inputs = [path for path in visible if not any(map(_is_output_directory, (path, *path.parents)))]
        paths = [file for path in inputs or visible for file in _select_files(str(path), _list_files(path), settings)]
    elif _DATASET_NAME.fullmatch(name) and not Path(name).parent.exists() and not _has_known_format(name):
        paths = _list_dataset_files(name, settings)
    else:
        raise VocabRayError(f"The {description} {name} does not exist.")
    return [SourceFile(LocalFileSystem(), os.path.realpath(path)) for path in paths]


def _expand_archive(file: SourceFile, settings: CorpusSettings) -> list[SourceFile]:
    if file.suffix != ".zip":
        return [file]
    with translate_errors(f"Cannot read {file.name}"):
        version = tuple(file.get_version())
        infos = [info for info in _open_archive(file, version).infolist() if not info.is_dir()]
    members = {}
    for info in infos:
        path = f"{file.name}/{info.filename.replace('\\', '/')}"  # older Windows tools write backslashes
        if path in members:
            raise VocabRayError(f"{file.name} has several members named {info.filename}; rename all but one.")
        members[path] = _ZipMember(file.filesystem, path, file, version, info)
    paths = _select_files(file.name, sorted(members), settings)
    return [member for path in paths for member in _expand_archive(members[path], settings)]


def _has_known_format(name: str) -> bool:
    return get_format_suffix(name) in (*FORMAT_BY_SUFFIX, ".zip")


def _has_hidden_part(path: str, pattern: str) -> bool:
    """Return whether `path` has a hidden part that the user did not write in `pattern`."""
    return any(_HIDDEN_NAME.match(part) and part not in pattern.split("/") for part in path.split("/"))


def _is_output_directory(path: Path) -> bool:
    return os.path.exists(path / RUN_MARKER_FILE)


def _list_files(path: Path) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    children = (child for child in sorted(path.iterdir()) if not _is_output_directory(child))
    return [file for child in children if not _HIDDEN_NAME.match(child.name) for file in _list_files(child)]


def _select_files(root: str, paths: Sequence[str], settings: CorpusSettings) -> list[str]:
    """Return those of `paths` that hold the data under `root`: nothing hidden, and one split of a saved data set."""
    directories = defaultdict(set)
    for directory, name in map(posixpath.split, paths):
        directories[name].add(directory)
    excluded = tuple(f"{directory}/" for directory in directories[RUN_MARKER_FILE] - {root})
    selected = [path for path in paths if not _has_hidden_part(path, root) and not path.startswith(excluded)]
    # Both files are written by `save_to_disk` of `datasets`.
    for directory in directories["dataset_dict.json"]:
        split_directory = posixpath.join(directory, settings.dataset_split)
        if split_directory not in directories["dataset_info.json"]:
            raise VocabRayError(
                f"{redact_uri(directory or root)} has no split {settings.dataset_split!r}; give a split's directory."
            )
        prefix = posixpath.join(directory, "")
        selected = [path for path in selected if not path.startswith(prefix) or path.startswith(f"{split_directory}/")]
    saved = directories["dataset_info.json"] & {posixpath.dirname(path) for path in paths if path.endswith(".arrow")}
    return [
        path
        for path in selected
        if posixpath.dirname(path) not in saved or _SAVED_SHARD_NAME.fullmatch(posixpath.basename(path))
    ]


def _list_remote_files(uri: str, settings: CorpusSettings, description: str) -> list[SourceFile]:
    redacted_uri = redact_uri(uri)
    try:
        filesystem, path = fsspec.url_to_fs(uri)
        filesystem.invalidate_cache()  # fsspec reuses the instance, whose listings would hide later changes
        listings = {
            match: [match] * filesystem.exists(match) if _has_known_format(match) else sorted(filesystem.find(match))
            for match in (filesystem.glob(path) if "*" in redacted_uri else [path])
            if not _has_hidden_part(match, pattern=path)
        }
    except Exception as error:  # not `translate_errors`, because the message may contain the unredacted `uri`
        if find_memory_error(error):
            raise
        raise VocabRayError(
            f"Cannot list {redacted_uri}: {get_first_line(error).replace(uri, redacted_uri)}."
        ) from None
    paths = [file for match, files in listings.items() for file in _select_files(match.rstrip("/"), files, settings)]
    if not paths:
        raise VocabRayError(f"The {description} {redacted_uri} does not exist or cannot be reached.")
    return [SourceFile(filesystem, path) for path in paths if not path.endswith("/")]


def _list_dataset_files(name: str, settings: CorpusSettings) -> list[str]:
    import datasets

    with translate_errors(f"{name} is neither a path nor a data set that loads"):
        dataset = datasets.load_dataset(name, settings.dataset_config, split=settings.dataset_split)
    return [file["filename"] for file in dataset.cache_files]


def get_source_labels(names: Sequence[str]) -> list[str]:
    """Return each source's file stem or, if two stems are equal, its name without credentials."""
    redacted_names = list(map(redact_uri, names))
    stems = [PurePosixPath(name).stem for name in redacted_names]
    return stems if len(set(stems)) == len(stems) else redacted_names
