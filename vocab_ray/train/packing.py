"""Packing documents into sequences of equal length, without padding.

In a stored sequence, the first token of each document is written as its bitwise complement. Bit 30 marks the tokens of
answers, and bit 29 those of answers that are verbatim quotations.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, cycle, islice

import numpy as np
import torch
from torch import Tensor

IGNORE_INDEX = -100
_ANSWER_BIT, _QUOTATION_BIT = 1 << 30, 1 << 29
_ID_MASK = _QUOTATION_BIT - 1
_PACKING_WINDOW = 32


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    targets: Tensor
    lengths: list[int]
    # Per target, in a batch of packed sequences.
    is_answer: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.bool))
    is_quotation: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.bool))

    @cached_property
    def scored_indices(self) -> Tensor:
        return (self.targets != IGNORE_INDEX).nonzero()[:, 0]

    @property
    def cu_seqlens(self) -> Tensor:
        """The offset of each document, followed by the token count."""
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)

    @property
    def position_ids(self) -> Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths])

    @property
    def scored_lengths(self) -> list[int]:
        return [int((targets != IGNORE_INDEX).sum()) for targets in self.targets.split(self.lengths)]

    @classmethod
    def from_documents(cls, documents: Sequence[Sequence[int]], prompt_lengths: Sequence[int]) -> "Batch":
        """Pack whole documents. The first `prompt_lengths` tokens of each (at least one) are not scored."""
        ids = [token_id for document in documents for token_id in document[:-1]]
        targets: list[int] = []
        for document, prompt_length in zip(documents, prompt_lengths, strict=True):
            targets += [IGNORE_INDEX] * (prompt_length - 1) + [*document[prompt_length:]]
        return cls(torch.tensor(ids), torch.tensor(targets), [len(document) - 1 for document in documents])

    @classmethod
    def from_examples(cls, sequences: np.ndarray) -> "Batch":
        return cls.from_documents(
            [sequence[2 : 2 + sequence[1]].tolist() for sequence in sequences], sequences[:, 0].tolist()
        )

    @classmethod
    def from_packed_rows(cls, sequences: np.ndarray) -> "Batch":
        is_document_start = sequences[:, :-1] < 0
        is_document_start[:, 0] = True
        targets = np.where(sequences[:, 1:] < 0, IGNORE_INDEX, sequences[:, 1:] & _ID_MASK)
        lengths = np.diff(np.flatnonzero(is_document_start), append=is_document_start.size).tolist()
        return cls(
            torch.tensor(strip_document_markers(sequences[:, :-1])).long().flatten(),
            torch.tensor(targets).long().flatten(),
            lengths,
            torch.tensor(sequences[:, 1:] >= _ANSWER_BIT).flatten(),
            torch.tensor(sequences[:, 1:] >= _ANSWER_BIT | _QUOTATION_BIT).flatten(),
        )


def build_example_rows(examples: Sequence[tuple[list[int], list[int]]]) -> np.ndarray:
    """Return one padded row per example: the prompt length, the total length, the prompt and the answer."""
    sequences = np.zeros((len(examples), 2 + max((len(a) + len(b) for a, b in examples), default=0)), np.int32)
    for sequence, (prompt, answer) in zip(sequences, examples, strict=True):
        sequence[: 2 + len(prompt) + len(answer)] = [len(prompt), len(prompt) + len(answer), *prompt, *answer]
    return sequences


def strip_document_markers(sequences: np.ndarray) -> np.ndarray:
    return np.where(sequences < 0, ~sequences, sequences) & _ID_MASK


def mark_document_starts(documents: Iterable[Sequence[int]]) -> Iterator[np.ndarray]:
    for document in documents:
        ids = np.array(document, np.int32)
        ids[0] = ~ids[0]
        yield ids


def pack_sequences(documents: Iterable[np.ndarray], context: int, start_ids: Sequence[int]) -> np.ndarray:
    """Return sequences of `context` inputs and one final target. Each begins with `start_ids`."""
    ids = np.concatenate(list(documents))
    stride = context - len(start_ids)
    ids = np.resize(ids, max(len(ids), stride + 1))  # a text shorter than one sequence repeats
    sequences = np.lib.stride_tricks.sliding_window_view(ids, stride + 1)[::stride]
    return np.hstack([np.tile(np.array(start_ids, np.int32), (len(sequences), 1)), sequences])


@dataclass(frozen=True)
class Example:
    """A prompt with its answer, or a conversation, as the adapted tokenizer encodes it."""

    ids: list[int]
    is_answer: list[bool]  # for each id, whether the model generates it
    is_quotation: bool = False  # whether the answer is the only correct one

    def get_flagged_ids(self) -> list[int]:
        flags = _ANSWER_BIT | _QUOTATION_BIT * self.is_quotation
        return [token_id | flags * is_answer for token_id, is_answer in zip(self.ids, self.is_answer, strict=True)]


def pack_examples(examples: Sequence[Example], context: int, sequence_count: int) -> np.ndarray:
    """Return sequences of `context` inputs and one final target. No example continues in the next sequence.

    Each sequence takes the longest upcoming examples that fit, and ends with a prefix of another. `examples` repeats.
    """
    upcoming = cycle(mark_document_starts(example.get_flagged_ids() for example in examples if example.ids))
    window, sequences = list(islice(upcoming, _PACKING_WINDOW)), np.empty((sequence_count, context + 1), np.int32)
    for sequence in sequences:
        position, index = 0, 0  # starting with the oldest example keeps short ones from accumulating in the window
        while (space := len(sequence) - position) > 0:
            ids = window[index][:space]
            sequence[position : position + len(ids)] = ids
            position += len(ids)
            if len(ids) == len(window[index]) or len(ids) == len(sequence):
                window = [*window[:index], *window[index + 1 :], next(upcoming)]
            fitting = [i for i, candidate in enumerate(window) if len(candidate) <= len(sequence) - position]
            index = max(fitting, key=lambda i: len(window[i]), default=-1) % len(window)
    return sequences
