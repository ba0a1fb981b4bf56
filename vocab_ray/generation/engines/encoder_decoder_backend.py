"""Static batching for T5. Finished sequences leave the batch; new requests wait for the next batch."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.sampler import SamplingBackend, TokenSampler


class EncoderDecoderBackend(SamplingBackend):
    def __init__(self, model: Any, vocabulary_size: int) -> None:
        super().__init__(model, vocabulary_size)
        self._pending: dict[str, list[int]] = {}
        self._last_ids: dict[str, int] = {}  # each sequence's last token, in batch order
        self._cache: Any = None

    def add(self, key: str, ids: list[int], allowed_ids: list[int], sampling: SamplingOptions) -> None:
        self._pending[key], self._samplers[key] = ids, TokenSampler([], allowed_ids, sampling)

    def _start_batch(self) -> None:
        prompts, device = [torch.tensor(ids) for ids in self._pending.values()], self._model.device
        self._mask = pad_sequence([torch.ones_like(ids) for ids in prompts], batch_first=True).to(device)
        self._encoder_states = self._model.encoder(pad_sequence(prompts, batch_first=True).to(device), self._mask)[0]
        self._last_ids = dict.fromkeys(self._pending, self._model.config.decoder_start_token_id)
        self._pending, self._cache = {}, None

    @torch.inference_mode()
    def step(self) -> dict[str, list[int]]:
        if not (active_rows := [row for row, key in enumerate(self._last_ids) if key in self._samplers]):
            self._start_batch()
        elif len(active_rows) < len(self._last_ids):
            self._last_ids = {key: token_id for key, token_id in self._last_ids.items() if key in self._samplers}
            self._mask, self._encoder_states = self._mask[active_rows], self._encoder_states[active_rows]
            self._cache.batch_select_indices(torch.tensor(active_rows))
        output = self._model(
            encoder_outputs=(self._encoder_states,),
            attention_mask=self._mask,
            decoder_input_ids=torch.tensor([*self._last_ids.values()], device=self._model.device)[:, None],
            cache=self._cache,
            use_cache=True,
        )
        self._cache = output.past_key_values
        self._last_ids = self._sample_tokens(self._last_ids, output.logits[:, 0])
        return {key: [token_id] for key, token_id in self._last_ids.items()}

    def remove(self, key: str) -> None:
        del self._samplers[key]
        self._pending.pop(key, None)

    def close(self) -> None:
        self._model = self._cache = None
