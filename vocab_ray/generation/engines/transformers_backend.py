"""Continuous batching on a stock transformers model.

All running sequences are concatenated into one row, and attention is computed per sequence on its KV cache. `generate`
instead pads to the longest prompt, waits for the longest output and copies the cache at each token. transformers'
continuous batching is slower on a CPU: see benchmarks/generation_speed.py.
"""

import operator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from vocab_ray.errors import VocabRayError
from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.native_backend import get_rope_switch_length
from vocab_ray.generation.engines.probe import probe_decoding
from vocab_ray.generation.engines.sampler import SamplingBackend, TokenSampler
from vocab_ray.model.loading import set_attention

_ATTENTION_NAME = "per_sequence_kv_cache"
# The layers of transformers' cache that hold only keys and values, or nothing because they share another layer's.
_KV_LAYER_NAMES = ("DynamicLayer", "DynamicSlidingWindowLayer")
_SHARED_LAYER_NAME = "DummyLayer"
_CACHE_GROWTH_TOKENS = 256
_PREFILL_TOKENS_PER_STEP = 1024
_MIN_SHARED_PREFIX_LENGTH = 64


@dataclass
class _Sequence:
    ids: list[int]
    cached_length: int = 0
    cache: dict[nn.Module, Tensor] = field(default_factory=dict)  # each layer's keys and values
    windows: dict[nn.Module, int | None] = field(default_factory=dict)  # each layer's, for the probe

    @property
    def uncached_ids(self) -> list[int]:
        return self.ids[self.cached_length :]

    def append_kv(self, layer: nn.Module, new_kv: Tensor) -> Tensor:
        end = self.cached_length + new_kv.shape[2]
        if layer not in self.cache or end > self.cache[layer].shape[2]:
            resized = new_kv.new_empty(2, new_kv.shape[1], end + _CACHE_GROWTH_TOKENS, new_kv.shape[3])
            if self.cached_length:
                resized[:, :, : self.cached_length] = self.cache[layer][:, :, : self.cached_length]
            self.cache[layer] = resized
        self.cache[layer][:, :, self.cached_length : end] = new_kv
        return self.cache[layer][:, :, :end]


def _attend_to_cache(query: Tensor, kv: Tensor, scale: float | None, window: int | None) -> Tensor:
    attend = partial(nn.functional.scaled_dot_product_attention, scale=scale)
    (head_count, query_length, head_size), length = query.shape, kv.shape[2]
    window = window or length
    if query_length == 1:  # query heads that share a KV head are then equivalent to several queries of one head
        keys, values = kv[:, None, :, -window:]
        return attend(query.view(1, kv.shape[1], -1, head_size), keys, values).reshape(1, head_count, -1)
    mask, offset = None, length - query_length
    if offset or length > window:
        mask = query.new_ones(query_length, length, dtype=torch.bool).tril(offset).triu(offset - window + 1)
    keys, values = kv[:, None]
    return attend(query[None], keys, values, mask, is_causal=mask is None, enable_gqa=True)[0].transpose(0, 1)


def _compute_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, sequences: list[_Sequence],
    scaling: float | None = None, sliding_window: int | None = None, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    # A soft cap changes only large scores, which the probe may not reach.
    if any(value is not None for value in (attention_mask, kwargs.get("s_aux"), kwargs.get("softcap"))):
        raise ValueError("Attention masks, sinks and soft caps are not supported.")
    sequences[0].windows[module] = sliding_window
    lengths = [len(sequence.ids) - sequence.cached_length for sequence in sequences]
    inputs = zip(sequences, query[0].split(lengths, 1), torch.cat([key, value]).split(lengths, 2), strict=True)
    outputs = [
        _attend_to_cache(q, sequence.append_kv(module, kv), scaling, sliding_window) for sequence, q, kv in inputs
    ]
    return torch.cat(outputs)[None], None


AttentionInterface.register(_ATTENTION_NAME, _compute_attention)


