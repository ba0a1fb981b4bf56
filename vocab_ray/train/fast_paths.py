"""GPU fast paths for training steps. They must reproduce the plain path on a real batch before they are used.

Scoring always takes the plain path, so validation and the export's reference losses do not depend on them.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vocab_ray.errors import get_first_line
from vocab_ray.train.config import TrainConfig
from vocab_ray.train.float8 import ALIGNMENT, Float8Linear
from vocab_ray.train.loss import Loss
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.packing import Batch
from vocab_ray.train.parallelize import accumulate_gradients

VARLEN_ATTENTION, COMPILED_BLOCKS, FLOAT8 = "variable-length attention", "compiled blocks", "FP8 products"
_MIN_TOKENS_TO_COMPILE = 2_000_000  # per worker; a shorter run does not recover the compile time
_MAX_RELATIVE_LOSS_ERROR = 0.02
_MIN_GRADIENT_COSINE, _MIN_FLOAT8_GRADIENT_COSINE = 0.98, 0.9


def select_fast_paths(config: TrainConfig, token_count: int, *, is_packed: bool) -> list[str]:
    """Return the fast paths to try for a run of `token_count` tokens. Each depends on those before it."""
    if config.device != "cuda" or config.precision != "bfloat16" or not is_packed:
        return []
    if config.float8:
        return [VARLEN_ATTENTION, COMPILED_BLOCKS, FLOAT8]
    # ZeRO-3 gathers parameters in module hooks, which would break every block's graph.
    should_compile = token_count >= _MIN_TOKENS_TO_COMPILE * config.workers and config.zero_stage < 3
    return [VARLEN_ATTENTION, COMPILED_BLOCKS] if should_compile else [VARLEN_ATTENTION]


def set_fast_paths(model: AdaptedModel, names: Collection[str]) -> None:
    """Enable the fast paths in `names` and disable the others."""
    model.uses_varlen_attention = VARLEN_ATTENTION in names
    for block in model.get_blocks():
        block._compiled_call_impl = None
        if COMPILED_BLOCKS in names:
            block.compile()  # blocks of one class share a graph, so compile time does not grow with depth
    for layer in model.get_adapters():
        is_aligned = not any(size % ALIGNMENT for size in layer.weight.shape)
        layer.float8 = Float8Linear(layer.weight) if FLOAT8 in names and is_aligned else None


def _compute_loss_and_gradient(model: AdaptedModel, compute_loss: Loss, batch: Batch) -> tuple[Tensor, Tensor]:
    if hasattr(model.head.weight, "ds_id"):  # ZeRO-3 would take a backward pass for a step, so only losses are compared
        with torch.no_grad():
            return model(batch, compute_loss), torch.ones(1)
    try:
        loss = accumulate_gradients(model, compute_loss, [batch], max(len(batch.scored_indices), 1))
        return loss, torch.cat(
            [p.grad.flatten() for p in model.get_trainable_parameters().values() if p.grad is not None]
        )
    finally:
        model.zero_grad()


def enable_fast_paths(
    model: AdaptedModel, compute_loss: Loss, names: Sequence[str], batch: Batch
) -> dict[str, str | None]:
    """Enable the longest prefix of `names` that reproduces the plain path's loss and gradient on `batch`.

    Returns:
        For each name, None if it is enabled, or else the reason why it is not.
    """
    rejections: dict[str, str | None] = dict.fromkeys(names)
    if not names:
        return rejections
    if COMPILED_BLOCKS in names:
        torch.compiler.reset()  # graphs of earlier jobs in this process count toward the recompilation limit
    expected_loss, expected_gradient = _compute_loss_and_gradient(model, compute_loss, batch)
    for count in range(len(names), 0, -1):
        try:
            set_fast_paths(model, names[:count])
            loss, gradient = _compute_loss_and_gradient(model, compute_loss, batch)
        except Exception as error:  # no C compiler, an unsupported head size, or out of memory
            rejections[names[count - 1]] = get_first_line(error)
            continue
        loss_error = float((loss / expected_loss - 1).abs())
        cosine = float(torch.cosine_similarity(gradient, expected_gradient, dim=0))
        min_cosine = _MIN_FLOAT8_GRADIENT_COSINE if FLOAT8 in names[:count] else _MIN_GRADIENT_COSINE
        if loss_error <= _MAX_RELATIVE_LOSS_ERROR and cosine >= min_cosine:
            return rejections
        rejections[names[count - 1]] = f"the loss differs by {loss_error:.1%} and the gradient cosine is {cosine:.3f}"
    set_fast_paths(model, ())
    return rejections
