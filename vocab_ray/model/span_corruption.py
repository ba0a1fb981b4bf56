"""T5's pretraining task (Raffel et al., 2020): replace short spans with sentinels, and decode them."""

from collections.abc import Sequence
from itertools import count, takewhile

import numpy as np

from vocab_ray.errors import VocabRayError
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MASKED_FRACTION, _MEAN_SPAN_LENGTH = 0.15, 3


def _sample_lengths(total: int, part_count: int, rng: np.random.Generator) -> np.ndarray:
    cuts = np.sort(rng.choice(total - 1, part_count - 1, replace=False)) + 1
    return np.diff([0, *cuts, total])


class SpanCorruption:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        ids = (
            tokenizer.token_to_id.get(f"<extra_id_{n}>", tokenizer.token_to_id.get(f"▁<extra_id_{n}>", -1))
            for n in count()
        )
        self._sentinels, self._eos_id = (
            list(takewhile(lambda index: index >= 0, ids)),
            tokenizer.hf_tokenizer.eos_token_id,
        )
        if not self._sentinels:
            raise VocabRayError(f"{tokenizer.files.name} has no sentinel tokens, so it cannot be trained as T5 is.")

    def sample_spans(self, length: int, rng: np.random.Generator) -> list[range]:
        """Sample the spans to mask among `length` (at least 2) units, independently of any vocabulary."""
        masked_count = max(round(length * _MASKED_FRACTION), 1)
        span_count = min(max(round(masked_count / _MEAN_SPAN_LENGTH), 1), len(self._sentinels))
        sizes, gaps = (
            _sample_lengths(masked_count, span_count, rng),
            _sample_lengths(length - masked_count + 1, span_count + 1, rng),
        )
        return [range(end - size, end) for end, size in zip(np.cumsum(gaps[:-1] + sizes), sizes, strict=True)]

    def build_example(self, units: Sequence[Sequence[int]], spans: Sequence[range]) -> tuple[list[int], list[int]]:
        """Return the encoder's ids and the decoder's."""
        source: list[int] = []
        target: list[int] = []
        position = 0
        for sentinel, span in zip(self._sentinels, spans, strict=False):
            source += [*(index for unit in units[position : span.start] for index in unit), sentinel]
            target += [sentinel, *(index for unit in units[span.start : span.stop] for index in unit)]
            position = span.stop
        return [*source, *(index for unit in units[position:] for index in unit), self._eos_id], [*target, self._eos_id]
