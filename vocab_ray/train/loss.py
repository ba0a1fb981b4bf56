"""Training objectives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from vocab_ray.train.packing import Batch

if TYPE_CHECKING:
    from vocab_ray.train.model import AdaptedModel


class Loss(Protocol):
    def __call__(self, model: "AdaptedModel", batch: Batch, rows: Mapping[str, Tensor]) -> Tensor:
        """Return the loss summed over the scored tokens of `batch`. The trainer divides by their count.

        `rows` holds the current trainable embedding rows, to pass on to the model's methods.
        """


def compute_chunk_cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed loss and its gradient. The explicit gradient avoids a float32 copy of the logits."""
    index = (torch.arange(len(logits), device=logits.device), targets)
    probabilities = logits.softmax(-1)  # the kernel accumulates in float32
    target_probabilities = probabilities[index]
    loss = -target_probabilities.float().clamp(min=1e-37).log().sum()
    return loss, probabilities.index_put_(index, target_probabilities - 1)  # on a CPU, scatter_ copies twice


def compute_cross_entropy(model: "AdaptedModel", batch: Batch, rows: Mapping[str, Tensor]) -> Tensor:
    """Return the summed next-token loss."""
    hidden, targets = (
        model.compute_hidden_states(batch, rows),
        model.copy_to_device(batch.targets[batch.scored_indices]),
    )
    return model.sum_chunk_losses(
        hidden, rows, lambda logits, tokens: compute_chunk_cross_entropy(logits, targets[tokens])
    )
