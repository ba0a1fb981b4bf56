"""Which embedding rows can be reused for new tokens."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

import numpy as np

from vocab_ray.errors import VocabRayError
from vocab_ray.storage.files import read_lines
from vocab_ray.vocabulary.edit import PADDING, UNDER_TRAINED, UNREACHABLE, UNUSED
from vocab_ray.vocabulary.piece_slots import (
    find_decomposable_ids,
    is_decomposable,
    is_numeral_or_symbol,
    select_composite_ids,
)
from vocab_ray.vocabulary.scripts import compile_script_pattern
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# A token that its own text does not produce may still be produced inside a longer text.
_CONTEXTS: list[Callable[[str], str]] = [
    f"{before}{{}}{after}".format
    for before in ("", "a", " ", ".", "1", "\n")
    for after in ("", "a", " ", ".", "1", "\n")
]
_NEVER_IN_UTF8 = {bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}
_CONTROL_BYTES = {bytes([byte]) for byte in (*range(1, 8), *range(14, 27))}


@dataclass(frozen=True)
class ReusableId:
    id: int
    reason: str


class UndertrainedTokenSource(Protocol):
    """Detects under-trained tokens from the model's weights."""

    def find_candidates(self, unused_ids: Sequence[int]) -> list[int]:
        """Return the ids whose rows look untrained, given `unused_ids`, which no training text can contain."""

    def confirm_candidates(self, candidates: Sequence[int]) -> list[int]:
        """Return the `candidates` that the model cannot repeat when prompted."""

    def find_low_norm_ids(self) -> list[int]:
        """Return the ids whose input embeddings have the smallest norms."""


class ReusableIdFinder:
    def __init__(
        self,
        base: ModelTokenizer,
        token_counts: np.ndarray,
        detector: UndertrainedTokenSource | None = None,
        script: str | None = None,
    ) -> None:
        self._base, self._token_counts, self._detector, self._script = base, token_counts, detector, script
        self._padding_ids = range(len(base.tokens), base.embedding_rows)

    def find_reusable_ids(self, policy: str, max_count: int) -> list[ReusableId]:
        """Return at most `max_count` ids, best first. A token follows those built from it, so any prefix is valid."""
        rows = [ReusableId(index, PADDING) for index in self._padding_ids]
        if policy == "none" or (remaining := max_count - len(rows)) <= 0:
            return rows[:max_count]
        if self._base.is_unigram and policy in ("rare", "composite"):
            return rows + [ReusableId(index, policy) for index in islice(self._find_unigram_ids(policy), remaining)]
        if policy == "dead":
            reasons = self._find_dead_ids()
        elif policy == "rare":
            rare_ids = self._filter_by_script(_filter_replaceable_ids(self._base, range(len(self._token_counts))))
            reasons = dict.fromkeys(rare_ids, "rare") | self._find_dead_ids()
        elif policy == "paper":
            reasons = self._find_paper_ids()
        else:
            reasons = dict.fromkeys(read_listed_ids(self._base, Path(policy)), "listed")
        # Among equally frequent tokens, a later id was rarer in the base's own training text.
        order = _sort_leaves_first(self._base, reasons, lambda i: (reasons[i] == "rare", self._token_counts[i], -i))
        return rows + [ReusableId(index, reasons[index]) for index in islice(order, remaining)]

    def _filter_by_script(self, ids: list[int]) -> list[int]:
        is_in_script = compile_script_pattern(self._script).search
        return [index for index in ids if is_in_script(str(self._base.decode_token(index)))] if self._script else ids

    def _find_unigram_ids(self, policy: str) -> Iterable[int]:
        """Order pieces by corpus count and then score: a piece that was rare in pretraining may be common here."""
        ids = sorted(find_decomposable_ids(self._base), key=self._token_counts.__getitem__)
        if policy == "rare":
            return self._filter_by_script(ids)
        script_ids = set(self._filter_by_script(ids))
        return select_composite_ids(
            self._base, (i for i in ids if i in script_ids or is_numeral_or_symbol(self._base.tokens[i]))
        )

    def find_undertrained_candidates(self) -> list[int]:
        """Return the ids whose rows look untrained, unconfirmed and whether or not they are replaceable."""
        if self._detector is None:
            return []
        tokens = list(enumerate(self._base.token_bytes))
        unused_ids = [*(index for index, token in tokens if token in _NEVER_IN_UTF8), *self._padding_ids]
        # Without such rows, control characters are the closest substitute. Prompting confirms each candidate.
        unused_ids = unused_ids or [index for index, token in tokens if token in _CONTROL_BYTES]
        return self._detector.find_candidates(unused_ids)

    def _find_dead_ids(self) -> dict[int, str]:
        unreachable_ids = find_unreachable_ids(self._base, np.flatnonzero(self._token_counts == 0).tolist())
        reasons = dict.fromkeys(unreachable_ids, UNREACHABLE)
        reasons |= {index: UNUSED for index in self._base.unused_ids if not self._token_counts[index]}
        if self._detector is None:
            return reasons
        replaceable_ids = _filter_replaceable_ids(self._base, self.find_undertrained_candidates())
        candidates = {index for index in replaceable_ids if not self._token_counts[index]} - reasons.keys()
        # Prompting is slow, so only tokens that could be retired are confirmed.
        candidates.intersection_update(_sort_leaves_first(self._base, candidates | reasons.keys(), lambda i: (i,)))
        return reasons | dict.fromkeys(self._detector.confirm_candidates(sorted(candidates)), UNDER_TRAINED)

    def _find_paper_ids(self) -> dict[int, str]:
        """Apply Balde et al., section 2.2. Its round trip also flags UTF-8 fragments that real text needs."""
        base = self._base
        ids = [index for index in range(len(base.tokens)) if not _is_protected(base, index)]
        encodings = base.encode(base.backend.decode_batch([[index] for index in ids]))
        reasons = {
            index: "fails round trip" for index, encoding in zip(ids, encodings, strict=True) if encoding != [index]
        }
        low_norm = _filter_replaceable_ids(self._base, self._detector.find_low_norm_ids()) if self._detector else []
        return dict.fromkeys(low_norm, "low norm") | reasons


