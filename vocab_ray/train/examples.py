"""Prompts and answers for fine-tuning, stored once as a flat array of ids."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from vocab_ray.train.packing import build_example_rows


@dataclass(frozen=True)
class Examples:
    """A selection of examples in some order. A slice has the rows of `build_example_rows`."""

    ids: np.ndarray
    spans: np.ndarray  # for each example: its prompt length, its total length and its offset in `ids`

    @classmethod
    def from_ids(cls, examples: Iterable[tuple[list[int], list[int]]]) -> "Examples":
        """Store each prompt's ids and answer's ids."""
        ids, spans = array("i"), array("q")
        for prompt, answer in examples:
            spans.extend((len(prompt), len(prompt) + len(answer), len(ids)))
            ids.extend(prompt + answer)
        return cls(np.frombuffer(ids, np.int32), np.frombuffer(spans, np.int64).reshape(-1, 3))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, indices: slice) -> np.ndarray:
        """Return rows that are padded to the longest of these examples alone."""
        return build_example_rows(list(Examples(self.ids, self.spans[indices])))

    def __iter__(self) -> Iterator[tuple[list[int], list[int]]]:
        for prompt_length, length, offset in self.spans:
            ids = self.ids[offset : offset + length].tolist()
            yield ids[:prompt_length], ids[prompt_length:]
