"""Embedding texts in batches, and retrieving demonstrations with them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np

from vocab_ray.cluster.data import Worker
from vocab_ray.cluster.executor import Executor
from vocab_ray.data.pairs import Pair
from vocab_ray.progress import create_progress_bar, log_progress
from vocab_ray.storage.files import compute_fingerprint
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.records import (
    batch_records,
    concatenate_records,
    map_records,
    select_records,
)
from vocab_ray.summarization.demonstrations import (
    DemonstrationIndex,
    EmbedFunction,
    get_demonstrations,
    get_retrieval_text,
)

# Each pool of demonstrations, with the test pairs that need one from it.
type Searches = Sequence[tuple[Sequence[Pair], Sequence[Pair]]]

_MIN_BATCH_SIZE, _CHARACTERS_PER_BATCH = 256, 200_000


@contextmanager
def _open_embedder(files: ModelFiles) -> Iterator[EmbedFunction]:
    from vocab_ray.model.encoder import Encoder

    yield Encoder(files).embed_texts


def embed_in_batches(files: ModelFiles, texts: Sequence[str], executor: Executor) -> Iterator[np.ndarray]:
    batch_size = max(_MIN_BATCH_SIZE, _CHARACTERS_PER_BATCH * len(texts) // sum(map(len, texts)))
    worker = Worker(partial(_open_embedder, files), gpus=min(executor.cluster.get_gpu_count(), 1))
    with create_progress_bar("Embedding", len(texts), "") as bar:
        for vectors in executor.map(worker, batch_records(texts, batch_size)):
            bar.update(len(vectors))
            yield vectors


def _precompute_embeddings(files: ModelFiles, pairs: Sequence[Pair], executor: Executor) -> EmbedFunction:
    texts = map_records(get_retrieval_text, pairs)
    text_indices = {compute_fingerprint(text): index for index, text in enumerate(texts)}
    keys = sorted(text_indices)  # so that the batches do not depend on the order of the rows
    log_progress(f"Embedding {len(keys):,} documents to choose demonstrations")
    batches = embed_in_batches(files, select_records(texts, [text_indices[key] for key in keys]), executor)
    vectors = dict(zip(keys, chain.from_iterable(batches), strict=True))
    return lambda queries: np.stack([vectors[compute_fingerprint(text)] for text in queries])


def select_demonstration_indices(
    retriever: ModelFiles | None, searches: Searches, executor: Executor
) -> list[list[int | None]]:
    """Return the index in its pool of each test pair's demonstration. Each text is embedded once."""
    pairs = concatenate_records(*chain.from_iterable(searches))
    embed = _precompute_embeddings(retriever, pairs, executor) if retriever else None
    return [DemonstrationIndex(pool, embed).find_nearest_indices(test_pairs) for pool, test_pairs in searches]


def select_demonstrations(
    retriever: ModelFiles | None, searches: Searches, executor: Executor
) -> list[Sequence[Pair | None]]:
    indices = select_demonstration_indices(retriever, searches, executor)
    return list(map(get_demonstrations, (pool for pool, _ in searches), indices))
