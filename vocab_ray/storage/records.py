"""Sequences whose elements stay on disk, so that memory does not grow with the text of a table."""

import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, overload

import xxhash

from vocab_ray.storage.files import compute_fingerprint

# About what one batch of texts may hold. Tokenizing or embedding it takes some tens of bytes for each character.
BATCH_CHARACTERS = 1_000_000


class LazySequence[Record](Sequence[Record]):
    """Each access returns a new object, so changing an element has no effect. It is pickled as a list."""

    def __init__(self, length: int, get_record: Callable[[int], Record]) -> None:
        self._indices, self._get_record = range(length), get_record

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | Sequence[Record]:
        if isinstance(index, slice):
            return select_records(self, self._indices[index])
        return self._get_record(self._indices[index])

    def __iter__(self) -> Iterator[Record]:
        return map(self._get_record, self._indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def spool_records[Record](records: Iterable[Record]) -> Sequence[Record]:
    """Write `records` to an owner-only file in TMPDIR. It has no name, so that even a killed process leaves nothing."""
    file, offsets = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115

    def read_record(index: int) -> Record:
        # Unlike a memory map, pread adds nothing to the resident size. It is thread-safe too.
        return pickle.loads(os.pread(file.fileno(), offsets[index + 1] - offsets[index], offsets[index]))

    weakref.finalize(read_record, file.close)
    for record in records:
        offsets.append(offsets[-1] + file.write(pickle.dumps(record)))
    file.flush()
    return LazySequence(len(offsets) - 1, read_record)


def select_records[Record](records: Sequence[Record], indices: Sequence[int]) -> Sequence[Record]:
    return map_records(records.__getitem__, indices)


def map_records[Record](function: Callable[..., Record], *sequences: Sequence[Any]) -> Sequence[Record]:
    """Like `map`, but the result can be indexed and iterated again. Each access calls `function`."""
    return LazySequence(len(sequences[0]), lambda index: function(*(sequence[index] for sequence in sequences)))


def filter_records[Record](predicate: Callable[[Record], object], records: Sequence[Record]) -> Sequence[Record]:
    return select_records(records, array("q", (index for index, record in enumerate(records) if predicate(record))))


def concatenate_records[Record](*parts: Sequence[Record]) -> Sequence[Record]:
    starts = [0, *accumulate(map(len, parts))]

    def get_record(index: int) -> Record:
        part_index = bisect_right(starts, index) - 1
        return parts[part_index][index - starts[part_index]]

    return LazySequence(starts[-1], get_record)


def compute_records_fingerprint(records: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for record in records:
        digest.update(compute_fingerprint(record).encode())
    return digest.hexdigest()


def count_characters(record: object) -> int:
    """Return the total length of the strings in `record` and its nested containers."""
    if isinstance(record, dict):
        return sum(map(count_characters, record.values()))
    if isinstance(record, list | tuple):
        return sum(map(count_characters, record))
    return len(record) if isinstance(record, str) else 0


def batch_records[Record](
    records: Iterable[Record],
    max_count: int,
    max_characters: int = BATCH_CHARACTERS,
    get_length: Callable[[Record], int] = count_characters,
) -> Iterator[list[Record]]:
    """Like `itertools.batched`, but a batch also ends with the record at which it reaches `max_characters`."""
    batch: list[Record] = []
    character_count = 0
    for record in records:
        batch.append(record)
        character_count += get_length(record)
        if len(batch) >= max_count or character_count >= max_characters:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch
