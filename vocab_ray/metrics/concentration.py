"""OOV concentration and fragment score, as the summarization tables of Balde et al. use them.

One fixed pattern splits the words, not each tokenizer's pre-tokenizer, so values are comparable across vocabularies.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import regex

from vocab_ray.storage.records import (
    batch_records,
)
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# Runs of letters, of up to three digits, of punctuation and of white space, as in Llama 3's pre-tokenizer.
_WORD = regex.compile(
    r"(?i:'(?:[stmd]|re|ve|ll))|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEXTS_PER_BATCH, _CHARACTERS_PER_BATCH = 512, 250_000


def compute_oov_concentration(tokenizer: ModelTokenizer, texts: Sequence[str]) -> dict[str, list[float]]:
    """Return each text's `tokens`, percentage of multi-token words (`oov`) and tokens per word (`fragment_score`)."""
    metrics: dict[str, list[float]] = {"tokens": [], "oov": [], "fragment_score": []}
    is_split: dict[str, bool] = {}
    for batch in batch_records(texts, _TEXTS_PER_BATCH, _CHARACTERS_PER_BATCH):
        words = [_WORD.findall(text) for text in batch]
        new_words = list(set(chain.from_iterable(words)) - is_split.keys())
        lengths = np.diff(tokenizer.encode_fragments(new_words)[1]).tolist()
        # Some tokenizers split every number into digits, which is independent of the domain.
        is_split |= {word: length > 1 and not word.isdigit() for word, length in zip(new_words, lengths, strict=True)}
        for text_words, ids in zip(words, tokenizer.encode(batch), strict=True):
            metrics["tokens"].append(len(ids))
            metrics["oov"].append(100 * sum(map(is_split.__getitem__, text_words)) / max(len(text_words), 1))
            metrics["fragment_score"].append(len(ids) / max(len(text_words), 1))
    return metrics