class TransformersBackend(SamplingBackend):
    def __init__(self, model: Any, vocabulary_size: int) -> None:
        """Replace the attention of `model`.

        Raises:
            VocabRayError: The logits would differ from the model's own. `model` then has its stock attention.
        """
        super().__init__(model, vocabulary_size)
        self._sequences: dict[str, _Sequence] = {}
        self._previous = _Sequence([])
        is_supported = self._probe_model()
        set_attention(model, _ATTENTION_NAME if is_supported else None)
        if not is_supported:
            raise VocabRayError(f"The {model.config.model_type} architecture cannot decode in an unpadded batch.")

    def _probe_model(self) -> bool:
        model, probes = self._model, [_Sequence([]), _Sequence([])]

        def compute_probe_logits(all_ids: list[list[int]]) -> Tensor:
            probes[0].ids, probes[1].ids = all_ids
            set_attention(model, _ATTENTION_NAME)
            return self._compute_logits(probes)

        # With LongRoPE, the longest sequence in the batch would select the frequencies of all.
        if get_rope_switch_length(model.config) or not probe_decoding(
            model, self._vocabulary_size, compute_probe_logits
        ):
            return False
        # The probe is shorter than a window, and some models apply theirs only in the mask. Their cache states it.
        layers, windows = DynamicCache(config=model.config).layers, probes[0].windows.values()
        return len(windows) == model.config.get_text_config().num_hidden_layers and all(
            type(layer).__name__ in _KV_LAYER_NAMES and getattr(layer, "sliding_window", None) == (window or None)
            for layer, window in zip(layers, windows, strict=False)
            if type(layer).__name__ != _SHARED_LAYER_NAME
        )

    def add(self, key: str, ids: list[int], allowed_ids: list[int], sampling: SamplingOptions) -> None:
        self._sequences.setdefault(key, _Sequence(list(ids)))
        self._samplers[key] = TokenSampler(ids, allowed_ids, sampling)

    def step(self) -> dict[str, list[int]]:
        running, prefill_budget = {}, _PREFILL_TOKENS_PER_STEP
        for key, sequence in self._sequences.items():
            if not sequence.cached_length:
                if prefill_budget <= 0 or not self._try_start(sequence):
                    continue
                prefill_budget -= len(sequence.uncached_ids)
            running[key] = sequence
        logits = self._compute_logits(list(running.values()))
        for key, token_id in self._sample_tokens(running, logits).items():
            running[key].ids.append(token_id)
        return {key: sequence.ids[-1:] for key, sequence in running.items()}

    def _try_start(self, sequence: _Sequence) -> bool:
        """Reuse the KV cache of a prefix shared with the previous prompt. Return False if it is not yet computed."""
        previous = self._previous
        prefix_length = sum(takewhile(bool, map(operator.eq, sequence.ids[:-1], previous.ids[:-1])))
        if prefix_length >= _MIN_SHARED_PREFIX_LENGTH:
            if prefix_length > previous.cached_length:
                return False
            sequence.cached_length = prefix_length
            sequence.cache = {layer: kv[:, :, :prefix_length] for layer, kv in previous.cache.items()}
        self._previous = sequence
        return True

    @torch.inference_mode()
    def _compute_logits(self, sequences: list[_Sequence]) -> Tensor:
        to_tensor = partial(torch.tensor, device=self._model.device)
        ids = [sequence.uncached_ids for sequence in sequences]
        positions = [range(sequence.cached_length, len(sequence.ids)) for sequence in sequences]
        logits = self._model(
            to_tensor([[*chain(*ids)]]),
            position_ids=to_tensor([[*chain(*positions)]]),
            sequences=sequences,
            logits_to_keep=to_tensor([*map(len, ids)]).cumsum(0) - 1,
            use_cache=False,
        ).logits
        for sequence in sequences:
            sequence.cached_length = len(sequence.ids)
        return logits[0]

    def remove(self, key: str) -> None:
        del self._sequences[key], self._samplers[key]

    def close(self) -> None:
        self._model, self._previous = None, _Sequence([])
        self._sequences.clear()
