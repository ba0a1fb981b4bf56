"""Sampling text from a model."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from vocab_ray.model.loading import get_hidden_size, get_position_limit, set_attention
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_PLACEHOLDER = "VOCABRAYCONTENT"
_MAX_BATCH_SIZES = {"cpu": 64, "cuda": 1024}
_BATCH_MEMORY_FRACTION = 1 / 8  # of a GPU's total, which unlike its free memory keeps sampled text reproducible
_PADDING_TOLERANCE = 1e-3
_PREFILL_ACTIVATION_WIDTHS = 32  # in hidden sizes per token


def _render_user_turn(tokenizer: ModelTokenizer, content: str) -> str:
    conversation = [{"role": "user", "content": content}]
    return tokenizer.hf_tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)


def encode_chat_prompt(tokenizer: ModelTokenizer, instruction: str) -> list[int]:
    return tokenizer.encode_with_special_tokens([_render_user_turn(tokenizer, instruction)])[0]


def encode_prompts(tokenizer: ModelTokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Encode each text as a user turn, or as plain text without a chat template. It cannot produce special tokens."""
    if not tokenizer.is_chat:
        return [tokenizer.start_ids + ids for ids in tokenizer.encode(texts)]
    prefix, _, suffix = _render_user_turn(tokenizer, _PLACEHOLDER).partition(_PLACEHOLDER)
    prefix_ids, suffix_ids = tokenizer.encode_with_special_tokens([prefix, suffix])
    ids, offsets = tokenizer.encode_fragments(texts)
    return [prefix_ids + text_ids.tolist() + suffix_ids for text_ids in np.split(ids, offsets[1:-1])]


def generate_continuations(
    model: Any,
    tokenizer: ModelTokenizer,
    prompts: Sequence[list[int]],
    max_lengths: Sequence[int],
    *,
    seed: int = 0,
    temperature: float = 1.0,
    on_token: Callable[[int, int], bool] = lambda index, token_id: False,
) -> list[list[int]]:
    """Sample in padded batches through the model's own attention and cache, or decode greedily at `temperature` 0.

    A continuation includes the end token, if there is one. `on_token` takes a prompt's index and its next token, and
    returns whether to stop there.
    """
    set_attention(model, None)
    # Explicit, because the checkpoint's generation config would otherwise apply.
    sampling = {"top_k": 0, "top_p": 1.0, "temperature": temperature} if temperature else {}
    config = {
        "do_sample": temperature > 0,
        "eos_token_id": sorted(tokenizer.end_ids) or None,
        "pad_token_id": 0,
        "repetition_penalty": 1.0,
        "suppress_tokens": list(range(len(tokenizer.tokens), tokenizer.embedding_rows)) or None,
        **sampling,
    }
    continuations: list[list[int]] = [[] for _ in prompts]

    def append_token(index: int, token_id: int) -> bool:
        continuations[index].append(token_id)
        is_complete = token_id in tokenizer.end_ids or len(continuations[index]) == max_lengths[index]
        return on_token(index, token_id) or is_complete

    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed)
        for indices in _group_by_length(model, prompts, max_lengths):
            padded = pad_sequence([torch.tensor(prompts[i]) for i in indices], True, -1, "left").to(model.device)
            model.generate(
                padded.clamp(min=0),
                attention_mask=(padded >= 0).long(),
                generation_config=GenerationConfig(max_new_tokens=max(max_lengths[i] for i in indices), **config),
                stopping_criteria=StoppingCriteriaList([_TokenCallback(indices, append_token)]),
            )
    return continuations


class _TokenCallback(StoppingCriteria):
    def __init__(self, indices: list[int], append_token: Callable[[int, int], bool]) -> None:
        self._indices, self._append_token, self._is_finished = indices, append_token, [False] * len(indices)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        rows = zip(self._indices, input_ids[:, -1].tolist(), self._is_finished, strict=True)
        self._is_finished = [is_finished or self._append_token(i, token_id) for i, token_id, is_finished in rows]
        return torch.tensor(self._is_finished, device=input_ids.device)


def _group_by_length(model: Any, prompts: Sequence[list[int]], max_lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield batches of indices that fit in memory, each with similar lengths."""
    max_tokens, max_positions = _get_max_batch_tokens(model), get_position_limit(model.config)
    can_pad = _probe_left_padding(model)
    batch, width = list[int](), 0
    for index in sorted(range(len(prompts)), key=lambda i: (max_lengths[i], len(prompts[i]))):
        # A finished row keeps advancing, so the longest prompt with the longest limit must fit in the positions too.
        length = max(width, len(prompts[index])) + max_lengths[index]
        is_full = len(batch) == _MAX_BATCH_SIZES[model.device.type] or (len(batch) + 1) * length > max_tokens
        if batch and (is_full or length > max_positions or not (can_pad or len(prompts[index]) == width)):
            yield batch
            batch, width = [], 0
        batch.append(index)
        width = max(width, len(prompts[index]))
    if batch:
        yield batch


def _probe_left_padding(model: Any) -> bool:
    """Return whether the padding's ids leave the logits unchanged. Some recurrent models ignore the attention mask."""
    first_id = model.get_output_embeddings().out_features // 4
    ids = first_id + torch.tensor([[0, 1, 2, 3], [4, 5, 2, 3]], device=model.device)
    mask = torch.tensor([[0, 0, 1, 1]], device=model.device)
    with torch.no_grad():
        first, second = (model(row[None], attention_mask=mask, use_cache=False).logits[0, -1].float() for row in ids)
    return bool((first - second).norm() <= _PADDING_TOLERANCE * first.norm())


def _get_max_batch_tokens(model: Any) -> float:
    if model.device.type == "cpu":
        return math.inf
    config = model.config.get_text_config()
    head_count = getattr(config, "num_attention_heads", 1)
    cache_widths = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", 0) or head_count) / head_count
    token_bytes = (cache_widths + _PREFILL_ACTIVATION_WIDTHS) * get_hidden_size(config) * model.dtype.itemsize
    return _BATCH_MEMORY_FRACTION * torch.cuda.get_device_properties(model.device).total_memory / token_bytes
