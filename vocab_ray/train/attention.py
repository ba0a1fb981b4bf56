"""Attention over packed documents: each attends to itself alone, with no mask and no padding."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

PACKED_ATTENTION = "packed_documents"
_QUERY_BLOCK_SIZE = 128
# Their effect can be too small on a short probe to tell from rounding.
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias", "indices")
# GPU images with torch 2.11 accept grouped key heads without this argument.
_GQA_ARGUMENTS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend with plain products. In bfloat16 on a CPU, the fused kernel's backward pass is much slower."""
    head_count, length, _ = query.shape
    query = (query * scale).unflatten(0, (len(key), -1))
    causal_mask = torch.full((_QUERY_BLOCK_SIZE, length + _QUERY_BLOCK_SIZE), -torch.inf, dtype=query.dtype).triu_(
        length + 1
    )
    outputs = []
    for block_index, block in enumerate(query.split(_QUERY_BLOCK_SIZE, dim=2)):
        start, size = block_index * _QUERY_BLOCK_SIZE, block.shape[2]
        end = start + size
        mask = causal_mask[:size, length - start : length + size].repeat(block.shape[1], 1)
        weights = torch.baddbmm(mask, block.flatten(1, 2), key[:, :end].mT).softmax(-1)
        outputs.append(torch.bmm(weights, value[:, :end]).view(head_count, size, -1))
    return torch.cat(outputs, dim=1)


def _attend_document(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    mask, length = None, query.shape[1]
    if window and window < length:
        mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    elif query.is_cpu and query.dtype == torch.bfloat16 and query.requires_grad:
        return _attend_in_blocks(query, key, value, scale)
    attend = nn.functional.scaled_dot_product_attention
    return attend(query[None], key[None], value[None], mask, is_causal=mask is None, scale=scale, enable_gqa=True)[0]


def _attend_packed(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cu_seqlens: Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend in one variable-length kernel if `cu_seqlens` is on a GPU, and otherwise in one call per document."""
    if attention_mask is not None or any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS):
        raise ValueError(f"Packed attention takes no attention_mask and none of {_UNSUPPORTED_OPTIONS}.")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not cu_seqlens.is_cpu:
        query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
        # The token count bounds every document's length, and unlike their maximum it causes no recompilation.
        bounds = (cu_seqlens, cu_seqlens, len(query), len(query))
        window_size = ((sliding_window or 0) - 1, 0)
        output: Any = varlen_attn(query, key, value, *bounds, scale=scale, window_size=window_size, **_GQA_ARGUMENTS)
        return output[None], None
    lengths = cu_seqlens.diff().tolist()
    documents = zip(*(part.squeeze(0).split(lengths, dim=1) for part in (query, key, value)), strict=True)
    outputs = [_attend_document(q, k, v, scale, sliding_window).transpose(0, 1) for q, k, v in documents]
    return torch.cat(outputs)[None], None


AttentionInterface.register(PACKED_ATTENTION, _attend_packed)
