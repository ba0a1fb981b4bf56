"""A corpus as Arrow shards on disk, split by hash into training and held-out groups.

The split and the samples depend only on content hashes, and not on file format, row order or worker count.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from vocab_ray.data import holdout
from vocab_ray.data.conversations import ConversationText, Message, restore_messages
from vocab_ray.data.deduplication import NearDuplicateIndex
from vocab_ray.data.documents import Document
from vocab_ray.data.minhash import Signatures, compute_signatures
from vocab_ray.data.overlap import OverlapDetector
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import create_progress_bar
from vocab_ray.storage import remote
from vocab_ray.storage.files import read_json, write_file_atomically, write_json

FORMAT_VERSION = 3
SHARD_BYTES = 16 * 2**20
_HELD_OUT_FILE = "held_out.json"
# A group hash has its part (validation, test or training) in the top two bits.
_PART_SHIFT = 62
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_INDEX = np.dtype(
    [
        ("key", "u8"),
        ("group", "u8"),
        ("size", "i8"),
        ("rank", "i4"),
        ("shard", "i4"),
        ("row", "i4"),
        ("is_conversation", "?"),
    ]
)

# Applies a function to shards, and yields its results in any order.
type ShardMapper = Callable[[Callable[[Path], pa.Table], Iterable[Path]], Iterable[pa.Table]]


def read_shard(path: Path) -> pa.RecordBatch:
    return pa.ipc.open_file(pa.memory_map(str(remote.download_files(path)))).get_batch(0)


@dataclass(frozen=True)
class Corpus:
    directory: Path
    documents: int
    blank_rows: int
    kept_out: int
    size: int
    shard_count: int
    digest: str
    # Groups up to the first hash are for validation, then up to the second for the test; the rest is for training.
    last_validation_group: int
    last_held_out_group: int
    # Documents beyond the first of each near-duplicate cluster. Format version 1 did not count them.
    duplicates: int | None = None
    # Documents with a value in the shards' column `turns`, which format versions 1 and 2 lack.
    conversations: int = 0

    @classmethod
    def open(cls, directory: Path) -> "Corpus":
        stored = read_json(remote.download_files(directory / "corpus.json"))
        if (version := stored.pop("format_version", 1)) > FORMAT_VERSION:
            raise VocabRayError(f"{directory} was written by a newer vocab-ray (format {version}); upgrade.")
        return cls(directory, **stored)

    @property
    def duplicate_percent(self) -> float | None:
        return None if self.duplicates is None else 100 * self.duplicates / self.documents

    @property
    def shard_paths(self) -> list[Path]:
        return _get_shard_paths(self.directory, self.shard_count)

    def validate_split(self) -> None:
        if self.last_held_out_group < 0:
            raise VocabRayError(
                "The corpus has too few distinct documents or groups to hold any out; "
                "give more text, or use --text-unit passage or line if a text file holds many documents."
            )

    def read_held_out(self, part: Literal["all", "validation", "test"] = "all") -> list[str]:
        """Read held-out texts from their own small file, so that no shard has to be downloaded."""
        self.validate_split()
        rows = read_json(remote.download_files(self.directory / _HELD_OUT_FILE))
        return [text for text, text_part in rows if part in ("all", text_part)]

    def sample_training_index(self, size: int, shuffle: int = 0) -> np.ndarray:
        """Return the index of about `size` bytes of training documents, in the order that the seed `shuffle` gives.

        Every near-duplicate cluster contributes one document before any contributes a second.
        """
        return _sample_index(self.shard_paths, size, lambda group: group > self.last_held_out_group, shuffle)

    def sample_training_documents(self, size: int, shuffle: int = 0) -> Iterator[pa.Table]:
        """Yield the documents of `sample_training_index` in tables of about `SHARD_BYTES`."""
        return self._read_in_batches(self.sample_training_index(size, shuffle))

    def sample_training_conversations(self, size: int, shuffle: int = 0) -> Iterator[list[Message]]:
        """Yield the conversations among the documents of `sample_training_index`."""
        sample = self.sample_training_index(size, shuffle)
        if len(sample := sample[sample["is_conversation"]]):
            for table in self._read_in_batches(sample):
                yield from map(restore_messages, table["text"].to_pylist(), table["turns"].to_pylist())

    def _read_in_batches(self, sample: np.ndarray) -> Iterator[pa.Table]:
        starts = np.flatnonzero(np.diff(np.cumsum(sample["size"]) // SHARD_BYTES)) + 1
        return map(self.read_documents, np.split(sample, starts))

    def group_by_shard(self, index: np.ndarray) -> list[tuple[Path, np.ndarray]]:
        """Return each shard that `index` refers to, with its row indices."""
        shards = self.shard_paths
        return [(shards[shard], index["row"][index["shard"] == shard]) for shard in np.unique(index["shard"])]

    def read_documents(self, index: np.ndarray) -> pa.Table:
        parts = [read_shard(shard).take(rows) for shard, rows in self.group_by_shard(index)]
        return pa.Table.from_batches(parts).take(np.argsort(np.argsort(index["shard"], kind="stable")))


def write_corpus(
    documents: Iterable[Document],
    directory: Path,
    decontamination_texts: Sequence[str] = (),
    map_shards: ShardMapper = map,
    *,
    can_divide_groups: bool = False,
) -> Corpus:
    """Write the documents that overlap no `decontamination_texts`, with each near-duplicate cluster in one group.

    With `can_divide_groups`, parts of groups are held out if whole groups exceed the hold-out's limit.
    """
    counts = Counter[str]()
    # `_write_shards` is lazy, so a threaded `map_shards` signs one shard while the next is read.
    tables = map_shards(
        _sign_shard, _write_shards(_filter_documents(documents, decontamination_texts, counts), directory, counts)
    )
    signatures = {row["shard"]: pickle.loads(row["signatures"]) for table in tables for row in table.to_pylist()}
    if not signatures:
        raise VocabRayError("The corpus holds no text" + " besides the test documents" * bool(counts["kept_out"]) + ".")
    shards = _get_shard_paths(directory, len(signatures))
    clusters = NearDuplicateIndex(Signatures.concatenate([signatures.pop(n) for n in range(len(shards))])).clusters
    index = _assign_groups(shards, clusters, can_divide_groups)
    has_held_out = index["group"].min() < holdout.TRAINING << _PART_SHIFT
    summary = {
        "format_version": FORMAT_VERSION,
        "documents": len(index),
        "blank_rows": counts["blank"],
        "kept_out": counts["kept_out"],
        "size": int(index["size"].sum()),
        "shard_count": len(shards),
        "digest": f"{(int((index['key'] ^ index['group']).sum()) + counts['turn_hashes']) % 2**64:016x}",
        "last_validation_group": (holdout.TEST << _PART_SHIFT) - 1 if has_held_out else -1,
        "last_held_out_group": (holdout.TRAINING << _PART_SHIFT) - 1 if has_held_out else -1,
        "duplicates": len(clusters) - len(np.unique(clusters)),
        "conversations": counts["conversations"],
    }
    write_json(directory / "corpus.json", summary)
    corpus = Corpus.open(directory)
    if has_held_out:
        _write_held_out(corpus)
    return corpus


def _filter_documents(
    documents: Iterable[Document], test_texts: Sequence[str], counts: Counter[str]
) -> Iterator[Document]:
    """Skip blank documents and those that overlap `test_texts`, and count both kinds in `counts`."""
    detector = OverlapDetector(test_texts) if test_texts else None
    for text, group_id in documents:
        if not text:
            counts["blank"] += 1
        elif detector and detector.has_overlap(text):
            counts["kept_out"] += 1
        else:
            yield text, group_id


def _write_shards(documents: Iterator[Document], directory: Path, counts: Counter[str]) -> Iterator[Path]:
    """Yield each shard's path once it is written. Its groups do not yet account for near-duplicates.

    `counts` receives the number of conversations, and a sum of hashes that makes the digest depend on their roles.
    """
    with create_progress_bar("Reading", None, "B") as bar:
        for shard_index in count():
            rows, size = [], 0
            for text, group_id in documents:
                encoded = text.encode()
                key = xxh3_64_intdigest(encoded)
                group = key if group_id is None else xxh3_64_intdigest(group_id.encode())
                if turns := text.serialize_turns() if isinstance(text, ConversationText) else None:
                    counts.update(conversations=1, turn_hashes=xxh3_64_intdigest(turns, seed=key))
                # Hashed again, so that the order of documents is independent of the split.
                rows.append((encoded, xxh3_64_intdigest(key.to_bytes(8), seed=group), group, len(encoded), turns))
                if (size := size + len(encoded)) >= SHARD_BYTES:
                    break
            if not rows:
                return
            _write_shard(path := _get_shard_paths(directory, shard_index + 1)[-1], rows)
            bar.update(size)
            yield path


def _sign_shard(path: Path) -> pa.Table:
    """Return a table of one row, as Ray Data requires, with the shard's number and its pickled signatures."""
    signatures = pickle.dumps(compute_signatures(read_shard(path)["text"]))
    return pa.table({"shard": [int(path.stem)], "signatures": pa.array([signatures], pa.large_binary())})


