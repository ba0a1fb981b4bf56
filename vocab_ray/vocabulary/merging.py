"""BPE training over base token ids: repeatedly merge the most frequent allowed pair.

The usual trainer updates the counts of neighbouring pairs at each occurrence, which is too slow in Python. But a pair
gains occurrences only when one of its halves is created. So each pair's positions are found once, with array
operations, and its count is corrected only when it reaches the top of the heap.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

BOUNDARY = 0  # the symbol that never merges; base id n is symbol n + 1
_IS_RIGHT = 1 << 30  # flags a neighbour's symbol

Pieces = tuple[int, ...]  # a token as a sequence of base ids


@dataclass(frozen=True)
class SymbolStream:
    """Text as symbols, starting and ending with `BOUNDARY`."""

    symbols: np.ndarray
    weights: np.ndarray | None  # per position; None when every position counts once


@dataclass(frozen=True)
class Merge:
    left: Pieces
    right: Pieces
    weight: int
    occurrences: int | None = None  # None if equal to `weight`

    @property
    def pieces(self) -> Pieces:
        return self.left + self.right

    @property
    def count(self) -> int:
        return self.weight if self.occurrences is None else self.occurrences


# Called once per pair, with its base ids and its start positions.
MergeFilter = Callable[[Pieces, np.ndarray], bool]


class _PairQueue:
    """The pairs that one merge created (or that the text began with), most frequent first."""

    __slots__ = ("ends", "keys", "next", "positions", "starts", "weights")

    def __init__(self, keys: np.ndarray, positions: np.ndarray, weights: np.ndarray | None, min_weight: int) -> None:
        """Group `positions` by `keys`, which must be sorted. Positions must ascend within each key."""
        is_edge = np.ones(len(keys) + 1, bool)
        np.not_equal(keys[1:], keys[:-1], out=is_edge[1:-1])
        edges = is_edge.nonzero()[0]
        starts, ends = edges[:-1], edges[1:]
        totals = ends - starts if weights is None else np.add.reduceat(weights[positions], starts)
        order = (-totals).argsort(kind="stable")[: np.count_nonzero(totals >= min_weight)]
        self.starts, self.ends, self.weights = starts[order], ends[order], totals[order]
        self.keys, self.positions, self.next = keys[self.starts], positions, 0


class BpeTrainer:
    def __init__(self, stream: SymbolStream, vocabulary_size: int, min_weight: int) -> None:
        """Index the pairs of `stream`. Those with a weight under `min_weight` are never merged."""
        self._symbols = stream.symbols.copy()
        self._weights, self._min_weight = stream.weights, min_weight
        # A symbol occupies one position per base token, so this is also the distance to the previous symbol.
        self._previous_lengths = np.ones(len(self._symbols), np.int16)
        self._first_new_symbol = vocabulary_size + 1
        self._new_pieces: list[Pieces] = []
        self._heap: list[tuple[int, int, int, _PairQueue | np.ndarray]] = []
        self._tie_breaker = count()
        self._push_initial_pairs()

    def learn_merges(self, is_allowed: MergeFilter) -> Iterator[Merge]:
        symbols = self._symbols
        while self._heap:
            negative_weight, key, _, source = heapq.heappop(self._heap)
            if isinstance(source, _PairQueue):
                # Indexing would convert 32-bit positions each time.
                positions = source.positions[source.starts[source.next] : source.ends[source.next]].astype(np.intp)
                source.next += 1
                self._push_next_pair(source)
            else:
                positions = source
            left, right = key >> 32, key & 0xFFFFFFFF
            left_pieces, right_pieces = self._get_pieces(left), self._get_pieces(right)
            positions = positions[(symbols[positions] == left) & (symbols[len(left_pieces) :][positions] == right)]
            disjoint = _remove_overlaps(positions, len(left_pieces)) if left == right else positions
            weight = len(disjoint) if self._weights is None else int(self._weights[disjoint].sum())
            if weight < -negative_weight:
                if weight >= self._min_weight:
                    heapq.heappush(self._heap, (-weight, key, next(self._tie_breaker), positions))
            elif is_allowed(left_pieces + right_pieces, disjoint):
                merge = Merge(left_pieces, right_pieces, weight)
                self._apply_merge(disjoint, merge)
                yield merge

    def _get_pieces(self, symbol: int) -> Pieces:
        new_index = symbol - self._first_new_symbol
        return (symbol - 1,) if new_index < 0 else self._new_pieces[new_index]

    def _push_next_pair(self, queue: _PairQueue) -> None:
        if queue.next < len(queue.keys):
            entry = (-int(queue.weights[queue.next]), int(queue.keys[queue.next]), next(self._tie_breaker), queue)
            heapq.heappush(self._heap, entry)

    def _push_initial_pairs(self) -> None:
        symbols = self._symbols
        # Symbols are renumbered densely so that a pair and its position fit in one integer: sorting values is
        # several times faster than sorting indices. Left symbols go in batches to bound the memory.
        present = np.flatnonzero(np.bincount(symbols))
        dense = np.zeros(present[-1] + 1, np.int32)
        dense[present] = np.arange(len(present))
        position_bits, symbol_bits = len(symbols).bit_length(), len(present).bit_length()
        batch_bits = max(2 * symbol_bits + position_bits - 63, position_bits - 23, 0)
        batch = (dense & ((1 << batch_bits) - 1)).astype(np.int16)[symbols[:-1]]
        batch[(symbols[:-1] == BOUNDARY) | (symbols[1:] == BOUNDARY)] = -1
        for batch_index in range(1 << batch_bits):
            positions = np.flatnonzero(batch == batch_index)
            left = (dense[symbols[positions]] >> batch_bits).astype(np.int64)
            packed = (left << symbol_bits | dense[symbols[1:][positions]]) << position_bits | positions
            packed.sort()
            positions = (packed & ((1 << position_bits) - 1)).astype(np.int32)
            queue = _PairQueue(packed >> position_bits, positions, self._weights, self._min_weight)
            first = positions[queue.starts]
            queue.keys = symbols[first].astype(np.int64) << 32 | symbols[first + 1]
            self._push_next_pair(queue)

    def _apply_merge(self, positions: np.ndarray, merge: Merge) -> None:
        symbol, length = self._first_new_symbol + len(self._new_pieces), len(merge.pieces)
        self._new_pieces.append(merge.pieces)
        symbols = self._symbols
        symbols[len(merge.left) :][positions] = BOUNDARY
        symbols[positions] = symbol
        self._previous_lengths[length:][positions] = length

        before = positions - self._previous_lengths[positions]
        previous, following = symbols[before].astype(np.int64), symbols[length:][positions].astype(np.int64)
        # Each value has a neighbour's symbol in its high bits and the pair's position in its low 32 bits.
        packed = np.concatenate([
            (previous << 32 | before)[(previous != BOUNDARY) & (previous != symbol)],
            ((following | _IS_RIGHT) << 32 | positions)[following != BOUNDARY],
        ])  # fmt: skip
        if len(packed):
            packed.sort()
            queue = _PairQueue(packed >> 32, packed.astype(np.int32), self._weights, self._min_weight)
            neighbour = queue.keys
            queue.keys = np.where(
                neighbour & _IS_RIGHT, neighbour ^ (symbol << 32 | _IS_RIGHT), neighbour << 32 | symbol
            )
            self._push_next_pair(queue)


def _remove_overlaps(positions: np.ndarray, symbol_length: int) -> np.ndarray:
    """Keep every second position in a run of one symbol: BPE merges the first and second, then the third and fourth."""
    indices = np.arange(len(positions))
    is_continuation = np.diff(positions, prepend=positions[:1]) == symbol_length
    return positions[(indices - np.maximum.accumulate(np.where(is_continuation, 0, indices))) % 2 == 0]
