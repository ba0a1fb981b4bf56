"""Detecting test documents that a model was trained on, from the stages that its run left beside it."""

import fnmatch
from collections.abc import Iterator, Sequence
from itertools import compress, count
from pathlib import Path
from typing import Any

import orjson
from fsspec.implementations.local import LocalFileSystem

from vocab_ray.data.corpus import Corpus, read_shard
from vocab_ray.data.json_records import read_json_list
from vocab_ray.data.overlap import OverlapDetector
from vocab_ray.data.pairs import Pair, collect_pair_texts
from vocab_ray.data.sources import SourceFile
from vocab_ray.progress import create_progress_bar
from vocab_ray.storage import remote
from vocab_ray.storage.files import (
    read_json,
    validate_format_version,
    write_file_atomically,
)
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.output_directory import METRICS_FILE
from vocab_ray.storage.records import (
    spool_records,
)
from vocab_ray.summarization.splits import find_test_overlap

# Under `stages/`, which is owner-only: it holds a local path and documents.
_PROVENANCE_FILE = Path("stages", "finetune_provenance.json")
_PROVENANCE_VERSION = 1
_INPUT_KEYS = ("source", "query")


def save_provenance(output_directory: Path, base: ModelFiles, pairs: Sequence[Pair]) -> None:
    """Record the base model and the pairs of a `finetune` run."""
    with write_file_atomically(output_directory / _PROVENANCE_FILE) as path, path.open("wb") as file:
        base_name = orjson.dumps(remote.format_path(base.directory))
        file.write(b'{"format_version": %d, "base": %s, "pairs": [' % (_PROVENANCE_VERSION, base_name))
        for index, pair in enumerate(pairs):
            file.write(
                b"," * bool(index) + b"\n" + orjson.dumps({key: pair[key] for key in _INPUT_KEYS if key in pair})
            )
        file.write(b"]}\n")
    remote.upload_files(output_directory / _PROVENANCE_FILE)


def _load_provenance(path: Path) -> tuple[str, Sequence[Pair]]:
    def read_key(key: str) -> Iterator[Any]:
        return read_json_list(SourceFile(LocalFileSystem(), str(path)), (key,), "utf-8")

    validate_format_version(path, next(read_key("format_version"), None), _PROVENANCE_VERSION)
    return next(read_key("base")), spool_records(read_key("pairs"))


def find_leaked_pairs(files: ModelFiles, pairs: Sequence[Pair]) -> list[bool]:
    """Flag the pairs whose text overlaps the model's `adapt` corpus or is a copy of a `finetune` pair."""
    leaked: set[int] = set()
    run_directory, visited = files.directory.parent, set()
    while run_directory not in visited and remote.exists(path := run_directory / _PROVENANCE_FILE):
        visited.add(run_directory)
        base_name, trained_pairs = _load_provenance(remote.download_files(path))
        leaked.update(compress(count(), find_test_overlap(trained_pairs, pairs)))
        run_directory = remote.resolve_path(base_name).parent
    for corpus in _find_corpora(run_directory):
        leaked.update(_find_corpus_overlap(corpus, pairs))
    return [index in leaked for index in range(len(pairs))]


def _find_corpora(run_directory: Path) -> Iterator[Corpus]:
    """Yield the corpus of an `adapt` run. A recipe's variants share stages, among which their counts identify it."""
    if remote.exists(run_directory / "stages" / "corpus" / "corpus.json"):
        yield Corpus.open(run_directory / "stages" / "corpus")
    elif run_directory.parent.name == "variants" and remote.exists(run_directory / METRICS_FILE):
        expected = read_json(remote.download_files(run_directory / METRICS_FILE)).get("corpus", {})
        stages_directory = run_directory.parent.parent / "stages"
        for name in fnmatch.filter(remote.list_file_sizes(stages_directory), "corpus-*/corpus.json"):
            corpus = Corpus.open((stages_directory / name).parent)
            if (corpus.documents, corpus.size) == (expected.get("documents"), expected.get("bytes")):
                yield corpus


def _find_corpus_overlap(corpus: Corpus, pairs: Sequence[Pair]) -> Iterator[int]:
    """Yield the indices of the overlapping pairs, by the criterion of `--keep-out`, one shard at a time."""
    pair_detector = OverlapDetector(spool_records(text for pair in pairs for text in collect_pair_texts([pair])))
    for shard in create_progress_bar(
        "Checking for test documents", len(corpus.shard_paths), "shard", iterable=corpus.shard_paths
    ):
        if matches := list(filter(pair_detector.has_overlap, read_shard(shard)["text"].to_pylist())):
            match_detector = OverlapDetector(matches)
            yield from (
                index
                for index, pair in enumerate(pairs)
                if any(map(match_detector.has_overlap, collect_pair_texts([pair])))
            )
