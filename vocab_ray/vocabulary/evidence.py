"""The corpus as streams of base ids for `BpeTrainer`, with the groups that each position comes from."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from vocab_ray.vocabulary.counting import UNIT_WEIGHT, SpanCounts, truncate_group_hashes
from vocab_ray.vocabulary.identifiers import IdentifierDetector
from vocab_ray.vocabulary.marks import SCRIPT_CLASS
from vocab_ray.vocabulary.merging import BOUNDARY, SymbolStream
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import UNUSED_PREFIX, encode_texts

# The context of a phrase on each side: this many base tokens, at up to this many of its occurrences.
_CONTEXT_OFFSETS = np.arange(4)
_CONTEXT_SAMPLE_SIZES = (12, 1000)
_DOCUMENT_END = -1


def gather_ragged_rows(values: np.ndarray, offsets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Concatenate the given `rows` of a ragged array."""
    return pa.LargeListArray.from_arrays(offsets, values).take(rows).flatten().to_numpy()


@dataclass(frozen=True)
class GroupIndex:
    """For each unit of text (a span or a document), a few of the groups that it occurs in."""

    group_hashes: np.ndarray
    offsets: np.ndarray

    def has_min_group_count(self, units: np.ndarray, min_count: int) -> bool:
        seen: set[int] = set()
        for unit in dict.fromkeys(units.tolist()):
            seen.update(self.group_hashes[self.offsets[unit] : self.offsets[unit + 1]].tolist())
            if len(seen) >= min_count:
                return True
        return False


