"""Token selection for the transformers backends. Each option has the meaning that it has in vLLM."""

import secrets
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from vocab_ray.generation.engines.interface import SamplingOptions

_MIN_TEMPERATURE = 1e-5


class TokenSampler:
    """Selects one sequence's tokens.

    Attributes:
        logprobs: If requested, the last step's log-probabilities by id, before any bias, penalty or temperature.
    """

    def __init__(self, prompt_ids: list[int], allowed_ids: list[int], options: SamplingOptions) -> None:
        self._ids, self._allowed_ids, self._options = list(prompt_ids), allowed_ids, options
        self._output_counts: Counter[int] = Counter()
        self._is_greedy = options.temperature < _MIN_TEMPERATURE
        self._rng = torch.Generator().manual_seed(secrets.randbits(63) if options.seed is None else options.seed)
        self._warp = LogitsProcessorList()
        if not self._is_greedy:
            self._warp.append(TemperatureLogitsWarper(float(options.temperature)))
            self._warp += [MinPLogitsWarper(options.min_p)] if options.min_p else []
            self._warp += [TopKLogitsWarper(options.top_k)] if options.top_k else []
            self._warp += [TopPLogitsWarper(options.top_p)] if options.top_p < 1 else []
        has_penalty = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        adjusts_logits = has_penalty or options.logit_bias or allowed_ids
        self.is_plain_argmax = self._is_greedy and not adjusts_logits and options.logprobs is None
        self.logprobs: dict[int, float] = {}

    def sample_token(self, logits: Tensor) -> int:
        logits = logits.float().cpu()
        scores = self._warp(None, self._adjust_logits(logits.clone())[None])
        token_id = int(scores.argmax() if self._is_greedy else scores.softmax(1).multinomial(1, generator=self._rng))
        self._ids.append(token_id)
        self._output_counts[token_id] += 1
        if self._options.logprobs is not None:
            ids = [token_id, *logits.topk(self._options.logprobs).indices.tolist()]
            self.logprobs = dict(zip(ids, logits.log_softmax(0)[ids].tolist(), strict=True))
        return token_id

    def _adjust_logits(self, logits: Tensor) -> Tensor:
        options, counts = self._options, self._output_counts
        if options.logit_bias:
            logits[list(options.logit_bias)] += torch.tensor(list(options.logit_bias.values()))
        if options.repetition_penalty != 1:
            penalize = RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty))
            logits = penalize(torch.tensor([self._ids]), logits[None])[0]
        if counts and (options.presence_penalty or options.frequency_penalty):
            frequencies = torch.tensor(list(counts.values()))
            logits[list(counts)] -= options.presence_penalty + options.frequency_penalty * frequencies
        if self._allowed_ids:
            allowed = torch.tensor(self._allowed_ids)
            logits = torch.full_like(logits, -torch.inf).index_copy_(0, allowed, logits[allowed])
        return logits


class SamplingBackend:
    """The part that the transformers backends share: the model, and a sampler for each running request."""

    def __init__(self, model: Any, vocabulary_size: int) -> None:
        """Ids from `vocabulary_size` on are padding, and are never generated."""
        self._model = model.eval()
        self._vocabulary_size = vocabulary_size
        self._samplers: dict[str, TokenSampler] = {}

    def _sample_tokens(self, keys: Iterable[str], logits: Tensor) -> dict[str, int]:
        logits = logits[:, : self._vocabulary_size]
        return {
            key: greedy_id if self._samplers[key].is_plain_argmax else self._samplers[key].sample_token(row)
            for key, row, greedy_id in zip(keys, logits, logits.argmax(1).tolist(), strict=True)
        }

    def get_logprobs(self, key: str) -> list[dict[int, float]]:
        return [self._samplers[key].logprobs]