def _assign_groups(shards: Sequence[Path], clusters: np.ndarray, can_divide_groups: bool) -> np.ndarray:
    """Store each document's final group and its rank in its cluster in `shards`, and return their index."""
    index = np.concatenate(list(_read_indexes(shards)))
    groups = holdout.merge_groups(index["group"], clusters)
    divisions = holdout.select_lowest_hashes(clusters, index["key"]) if can_divide_groups else None
    parts = holdout.assign_parts(groups, index["size"], divisions)
    index["group"] = parts << _PART_SHIFT | groups & (1 << _PART_SHIFT) - 1
    # A form that many groups share can be in several parts, and is ranked in each.
    clusters = clusters << 2 | parts.astype(np.int64)
    order = np.lexsort((index["key"], clusters))
    index["rank"][order] = np.arange(len(order)) - np.searchsorted(clusters[order], clusters[order])
    for path, rows in zip(shards, np.split(index, np.flatnonzero(np.diff(index["shard"])) + 1), strict=True):
        columns = {name: rows[name] for name in ("key", "group", "size", "rank")}
        shard = read_shard(path)
        _write_batch(path, pa.record_batch({"text": shard["text"], **columns, "turns": shard["turns"]}))
    return index


def _write_held_out(corpus: Corpus) -> None:
    """Write one document of each cluster: copies are not independent samples, and would narrow the intervals."""
    validation, last = corpus.last_validation_group, corpus.last_held_out_group
    parts = [
        _sample_index(corpus.shard_paths, holdout.HELD_OUT_BYTES, is_selected)
        for is_selected in (lambda group: group <= validation, lambda group: (validation < group) & (group <= last))
    ]
    index = np.concatenate(parts)
    index = index[index["rank"] == 0]
    index = index[np.argsort(index["key"], kind="stable")]
    names = np.where(index["group"] <= validation, "validation", "test").tolist()
    texts = corpus.read_documents(index)["text"].to_pylist()
    write_json(corpus.directory / _HELD_OUT_FILE, list(zip(texts, names, strict=True)))