@dataclass(frozen=True)
class BpeTrainingData:
    stream: SymbolStream
    unit_weight: int
    unit_ends: np.ndarray  # positions in the stream
    unit_counts: np.ndarray | None  # None when every unit occurs once
    groups: GroupIndex
    min_contexts: int = 0  # 0 when the units are spans, whose contexts were counted with the corpus

    def has_independent_contexts(self, positions: np.ndarray, length: int) -> bool:
        """Check that the `length` symbols at `positions` have `min_contexts` distinct contexts on each side."""

        def count_distinct(indices: np.ndarray) -> int:
            return len(set(map(tuple, self.stream.symbols.take(indices, mode="clip").tolist())))

        samples = (positions[:: len(positions) // size + 1, None] for size in _CONTEXT_SAMPLE_SIZES)
        return not self.min_contexts or any(
            count_distinct(starts - 1 - _CONTEXT_OFFSETS) >= self.min_contexts
            and count_distinct(starts + length + _CONTEXT_OFFSETS) >= self.min_contexts
            for starts in samples
        )

    def has_min_group_count(self, positions: np.ndarray, min_count: int) -> bool:
        # Most tokens reach `min_count` within a small sample of their occurrences.
        samples = (positions[:: len(positions) // (2 * min_count) + 1], positions)
        return any(
            self.groups.has_min_group_count(self.unit_ends.searchsorted(sample), min_count) for sample in samples
        )

    def count_occurrences(self, positions: np.ndarray) -> int:
        if self.unit_counts is None:
            return len(positions)
        return int(self.unit_counts[self.unit_ends.searchsorted(positions)].sum())


@dataclass(frozen=True)
class SpanSample:
    """Running text as span indices, where the 2 indices past the last span mark document ends and other boundaries."""

    span_indices: np.ndarray
    group_hashes: np.ndarray  # per document


class EncodedSpans:
    """The corpus's distinct spans under the base tokenizer. Properties are lazy, so that threads can share the work."""

    def __init__(self, counts: pa.Table, rules: TokenRules) -> None:
        self.base, self.table, self._rules = rules.base, SpanCounts.from_table(counts), rules
        self.groups = GroupIndex(self.table.group_hashes, self.table.group_offsets)
        self.texts: list[str] = self.table.spans.to_pylist()

    @cached_property
    def _ids_and_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        return self.base.encode_fragments(self.texts)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self._ids_and_offsets[1])

    @cached_property
    def token_counts(self) -> np.ndarray:
        """Occurrences of each base id, held-out documents included."""
        counts = np.bincount(
            self._ids_and_offsets[0], np.repeat(self.table.totals, self.lengths), len(self.base.tokens)
        )
        # A span ends before a placeholder's digits, so any placeholder in the corpus counts for all of them.
        if self.base.placeholder_ids and pc.any(pc.ends_with(self.table.spans, UNUSED_PREFIX)).as_py():
            counts[list(self.base.placeholder_ids)] += 1
        return counts

    @property
    def total_tokens(self) -> int:
        return int(self.lengths @ self.table.totals)

    @cached_property
    def detector(self) -> IdentifierDetector:
        return IdentifierDetector(self.table, self._rules.settings)

    @cached_property
    def is_masked(self) -> np.ndarray:
        """The spans from which no token is learned."""
        if not (exclusions := self._rules.exclusions):
            return self.detector.is_identifier
        return self.detector.is_identifier | np.array([exclusions.matches_text(text) for text in self.texts])

    def get_mask(self, included_terms: Sequence[str]) -> np.ndarray:
        """Return `is_masked` without the spans in `included_terms`, whose occurrences must be counted."""
        is_included = pc.is_in(self.table.spans, pa.array(included_terms, pa.large_string()))
        return self.is_masked & ~is_included.to_numpy(zero_copy_only=False)

    def find_token_spans(self, tokenizer: Tokenizer, rows: np.ndarray, token_count: int) -> list[np.ndarray]:
        """Encode the spans at `rows`, and return the span of each occurrence of each id below `token_count`."""
        encodings = encode_texts(tokenizer, [self.texts[row] for row in rows.tolist()])
        ids = np.fromiter(chain.from_iterable(encodings), np.int64)
        sorted_rows = np.repeat(rows, list(map(len, encodings)))[np.argsort(ids, kind="stable")]
        ends = np.cumsum(np.bincount(ids, minlength=token_count)[:token_count]).tolist()
        return [sorted_rows[start:end] for start, end in pairwise([0, *ends])]

    def split_sample(self, sample: Iterable[pa.Table], splitter: SpanSplitter) -> SpanSample:
        index_batches, length_batches, group_batches = [], [], []
        for documents in sample:
            spans, span_counts = splitter.split_texts(documents["text"].combine_chunks())
            table_indices = pc.index_in(spans.dictionary.cast(pa.large_string()), self.table.spans).to_numpy()
            index_batches.append(table_indices.take(spans.indices.to_numpy()))
            length_batches.append(span_counts)
            group_batches.append(truncate_group_hashes(documents["group"]))
        indices, document_ends = np.concatenate(index_batches), np.cumsum(np.concatenate(length_batches))
        positions = np.concatenate([[0], document_ends, self.detector.find_unattested_boundaries(indices)])
        markers = np.full(len(positions), len(self.texts) + 1, np.int32)
        markers[1 : len(document_ends) + 1] = len(self.texts)
        return SpanSample(np.insert(indices, positions, markers), np.concatenate(group_batches))

    def _find_inner_boundaries(self, rules: TokenRules) -> np.ndarray:
        """Return the positions of the ids that start a pre-token inside a span with combining marks.

        Whether a mark starts a pre-token depends on the text before it, so a candidate's own text does not show it.
        """
        if not rules.splits_at_marks:
            return np.zeros(0, np.int64)
        has_mark = pc.match_substring_regex(self.table.spans, rf"{SCRIPT_CLASS}\p{{M}}|\p{{M}}{SCRIPT_CLASS}")
        (ids, offsets), token_bytes, positions = self._ids_and_offsets, self.base.token_bytes, []
        for row in np.flatnonzero(has_mark.to_numpy(zero_copy_only=False)).tolist():
            pre_token_ends = set(accumulate(map(len, rules.split_pre_tokens(self.texts[row]))))
            start, end = offsets[row : row + 2].tolist()
            token_ends = accumulate(len(token_bytes[index]) for index in ids[start : end - 1].tolist())
            positions += [position for position, byte in enumerate(token_ends, start + 1) if byte in pre_token_ends]
        return np.array(positions, np.int64)

    def _build_symbols(
        self, rules: TokenRules, blocked_ids: Collection[int], is_masked: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the symbols of all spans, and each span's offset into them."""
        (ids, offsets), boundaries = self._ids_and_offsets, self._find_inner_boundaries(rules)
        id_to_symbol = np.arange(1, len(self.base.tokens) + 1, dtype=np.int32)
        id_to_symbol[list(blocked_ids)] = BOUNDARY
        symbols = np.where(np.repeat(is_masked, self.lengths), np.int32(BOUNDARY), id_to_symbol[ids])
        return np.insert(symbols, boundaries, BOUNDARY), offsets + boundaries.searchsorted(offsets)

    def build_word_data(
        self, rules: TokenRules, blocked_ids: Collection[int], is_masked: np.ndarray
    ) -> BpeTrainingData:
        """Build a stream of the distinct spans, weighted by their frequency."""
        table, (span_symbols, offsets) = self.table, self._build_symbols(rules, blocked_ids, is_masked)
        rows = np.flatnonzero((self.lengths > 1) & (table.counts > 0))
        lengths, symbols = np.diff(offsets)[rows], gather_ragged_rows(span_symbols, offsets, rows)
        symbols = np.insert(symbols, np.append(0, np.cumsum(lengths)), BOUNDARY)
        weights = np.append(0, np.repeat(table.weights[rows], lengths + 1))
        groups = GroupIndex(
            gather_ragged_rows(table.group_hashes, table.group_offsets, rows),
            np.append(0, np.cumsum(np.diff(table.group_offsets)[rows])),
        )
        return BpeTrainingData(
            SymbolStream(symbols, weights), UNIT_WEIGHT, np.cumsum(lengths + 1), table.counts[rows], groups
        )

    def build_phrase_data(
        self, rules: TokenRules, sample: SpanSample, blocked_ids: Collection[int], is_masked: np.ndarray
    ) -> BpeTrainingData:
        """Build a stream of the running text in `sample`."""
        span_symbols, offsets = self._build_symbols(rules, blocked_ids, is_masked)
        span_symbols = np.append(span_symbols, np.array([_DOCUMENT_END, BOUNDARY], np.int32))
        symbols = gather_ragged_rows(span_symbols, np.append(offsets, offsets[-1] + [1, 2]), sample.span_indices)
        ends = np.flatnonzero(symbols == _DOCUMENT_END)
        groups = GroupIndex(sample.group_hashes, np.arange(len(ends) + 1))
        return BpeTrainingData(
            SymbolStream(np.maximum(symbols, BOUNDARY), None), 1, ends, None, groups, self.detector.min_contexts
        )
