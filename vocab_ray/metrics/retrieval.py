"""Exact rank of each term's definition among all definitions (Lanz and Pecina), in bounded memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vocab_ray.results import RetrievalMetrics

RANK_CUTOFFS = (1, 10, 100, 1000, 2000)
_BLOCK_SIZE = 4096


class VectorFile:
    """Vectors on disk, read in blocks: 290,000 vectors of a large model take 5 GB."""

    def __init__(self, path: Path, batches: Iterator[np.ndarray]) -> None:
        self._path, self.vector_count, self._width = path, 0, 0
        with path.open("wb") as file:
            for batch in batches:
                batch.astype(np.float32).tofile(file)
                self.vector_count, self._width = self.vector_count + len(batch), batch.shape[1]

    def iter_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        with self._path.open("rb") as file:
            for start in range(0, self.vector_count, _BLOCK_SIZE):
                yield start, np.fromfile(file, np.float32, _BLOCK_SIZE * self._width).reshape(-1, self._width)

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.array(np.memmap(self._path, np.float32, "r", shape=(self.vector_count, self._width))[rows])


def compute_ranks(queries: VectorFile, candidates: VectorFile, target_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield 1-based ranks for each block of queries. Ties rank ahead of the target, or constant vectors would win."""
    for start, block in queries.iter_blocks():
        targets = target_indices[start : start + len(block)]
        # Matmul rounding depends on the shape, so an exact tie can fall slightly below the target's score.
        threshold = np.einsum("ij,ij->i", block, candidates.read_rows(targets))[:, None] - np.float32(1e-6)
        ranks = np.ones(len(block), np.int64)
        for offset, candidate_block in candidates.iter_blocks():
            is_ahead = block @ candidate_block.T >= threshold
            rows = np.flatnonzero((offset <= targets) & (targets < offset + len(candidate_block)))
            is_ahead[rows, targets[rows] - offset] = False
            ranks += np.bitwise_count(np.packbits(is_ahead, axis=1)).sum(1, dtype=np.int64)
        yield ranks


def compute_retrieval_metrics(ranks: np.ndarray, cutoffs: Sequence[int] = RANK_CUTOFFS) -> RetrievalMetrics:
    """Return Success@k and MRR@k, from 0 to 100."""
    return {
        "success": {str(cutoff): 100 * float((ranks <= cutoff).mean()) for cutoff in cutoffs},
        "mrr": {str(cutoff): 100 * float(((ranks <= cutoff) / ranks).mean()) for cutoff in cutoffs},
    }
