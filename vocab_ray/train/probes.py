"""Measuring how an architecture behaves, in place of a list of families that would be wrong for the next one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vocab_ray.errors import find_memory_error
from vocab_ray.model.loading import get_position_limit
from vocab_ray.train.decoder import Decoder
from vocab_ray.train.interception import replace_forward
from vocab_ray.train.packing import Batch

TRAITS_FILE = "architecture.json"
_DOCUMENT_LENGTHS = (5, 9, 16)
_WINDOW_KEYWORDS = ("window", "attention_chunk_size", "index_topk")
_SMALL_LOGIT, _LARGE_LOGIT = 2.0**-10, 2.0**14
# The largest relative error of a token's hidden state that other kernels explain.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15}
# The same kernels compute a document whatever precedes it, except that experts group their tokens.
_LEAK_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.02}


@dataclass(frozen=True)
class ArchitectureTraits:
    is_packed: bool = False  # whether documents can share one row
    logit_scale: float = 1.0
    logit_cap: float | None = None


# By configuration, since a run loads the same model for many stages.
_traits: dict[tuple[str, torch.dtype], ArchitectureTraits] = {}


def probe_architecture(model: Any) -> ArchitectureTraits:
    if model.config.is_encoder_decoder:
        return ArchitectureTraits()
    if (key := (model.config.to_json_string(use_diff=False), model.dtype)) not in _traits:
        _traits[key] = ArchitectureTraits(
            _probe_packing(Decoder(model, model.device)), *_measure_logit_transform(model)
        )
    return _traits[key]


def build_probe_batch(model: Any, lengths: list[int], seed: int = 0) -> Batch:
    """Return documents of random ordinary tokens. Special tokens are at either end of a vocabulary."""
    size, generator = model.get_output_embeddings().out_features, torch.Generator().manual_seed(seed)
    ids = torch.randint(size // 8, size // 2, (sum(lengths),), generator=generator, device="cpu")
    return Batch(ids, ids.roll(-1), lengths)


@torch.no_grad()
def _measure_logit_transform(model: Any) -> tuple[float, float | None]:
    """Pass known values out of the output layer, and read the scale and soft cap from the logits that result."""
    output_layer, ids = model.get_output_embeddings(), build_probe_batch(model, [2]).ids.to(model.device)
    values = torch.tensor([[[_SMALL_LOGIT], [_LARGE_LOGIT]]], device=model.device)
    with replace_forward(output_layer, lambda hidden: values.repeat(1, 1, output_layer.out_features)):
        small, large = model(input_ids=ids[None], use_cache=False).logits[0, :, ids[0]].tolist()
    scale = small / _SMALL_LOGIT
    return scale, large if large < scale * _LARGE_LOGIT / 2 else None


def _get_probe_lengths(config: Any) -> list[int]:
    """Return document lengths, the last beyond every attention window that the model's positions can exceed."""
    limit, fields = get_position_limit(config), config.get_text_config().to_dict().items()
    windows = [size for name, size in fields if type(size) is int and any(key in name for key in _WINDOW_KEYWORDS)]
    window = max((size for size in windows if size < limit), default=0)
    return [*_DOCUMENT_LENGTHS[:-1], min(_DOCUMENT_LENGTHS[-1] + window * 5 // 4, limit)]


def _compute_max_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-12)).max())


@torch.no_grad()
def _probe_packing(decoder: Decoder) -> bool:
    """Return whether packed documents get the hidden states that they get alone. Leaves `decoder` unpacked."""
    model, first_length = decoder.model, _DOCUMENT_LENGTHS[0]
    batch = build_probe_batch(model, _get_probe_lengths(model.config))
    other_start = build_probe_batch(model, [first_length], seed=1).ids
    changed = Batch(torch.cat([other_start, batch.ids[first_length:]]), batch.targets, batch.lengths)
    try:
        decoder.set_packing(True)
        actual, after_other_start = decoder(batch), decoder(changed)
    except Exception as error:  # an architecture rejects the packed arguments in its own way
        if find_memory_error(error):
            raise
        return False
    finally:
        decoder.set_packing(False)
    dtype = torch.float32 if model.dtype == torch.float32 else torch.bfloat16
    leak = _compute_max_error(after_other_start[first_length:], actual[first_length:])
    deviation = _compute_max_error(actual, decoder(batch))
    return leak <= _LEAK_TOLERANCES[dtype] and deviation <= _TOLERANCES[dtype]
