"""Bits per byte: the loss of the same text under models with different vocabularies.

Loss per token is not comparable, since longer tokens are fewer and harder to predict. Fixed token windows would give
the larger vocabulary more context. So the text is split once, and every model scores the same passages.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from vocab_ray.metrics.significance import compute_bootstrap_means, compute_confidence_interval
from vocab_ray.model.span_corruption import SpanCorruption
from vocab_ray.results import BitsPerByteMetrics
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MAX_PREFIX_CHARACTERS = 24
# In text without spaces, a run of one script counts as a word.
WORD_PATTERN = regex.compile(r"\s*(?:\p{Han}+|\p{Hiragana}+|[\p{Katakana}ー]+|[^\s\p{Han}\p{Hiragana}\p{Katakana}]+)")


@dataclass(frozen=True)
class Passage:
    """The prefix is not scored: a model without a BOS token cannot score its first token."""

    prefix: str
    continuation: str


@dataclass(frozen=True)
class ScoringInputs:
    documents: list[list[int]]
    prompt_lengths: list[int]
    byte_count: int  # UTF-8 length of the scored tokens


def compute_bits_per_byte(nats: float, byte_count: int) -> float:
    return nats / math.log(2) / byte_count


def split_passages(
    base: ModelTokenizer, documents: Sequence[str], max_passage_tokens: int, total_tokens: int
) -> list[Passage]:
    """Take passages round-robin from `documents` until they have about `total_tokens` base tokens."""
    passages: list[Passage] = []
    for _, passage, token_count in iter_document_passages(base, documents, max_passage_tokens):
        if total_tokens <= 0:
            break
        passages.append(passage)
        total_tokens -= token_count
    return passages


def iter_document_passages(
    base: ModelTokenizer, documents: Sequence[str], max_passage_tokens: int
) -> Iterator[tuple[int, Passage, int]]:
    """Yield passages round-robin from `documents`, each with its document's index and its token count."""
    iterators = deque(enumerate(_iter_passages(base, document, max_passage_tokens) for document in documents))
    while iterators:
        index, iterator = iterators.popleft()
        if item := next(iterator, None):
            yield index, *item
            iterators.append((index, iterator))


def _iter_passages(base: ModelTokenizer, text: str, max_tokens: int) -> Iterator[tuple[Passage, int]]:
    while text:
        window = text[: 16 * max_tokens]
        offsets = base.backend.encode(window, add_special_tokens=False).offsets
        end = len(window) if len(offsets) <= max_tokens else max(offsets[max_tokens][0], 1)
        if end < len(text) and (space := text.rfind(" ", end // 2, end + 1)) > 0:
            end = space
        passage, text = text[:end], text[end:].lstrip()
        prefix_length = space if (space := passage.find(" ", 1, _MAX_PREFIX_CHARACTERS)) > 0 else 1
        if len(passage) > prefix_length:
            yield Passage(passage[:prefix_length], passage[prefix_length:]), min(len(offsets), max_tokens)


def _encode_with_span_corruption(tokenizer: ModelTokenizer, passages: Sequence[Passage]) -> ScoringInputs:
    """Encode for an encoder-decoder, which is scored on masked words that are the same for every vocabulary."""
    corruption, rng = SpanCorruption(tokenizer), np.random.default_rng(0)
    documents, prompt_lengths, byte_count = [], [], 0
    for passage in passages:
        words = [f" {passage.prefix}", *(WORD_PATTERN.findall(passage.continuation) or [passage.continuation])]
        ids, offsets = tokenizer.encode_fragments(words)
        spans = corruption.sample_spans(len(words), rng)
        source, target = corruption.build_example([unit.tolist() for unit in np.split(ids, offsets[1:-1])], spans)
        documents.append(source + target)
        prompt_lengths.append(len(source))
        byte_count += sum(len(words[index].encode()) for span in spans for index in span)
    return ScoringInputs(documents, prompt_lengths, byte_count)


def encode_passages(
    tokenizer: ModelTokenizer, passages: Sequence[Passage], edit: VocabularyEdit | None = None
) -> ScoringInputs:
    """Encode `passages`. With a causal model's `edit`, the scored text has the ids that the model generates."""
    if tokenizer.files.is_encoder_decoder:
        return _encode_with_span_corruption(tokenizer, passages)
    prefixes = [tokenizer.start_ids + ids for ids in tokenizer.encode([passage.prefix for passage in passages])]
    ids, offsets = tokenizer.encode_fragments([passage.continuation for passage in passages])
    to_output_ids = edit.to_output_ids if edit else list
    documents = [
        prefix + to_output_ids(ids[offsets[index] : offsets[index + 1]].tolist())
        for index, prefix in enumerate(prefixes)
    ]
    byte_count = sum(len(passage.continuation.encode()) for passage in passages)
    return ScoringInputs(documents, [len(prefix) for prefix in prefixes], byte_count)


def compare_bits_per_byte(
    base_nats: Sequence[float], adapted_nats: Sequence[float], byte_count: int
) -> BitsPerByteMetrics:
    """Compare two models' losses on the same passages, with a 95% paired bootstrap interval for their ratio."""
    base, adapted = compute_bootstrap_means(np.column_stack([base_nats, adapted_nats])).T
    return {
        "base": compute_bits_per_byte(sum(base_nats), byte_count),
        "adapted": compute_bits_per_byte(sum(adapted_nats), byte_count),
        "ratio": sum(adapted_nats) / sum(base_nats),
        "interval": compute_confidence_interval(adapted / base),
        "bytes": byte_count,
    }
