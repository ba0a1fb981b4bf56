"""Comparing a backend's logits with those of the model's own uncached forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vocab_ray.errors import find_memory_error
from vocab_ray.model.loading import set_attention

# The largest relative error of a position's logits that other kernels explain.
_FLOAT32_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 0.15
_SEQUENCE_LENGTH = 8
# The length of each of two sequences after each step: unequal prompts, then one token each.
_LENGTHS_BY_STEP = ((3, _SEQUENCE_LENGTH - 1), (4, _SEQUENCE_LENGTH))


@torch.inference_mode()
def probe_decoding(model: Any, vocabulary_size: int, compute_logits: Callable[[list[list[int]]], Tensor]) -> bool:
    """Return whether `compute_logits`, called with the same sequences as they grow, gives the model's own logits."""
    generator = torch.Generator().manual_seed(0)
    # Special tokens are at either end of a vocabulary.
    ids = torch.randint(vocabulary_size // 8, vocabulary_size // 2, (2, _SEQUENCE_LENGTH), generator=generator)
    try:
        steps = ([row[:end] for row, end in zip(ids.tolist(), ends, strict=True)] for ends in _LENGTHS_BY_STEP)
        actual = torch.cat([compute_logits(sequences) for sequences in steps]).float()
        set_attention(model, None)
        logits = model(input_ids=ids.to(model.device), use_cache=False).logits
    except Exception as error:  # an architecture rejects the arguments in its own way
        if find_memory_error(error):
            raise
        return False
    expected = torch.stack([logits[row, end - 1] for ends in _LENGTHS_BY_STEP for row, end in enumerate(ends)]).float()
    actual, expected = actual[:, :vocabulary_size], expected[:, :vocabulary_size]
    # A constant added to all logits changes no probability.
    tolerance = _FLOAT32_TOLERANCE if model.dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    return bool(((actual - expected).std(1) <= tolerance * expected.std(1)).all())
