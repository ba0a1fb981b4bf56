"""Reading a corpus and counting its spans. `audit`, `vocab` and `verify` call the functions without the stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus, write_corpus
from vocab_ray.data.documents import read_documents
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.data.sources import SourceFile
from vocab_ray.pipeline.stages.base import Placement, Stage
from vocab_ray.progress import create_progress_bar, log_progress
from vocab_ray.storage import remote
from vocab_ray.vocabulary.counting import count_shard, merge_counts
from vocab_ray.vocabulary.spans import SpanSplitter

_COUNTS_FILE = "counts.arrow"


@dataclass(frozen=True, kw_only=True)
class CorpusStage(Stage):
    name: str = "corpus"
    sources: Sequence[SourceFile]
    settings: CorpusSettings
    decontamination_texts: Sequence[str]
    executor: Executor
    unkeyed_fields = ("executor",)

    def get_placement(self) -> Placement:
        has_local_source = any(isinstance(source.filesystem, LocalFileSystem) for source in self.sources)
        return "driver" if has_local_source else "coordinator"  # other nodes may lack a local file

    def run(self, output_directory: Path) -> None:
        read_corpus(self.sources, self.settings, output_directory, self.decontamination_texts, self.executor)


@dataclass(frozen=True, kw_only=True)
class CountStage(Stage):
    name: str = "counts"
    corpus: Corpus
    splitter: SpanSplitter
    min_documents: int
    executor: Executor
    unkeyed_fields = ("executor",)

    def run(self, output_directory: Path) -> None:
        counts = count_corpus(self.corpus, self.splitter, self.min_documents, self.executor)
        with pa.ipc.new_file(str(output_directory / _COUNTS_FILE), counts.schema) as file:
            file.write_table(counts)


def read_corpus(
    sources: Sequence[SourceFile],
    settings: CorpusSettings,
    output_directory: Path,
    decontamination_texts: Sequence[str] = (),
    executor: Executor | None = None,
) -> Corpus:
    # The shards of an output in an object store are on this node alone until the stage has finished.
    map_shards = (executor if executor and not remote.get_uri(output_directory) else Executor()).map
    reader = read_documents(sources, settings)
    corpus = write_corpus(
        reader, output_directory, decontamination_texts, map_shards, can_divide_groups=reader.has_only_file_groups
    )
    blank = f"; {corpus.blank_rows:,} rows had no text" if corpus.blank_rows else ""
    kept_out = f"; {corpus.kept_out:,} were kept out as test documents" if corpus.kept_out else ""
    duplicates = f"; {corpus.duplicate_percent:.1f}% are near-duplicates of others" if corpus.duplicates else ""
    conversations = f"; {corpus.conversations:,} are conversations" if corpus.conversations else ""
    details = conversations + duplicates + blank + kept_out
    log_progress(f"Read {corpus.documents:,} documents, {corpus.size / 1e6:,.1f} MB{details}")
    return corpus


def count_corpus(corpus: Corpus, splitter: SpanSplitter, min_documents: int, executor: Executor) -> pa.Table:
    count = partial(
        count_shard, splitter=splitter, last_held_out_group=corpus.last_held_out_group, max_group_hashes=min_documents
    )
    tables = executor.map(count, corpus.shard_paths)
    return merge_counts(
        create_progress_bar("Counting", len(corpus.shard_paths), "shard", iterable=tables), min_documents
    )


def read_counts(directory: Path) -> pa.Table:
    return pa.ipc.open_file(remote.download_files(directory / _COUNTS_FILE)).read_all()
