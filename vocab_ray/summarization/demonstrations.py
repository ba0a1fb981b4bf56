"""Retrieving the nearest training pair for each document, as its few-shot demonstration."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from vocab_ray.data.deduplication import NearDuplicateIndex
from vocab_ray.data.pairs import Pair
from vocab_ray.metrics.novelty import split_words
from vocab_ray.storage.model_files import ModelFiles, find_encoder
from vocab_ray.storage.records import (
    batch_records,
    map_records,
    spool_records,
)

EmbedFunction = Callable[[Sequence[str]], np.ndarray]

_QUERY_BATCH_SIZE, _MAX_SCORE_COUNT = 256, 2**24


def find_retriever(name: str) -> ModelFiles | None:
    """Return the encoder's files, or None for BM25."""
    return None if name.lower() == "bm25" else find_encoder(name)


def get_retrieval_text(pair: Pair) -> str:
    return f"{pair.get('query', '')} {pair['source']}".lstrip()


def get_demonstrations(pool: Sequence[Pair], indices: Sequence[int | None]) -> Sequence[Pair | None]:
    return map_records(lambda index: None if index is None else pool[index], indices)


def _build_bm25_scorer(texts: Sequence[str]) -> EmbedFunction:
    import bm25s

    vocabulary: dict[str, int] = {}
    ids = spool_records(
        [vocabulary.setdefault(word, len(vocabulary)) for word in split_words(text) or [""]] for text in texts
    )
    index = bm25s.BM25(csc_backend="scipy")  # the default takes 60% more memory
    index.index(bm25s.tokenization.Tokenized(ids, vocabulary), show_progress=False)

    def score_query(query: str) -> np.ndarray:
        return index.get_scores_from_ids(index.get_tokens_ids(split_words(query)))

    return lambda queries: np.stack([score_query(query) for query in queries])


class DemonstrationIndex:
    def __init__(self, pool: Sequence[Pair], embed: EmbedFunction | None, vectors: np.ndarray | None = None) -> None:
        """Index `pool` for cosine similarity, or for BM25 if `embed` is None. `vectors` are its cached embeddings."""
        self._pool, self._duplicates = pool, NearDuplicateIndex.from_texts(map_records(itemgetter("source"), pool))
        self._groups = np.array([pair.get("group", "") for pair in pool])
        texts = map_records(get_retrieval_text, pool)
        if embed:
            pool_vectors = embed(texts) if vectors is None else vectors
            self._score_queries: EmbedFunction = lambda queries: embed(queries) @ pool_vectors.T
        else:
            self._score_queries = _build_bm25_scorer(texts)

    def find_nearest(self, pairs: Sequence[Pair]) -> list[Pair | None]:
        return list(get_demonstrations(self._pool, self.find_nearest_indices(pairs)))

    def find_nearest_indices(self, pairs: Sequence[Pair]) -> list[int | None]:
        """Return the index of each pair's nearest neighbor, excluding itself, its near-duplicates and its group."""
        indices = []
        for batch in batch_records(pairs, min(_QUERY_BATCH_SIZE, _MAX_SCORE_COUNT // len(self._pool))):
            batch_scores = self._score_queries([get_retrieval_text(pair) for pair in batch])
            for pair, scores in zip(batch, batch_scores, strict=True):
                scores[self._duplicates.find_duplicates(pair["source"])] = -np.inf
                if pair.get("group"):
                    scores[self._groups == pair["group"]] = -np.inf
                indices.append(int(scores.argmax()) if scores.max() > -np.inf else None)
        return indices