def _sort_leaves_first(base: ModelTokenizer, ids: Collection[int], priority: Callable[[int], tuple]) -> Iterator[int]:
    """Topologically sort `ids` by `priority`, omitting those that a kept token is built from."""
    parts = _build_merge_graph(base, ids)
    dependent_counts = Counter(chain.from_iterable(parts.values()))
    heap = [(priority(index), index) for index in ids if not dependent_counts[index]]
    heapq.heapify(heap)
    while heap:
        yield (index := heapq.heappop(heap)[1])
        for part in parts[index]:
            dependent_counts[part] -= 1
            if not dependent_counts[part]:
                heapq.heappush(heap, (priority(part), part))


def _filter_replaceable_ids(base: ModelTokenizer, ids: Iterable[int]) -> list[int]:
    """Exclude special tokens, and the bytes, single characters and UTF-8 fragments that unseen text needs."""
    if base.is_unigram:
        return [index for index in ids if is_decomposable(base, index)]
    reserved = base.added_ids.union(base.fallback_ids)
    return [
        index for index in ids if len(base.tokens[index]) > 1 and index not in reserved and base.decode_token(index)
    ]


def find_unreachable_ids(base: ModelTokenizer, ids: Iterable[int]) -> list[int]:
    unreachable = _filter_replaceable_ids(base, ids)
    for add_context in _CONTEXTS:
        unreachable = base.find_round_trip_failures(unreachable, add_context)
    return unreachable


def _build_merge_graph(base: ModelTokenizer, ids: Collection[int]) -> Mapping[int, list[int]]:
    """Map each token's id to those of `ids` that its merges use."""
    tokens, to_id = {base.tokens[index] for index in ids}, base.token_to_id
    parts: defaultdict[int, list[int]] = defaultdict(list)
    for left, right in base.spec["model"].get("merges", []) if tokens else []:
        if left in tokens or right in tokens:
            parts[to_id[left + right]] += [to_id[half] for half in (left, right) if half in tokens]
    return parts


def _is_protected(base: ModelTokenizer, index: int) -> bool:
    """Check for a special token, byte or SentencePiece character, without which some text would not decode."""
    if base.is_unigram:
        return not is_decomposable(base, index)
    is_alphabet = len(base.tokens[index]) <= 1 or index in base.fallback_ids
    return index in base.added_ids or (
        is_alphabet and (not base.is_byte_level or base.token_bytes[index] not in _NEVER_IN_UTF8)
    )


def read_listed_ids(base: ModelTokenizer, path: Path) -> list[int]:
    fields = [field for line in read_lines(path) for field in re.findall(r"[^\s,;\[\]]+", line)]
    if not all(field.isdecimal() for field in fields):
        raise VocabRayError(f"{path} must contain only token ids, as non-negative integers.")
    ids = sorted({int(field) for field in fields} - set(range(len(base.tokens), base.embedding_rows)))
    for index in ids:
        if index >= len(base.tokens) or (_is_protected(base, index) and index not in base.placeholder_ids):
            raise VocabRayError(f"{path} lists id {index}, which is a special token, a byte or outside the vocabulary.")
    listed = set(ids)
    for merged_id, parts in _build_merge_graph(base, ids).items():
        if merged_id not in listed:
            raise VocabRayError(
                f"{path} lists id {parts[0]}, but id {merged_id} is built from it; list both or neither."
            )
    return ids
