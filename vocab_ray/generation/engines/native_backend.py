"""Decoding through the model's own attention and cache, for architectures that `TransformersBackend` rejects.

Each sequence has its own forward pass, because padding and a shared cache are what such models handle differently.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.probe import probe_decoding
from vocab_ray.generation.engines.sampler import SamplingBackend, TokenSampler
from vocab_ray.model.loading import set_attention


def get_rope_switch_length(config: Any) -> int | None:
    """Return the length beyond which LongRoPE uses other frequencies for all positions, if the model has it."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return parameters["original_max_position_embeddings"] if parameters.get("rope_type") == "longrope" else None


@dataclass
class _Sequence:
    ids: list[int]
    cached_length: int = 0
    cache: Any = None


class NativeBackend(SamplingBackend):
    def __init__(self, model: Any, vocabulary_size: int) -> None:
        super().__init__(model, vocabulary_size)
        set_attention(model, None)
        self._sequences: dict[str, _Sequence] = {}
        self._parameter_names = inspect.signature(model.forward).parameters.keys()
        self._rope_switch_length = get_rope_switch_length(model.config)
        probes = [_Sequence([]), _Sequence([])]

        def compute_probe_logits(all_ids: list[list[int]]) -> Tensor:
            probes[0].ids, probes[1].ids = all_ids
            return torch.stack(list(map(self._compute_logits, probes)))

        # Without a cache that passes the probe, every step computes the whole sequence.
        self.uses_cache = True
        self.uses_cache = probe_decoding(model, vocabulary_size, compute_probe_logits)

    def add(self, key: str, ids: list[int], allowed_ids: list[int], sampling: SamplingOptions) -> None:
        self._sequences.setdefault(key, _Sequence(list(ids)))
        self._samplers[key] = TokenSampler(ids, allowed_ids, sampling)

    def step(self) -> dict[str, list[int]]:
        # One prefill per step, so that new requests do not stall the running ones.
        next_key = next((key for key, sequence in self._sequences.items() if not sequence.cached_length), None)
        running = {key: each for key, each in self._sequences.items() if each.cached_length or key == next_key}
        logits = torch.stack(list(map(self._compute_logits, running.values())))
        for key, token_id in self._sample_tokens(running, logits).items():
            running[key].ids.append(token_id)
        return {key: sequence.ids[-1:] for key, sequence in running.items()}

    @torch.inference_mode()
    def _compute_logits(self, sequence: _Sequence) -> Tensor:
        length, device = len(sequence.ids), self._model.device
        if sequence.cached_length == self._rope_switch_length:
            sequence.cache = None
        start = 0 if sequence.cache is None else sequence.cached_length
        optional = {"position_ids": torch.arange(start, length, device=device)[None], "logits_to_keep": 1}
        output = self._model(
            input_ids=torch.tensor([sequence.ids[start:]], device=device),
            use_cache=self.uses_cache,
            **({"cache": sequence.cache} if start else {}),
            **{name: value for name, value in optional.items() if name in self._parameter_names},
        )
        sequence.cached_length, sequence.cache = length, output["cache"] if self.uses_cache else None
        return output.logits[0, -1]

    def remove(self, key: str) -> None:
        del self._sequences[key], self._samplers[key]

    def close(self) -> None:
        self._model = None
        self._sequences.clear()
