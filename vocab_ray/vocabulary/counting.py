"""Occurrence counts of each distinct span, with a few of the groups that it occurs in.

Counts merge associatively and commutatively, so any number of workers gives the same vocabulary.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vocab_ray.data.corpus import read_shard
from vocab_ray.vocabulary.contexts import compute_context_masks, count_after_titles
from vocab_ray.vocabulary.spans import SpanSplitter

# A word repeated in one document says less about unseen documents than its count suggests, so repeats are damped.
# Weights are integers, because floating-point sums depend on their order.
_DAMPING_EXPONENT = 0.7
UNIT_WEIGHT = 16


def truncate_group_hashes(groups: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Truncate hashes to 32 bits, to pack them with a span index. A collision can only undercount groups."""
    return groups.to_numpy().astype(np.uint32)


def _find_run_starts(values: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]])[: len(values)])


@dataclass(frozen=True)
class SpanCounts:
    """Statistics of each distinct span.

    `group_hashes` keeps only the lowest few hashes per span. That decides exactly whether a set of spans occurs in that
    many groups, in memory that does not grow with the number of groups.
    """

    spans: pa.Array
    totals: np.ndarray
    counts: np.ndarray  # this and the following fields cover only training documents
    weights: np.ndarray
    title_counts: np.ndarray
    context_masks: np.ndarray
    group_hashes: np.ndarray
    group_offsets: np.ndarray

    @classmethod
    def _from_pairs(
        cls,
        spans: pa.Array,
        sums: Sequence[np.ndarray],
        context_masks: np.ndarray,
        span_group_pairs: np.ndarray,
        max_group_hashes: int,
    ) -> "SpanCounts":
        """Build counts from `span_group_pairs`, which are sorted `span index << 32 | group hash` values."""
        span_group_pairs = span_group_pairs[_find_run_starts(span_group_pairs)]
        span_ids = span_group_pairs >> 32
        is_kept = np.ones(len(span_ids), bool)
        is_kept[max_group_hashes:] = span_ids[max_group_hashes:] != span_ids[:-max_group_hashes]
        offsets = np.concatenate([[0], np.cumsum(np.bincount(span_ids[is_kept], minlength=len(spans)))])
        totals, counts, weights, title_counts = (column.astype(np.int64) for column in sums)
        group_hashes = span_group_pairs[is_kept].astype(np.uint32)
        return cls(spans, totals, counts, weights, title_counts, context_masks, group_hashes, offsets)

    def to_table(self) -> pa.Table:
        groups = pa.LargeListArray.from_arrays(self.group_offsets, self.group_hashes)
        columns = [self.spans, self.totals, self.counts, self.weights, self.title_counts, self.context_masks, groups]
        return pa.table(columns, ["span", "total", "count", "weight", "title_count", "context_mask", "witnesses"])

    @classmethod
    def from_table(cls, table: pa.Table) -> "SpanCounts":
        spans, *statistics, groups = (column.combine_chunks() for column in table.columns)
        group_hashes, offsets = groups.flatten().to_numpy(), groups.offsets.to_numpy()
        totals, counts, weights, title_counts, context_masks = (column.to_numpy() for column in statistics)
        return cls(spans, totals, counts, weights, title_counts, context_masks, group_hashes, offsets - offsets[0])


def count_shard(path: Path, splitter: SpanSplitter, last_held_out_group: int, max_group_hashes: int) -> pa.Table:
    """Count the spans of a shard. Held-out documents add only to `totals`, which protects their tokens from reuse."""
    shard = read_shard(path)
    spans, lengths = splitter.split_texts(shard["text"])
    is_training = shard["group"].to_numpy() > last_held_out_group
    document_order = np.argsort(groups := truncate_group_hashes(shard["group"]))
    document_ranks = np.argsort(document_order)
    # Pack the span index above the document's rank. The sort takes half the time if they fit in 32 bits.
    span_count, shift = len(spans.dictionary), len(shard).bit_length()
    dtype = np.int32 if span_count << shift < 2**31 else np.int64
    occurrences = spans.indices.to_numpy().astype(dtype)
    occurrences <<= shift
    occurrences |= np.repeat(document_ranks.astype(dtype), lengths)
    occurrences.sort()
    run_starts = _find_run_starts(occurrences)
    repeats = np.diff(run_starts, append=len(occurrences))
    distinct = occurrences[run_starts].astype(np.int64)
    span_ids, document = distinct >> shift, document_order[distinct & ((1 << shift) - 1)]
    totals = np.bincount(span_ids, repeats, span_count)
    is_counted = is_training[document]
    span_ids, document, repeats = span_ids[is_counted], document[is_counted], repeats[is_counted]
    damped_weights = np.rint(UNIT_WEIGHT * np.arange(repeats.max(initial=0) + 1) ** _DAMPING_EXPONENT)
    span_group_pairs = (span_ids << 32) | groups[document]
    return SpanCounts._from_pairs(
        spans.dictionary.cast(pa.large_string()),
        [
            totals,
            np.bincount(span_ids, repeats, span_count),
            np.bincount(span_ids, damped_weights[repeats], span_count),
            count_after_titles(spans, lengths, is_training),
        ],
        compute_context_masks(spans, lengths, is_training),
        span_group_pairs,
        max_group_hashes,
    ).to_table()


def _sum_tables(tables: Sequence[pa.Table], max_group_hashes: int) -> pa.Table:
    parts = SpanCounts.from_table(pa.concat_tables(tables))
    spans = parts.spans.dictionary_encode()
    span_ids, span_count = spans.indices.to_numpy().astype(np.int64), len(spans.dictionary)
    span_group_pairs = np.sort((np.repeat(span_ids, np.diff(parts.group_offsets)) << 32) | parts.group_hashes)
    sums = [
        np.bincount(span_ids, column, span_count)
        for column in (parts.totals, parts.counts, parts.weights, parts.title_counts)
    ]
    context_masks = np.zeros(span_count, np.uint64)
    np.bitwise_or.at(context_masks, span_ids, parts.context_masks)
    return SpanCounts._from_pairs(spans.dictionary, sums, context_masks, span_group_pairs, max_group_hashes).to_table()


def merge_counts(tables: Iterable[pa.Table], max_group_hashes: int) -> pa.Table:
    pending: list[pa.Table] = []
    for table in tables:
        pending.append(table)
        # Merging only when the pending tables are as large as the total keeps time and memory linear.
        if sum(map(len, pending[1:])) > max(len(pending[0]), 2**21):
            pending = [_sum_tables(pending, max_group_hashes)]
    merged = _sum_tables(pending, max_group_hashes)
    return merged.take(pc.sort_indices(merged["span"]))