def _get_shard_paths(directory: Path, shard_count: int) -> list[Path]:
    return [directory / f"{shard_index:06d}.arrow" for shard_index in range(shard_count)]


def _write_shard(path: Path, rows: list[tuple[bytes, int, int, int, bytes | None]]) -> None:
    schema = pa.schema(
        {"text": pa.string(), "key": pa.uint64(), "group": pa.uint64(), "size": pa.int64(), "turns": pa.binary()}
    )
    texts, *columns = zip(*rows, strict=True)
    _write_batch(path, pa.record_batch([pa.array(texts, pa.binary()).view(pa.string()), *columns], schema=schema))


def _write_batch(path: Path, batch: pa.RecordBatch) -> None:
    with write_file_atomically(path) as partial, pa.ipc.new_file(str(partial), batch.schema) as writer:
        writer.write_batch(batch)


def _read_indexes(shards: Sequence[Path]) -> Iterator[np.ndarray]:
    for shard_index, path in enumerate(shards):
        shard = read_shard(path)
        index = np.zeros(len(shard), _INDEX)
        for column in set(shard.schema.names) - {"text", "turns"}:  # format version 1 has no `rank`
            index[column] = shard[column].to_numpy()
        if "turns" in shard.schema.names:
            index["is_conversation"] = shard["turns"].is_valid().to_numpy(zero_copy_only=False)
        index["shard"], index["row"] = shard_index, np.arange(len(shard))
        yield index


def _sample_index(
    shards: Sequence[Path], size: float, is_selected: Callable[[np.ndarray], np.ndarray], shuffle: int = 0
) -> np.ndarray:
    """Return the index of the documents with the lowest ranks and then keys, until they fill `size` bytes."""
    sample = np.empty(0, _INDEX)
    for index in _read_indexes(shards):
        index["key"] *= np.uint64((2 * shuffle * _GOLDEN_RATIO + 1) % 2**64)  # an odd factor permutes the hashes
        sample = np.concatenate([sample, index[is_selected(index["group"])]])
        sample = sample[np.lexsort((sample["key"], sample["rank"]))]
        sample = sample[np.cumsum(sample["size"]) - sample["size"] < size]
    return sample
