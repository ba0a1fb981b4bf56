"""Selecting and ordering training sequences.

Domain terms cluster in few documents, so a short run on random sequences would miss many new tokens. It instead
selects, from a much larger pool, the sequences that cover the most tokens not yet selected.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from vocab_ray.train.packing import strip_document_markers

_POOL_FACTOR = 30
# Selected sequences contain more new tokens than real text does, so a run ends on random ones.
_RANDOM_TAIL_FRACTION = 0.35
_BATCHES_PER_SORT_GROUP = 16
_MAX_POOL_TOKENS = 5_000_000


def compute_pool_tokens(tokens: int) -> int:
    """Return the size of the pool to select from. A long run covers every token without selection."""
    return max(min(_POOL_FACTOR * tokens, _MAX_POOL_TOKENS), int(1.2 * tokens))


def sample_shuffled_rows(sequences: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `count` sequences, repeating none until all have been used."""
    epochs = [rng.permutation(len(sequences)) for _ in range(count // len(sequences) + 1)]
    return sequences[np.concatenate(epochs)[:count]]


def rank_by_token_coverage(sequences: Sequence[np.ndarray] | np.ndarray, new_ids: list[int]) -> Iterator[int]:
    """Lazily yield the index of the sequence that best covers the new tokens that earlier ones lack."""
    is_new = np.zeros(max(int(max(ids.max(initial=0) for ids in sequences)), *new_ids) + 1, bool)
    is_new[new_ids] = True
    occurrences = [ids[is_new[ids]] for ids in sequences]
    new_ids_by_sequence = list(map(np.unique, occurrences))
    # A token's gain grows with its frequency, and shrinks each time that it is selected.
    token_weights = np.sqrt(np.bincount(np.concatenate(occurrences), minlength=len(is_new)))
    selection_counts = np.zeros(len(token_weights))

    def compute_gain(index: int) -> float:
        ids = new_ids_by_sequence[index]
        return float((token_weights[ids] / (1 + selection_counts[ids])).sum()) / max(len(sequences[index]), 1)

    heap = [(-compute_gain(index), index) for index in range(len(sequences))]
    heapq.heapify(heap)
    while heap:
        # Lazy greedy selection: gains only decrease, so one that exceeds the next stale gain is the maximum.
        index = heapq.heappop(heap)[1]
        if heap and (gain := compute_gain(index)) < -heap[0][0]:
            heapq.heappush(heap, (-gain, index))
        else:
            selection_counts[new_ids_by_sequence[index]] += 1
            yield index


def select_by_token_coverage(
    sequences: np.ndarray, count: int, new_ids: list[int], rng: np.random.Generator
) -> np.ndarray:
    if not new_ids or len(sequences) < 2 * count:
        return sample_shuffled_rows(sequences, count, rng)
    ranking = rank_by_token_coverage(strip_document_markers(sequences), new_ids)
    selected = list(islice(ranking, count - int(_RANDOM_TAIL_FRACTION * count)))
    random_tail = sample_shuffled_rows(np.delete(sequences, selected, axis=0), count - len(selected), rng)
    return np.concatenate([sequences[rng.permutation(np.array(selected, np.int64))], random_tail])


def interleave_rows(sequences: np.ndarray, inserted: np.ndarray) -> np.ndarray:
    """Insert `inserted` at even intervals."""
    indices = (np.arange(len(inserted)) + 0.5) * len(sequences) / max(len(inserted), 1)
    return np.insert(sequences, indices.astype(np.int64), inserted, axis=0)


def batch_by_length(examples: np.ndarray, epochs: int, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return full batches in random order, each of examples with similar lengths, which are in column 1."""
    sequences = sample_shuffled_rows(examples, max(epochs * len(examples) // batch_size, 1) * batch_size, rng)
    sort_group = np.arange(len(sequences)) // max(
        min(_BATCHES_PER_SORT_GROUP, len(examples) // batch_size) * batch_size, batch_size
    )
    batches = sequences[np.lexsort((sequences[:, 1], sort_group))].reshape(-1, batch_size, sequences.shape[1])
    return batches[rng.permutation(len(batches))].reshape(sequences.shape)
