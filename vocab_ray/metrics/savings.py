"""Tokens saved on held-out text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from vocab_ray.vocabulary.edit import VocabularyEdit

EncodedTexts = Sequence[Sequence[int]]


@dataclass(frozen=True)
class TokenSavings:
    documents: int
    tokens_before: int
    tokens_after: int
    tokens_saved_percent: float

    @classmethod
    def from_encodings(cls, before: EncodedTexts, after: EncodedTexts) -> "TokenSavings":
        old, new = sum(map(len, before)), sum(map(len, after))
        return cls(len(before), old, new, 100 * (old - new) / old)


def compute_cumulative_savings(edit: VocabularyEdit, after: EncodedTexts) -> np.ndarray:
    """Return the tokens saved by each prefix of `edit.merges`, from one encoding with all of them.

    Each application of a merge saves one token. It is applied once per occurrence of its token or of a token built on
    it.
    """
    token_counts = np.bincount(np.fromiter(chain.from_iterable(after), np.int64), minlength=edit.total_rows)
    merge_counts = {row.token: int(token_counts[row.id]) for row in edit.rows}
    for left, right in sorted(edit.merges, key=lambda merge: -len(merge[0] + merge[1])):
        for operand in (left, right):
            if operand in merge_counts:
                merge_counts[operand] += merge_counts[left + right]
    return np.cumsum([merge_counts[left + right] for left, right in edit.merges])
