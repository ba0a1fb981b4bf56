"""Word fragmentation under a tokenizer.

As in Lanz and Pecina, words are whitespace-delimited and tokenized with their leading space. Tokens per word is
averaged over documents, and the percentage of split (OOV) words is pooled over all words.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vocab_ray.results import FragmentationMetrics
from vocab_ray.vocabulary.edit import escape_token
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_WORST_WORD_COUNT = 20
_TEXTS_PER_BATCH = 100_000
_CANDIDATES_PER_BATCH = 2000


@dataclass(frozen=True)
class SplitWord:
    word: str
    count: int
    pieces: list[str]


@dataclass(frozen=True)
class Fragmentation:
    words: int
    tokens_per_word: float
    oov_words_percent: float
    worst_words: list[SplitWord]

    def to_metrics(self) -> FragmentationMetrics:
        return {"tokens_per_word": self.tokens_per_word, "oov_words_percent": self.oov_words_percent}


def measure_fragmentation(
    tokenizer: ModelTokenizer, batches: Iterable[pa.RecordBatch], printable_words: pa.Array
) -> Fragmentation:
    """Measure all words in `batches`, and name only those in `printable_words`."""
    document_count = word_count = split_count = 0
    ratio_sum = 0.0
    candidate_counts: Counter[str] = Counter()
    for batch in batches:
        texts = batch["text"]
        word_lists = pc.utf8_split_whitespace(texts)
        offsets = word_lists.offsets.to_numpy()
        distinct = word_lists.flatten().dictionary_encode()
        words, codes = distinct.dictionary, distinct.indices.to_numpy()
        mid_text_lengths = np.diff(tokenizer.encode_fragments([" " + word for word in words.to_pylist()])[1])
        lengths = mid_text_lengths[codes]
        lengths[offsets[:-1]] = [len(ids) for ids in tokenizer.encode(words.take(codes[offsets[:-1]]).to_pylist())]
        document_count += len(texts)
        word_count += len(codes)
        split_count += int((lengths > 1).sum())
        ratio_sum += float((np.add.reduceat(lengths, offsets[:-1]) / np.diff(offsets)).sum())

        counts = np.bincount(codes)
        extra_tokens = counts * (mid_text_lengths - 1) * pc.is_in(words, printable_words).to_numpy(zero_copy_only=False)
        top = np.argsort(-extra_tokens, kind="stable")[: min(_CANDIDATES_PER_BATCH, np.count_nonzero(extra_tokens > 0))]
        candidate_counts.update(dict(zip(words.take(top).to_pylist(), counts[top].tolist(), strict=True)))
    worst_words = _select_worst_words(tokenizer, candidate_counts)
    return Fragmentation(word_count, ratio_sum / document_count, 100 * split_count / word_count, worst_words)


def measure_text_fragmentation(tokenizer: ModelTokenizer, texts: Sequence[str]) -> FragmentationMetrics:
    """Return tokens per word and the OOV percentage of in-memory texts."""
    batches = (pa.record_batch({"text": batch}) for batch in batched(texts, _TEXTS_PER_BATCH))
    return measure_fragmentation(tokenizer, batches, pa.array([], pa.string())).to_metrics()


def _select_worst_words(tokenizer: ModelTokenizer, counts: Counter[str]) -> list[SplitWord]:
    """Return the words with the most tokens in excess of one per occurrence."""
    ids, offsets = tokenizer.encode_fragments([" " + word for word in counts])
    pieces = [escape_token(tokenizer.token_bytes[index]) for index in ids.tolist()]
    words = [
        SplitWord(word, count, pieces[offsets[i] : offsets[i + 1]]) for i, (word, count) in enumerate(counts.items())
    ]
    return sorted(words, key=lambda word: (-word.count * (len(word.pieces) - 1), word.word))[:_WORST_WORD_COUNT]
