"""The output layer, applied to one chunk of tokens at a time.

The logits of a whole batch are many times larger than a small model. Each chunk's gradient is computed in the forward
pass, so its logits are freed before the next chunk's exist. Only the trainable rows get a weight gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Maps a chunk's logits and its slice of the scored tokens to its summed loss and the gradient of that by the logits.
type ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]

# A GPU's fast matrix kernels need dimensions that are a multiple of this, and an edited vocabulary can have any size.
_ALIGNMENT = 8


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: it multiplies by `scale`, then soft-caps at `cap`."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        """Overwrite `logits` with the result."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def backpropagate(self, grad: Tensor, result: Tensor) -> Tensor:
        """Overwrite `grad`, the gradient of `result`, with that of the input."""
        if self.cap:
            grad.mul_((1 - (result / self.cap).square()).clamp_(min=0))  # padding columns are -inf
        return grad if self.scale == 1 else grad.mul_(self.scale)


def differentiate_chunk_loss(compute_loss: Callable[[Tensor, slice], Tensor]) -> ChunkLoss:
    """Build a `ChunkLoss` whose gradient comes from autograd."""

    @torch.enable_grad()
    def compute_chunk(logits: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        loss = compute_loss(logits.requires_grad_(), tokens)
        return loss.detach(), torch.autograd.grad(loss, logits)[0]

    return compute_chunk


def get_chunk_size(device: str, micro_batch_tokens: int = 4096) -> int:
    """Return the number of tokens whose logits exist at one time."""
    return 256 if device == "cpu" else max(micro_batch_tokens // 4, 512)


def _pad_rows(matrix: Tensor, row_count: int) -> Tensor:
    return nn.functional.pad(matrix, (0, 0, 0, row_count)) if row_count else matrix


class PartiallyTrainableLMHead(nn.Module):
    """A frozen output matrix in which the rows `ids` (ascending, if all are given) are replaced by trainable ones."""

    ids: Tensor

    def __init__(self, layer: nn.Linear, ids: Tensor) -> None:
        super().__init__()
        self._size, self._padding_row_count = len(layer.weight), -len(ids) % _ALIGNMENT
        self._replaces_all_rows = len(ids) == self._size
        # The trainable rows are padded too, and their padding replaces rows of the frozen matrix's padding.
        padding = self._padding_row_count + -(self._size + self._padding_row_count) % _ALIGNMENT
        self.weight = nn.Parameter(_pad_rows(layer.weight, padding), requires_grad=False) if padding else layer.weight
        self.bias = layer.bias
        padded_ids = torch.cat([ids, self._size + torch.arange(self._padding_row_count, device=ids.device)])
        self.register_buffer("ids", padded_ids, persistent=False)
        self.transform = LogitTransform()
        self.chunk_size = get_chunk_size(ids.device.type)

    def forward(self, hidden: Tensor, rows: Tensor | None, targets: Tensor | ChunkLoss) -> Tensor:
        """Return the nats of each target id, or for a `ChunkLoss` its differentiable sum.

        Both go through `forward` because ZeRO-3 gathers `weight` only there.
        """
        rows = hidden.new_empty(0, hidden.shape[1]) if rows is None else _pad_rows(rows, self._padding_row_count)
        if not isinstance(targets, Tensor):
            return _ChunkedLoss.apply(hidden, rows, targets, self)
        rows, nats = rows.to(hidden.dtype), []
        step = 4 if hidden.is_cpu else self.chunk_size  # keeps the float32 copy of the logits in a CPU's cache
        for chunk, chunk_targets in zip(hidden.split(self.chunk_size), targets.split(self.chunk_size), strict=True):
            parts = zip(self.compute_logits(chunk, rows).split(step), chunk_targets.split(step), strict=True)
            nats += [nn.functional.cross_entropy(logits.float(), ids, reduction="none") for logits, ids in parts]
        return torch.cat(nats)

    def compute_logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Return logits that are -inf in the padding columns. With empty `rows`, they are the frozen matrix's."""
        if self._replaces_all_rows and len(rows):
            logits = hidden @ rows.T
        else:
            logits = (hidden @ self.weight.T).index_copy_(1, self.ids[: len(rows)], hidden @ rows.T)
        if self.bias is not None:
            logits[:, : self._size] += self.bias
        logits = self.transform.apply(logits)
        logits[:, self._size :] = -torch.inf
        return logits

    def compute_base_probabilities(self, hidden: Tensor) -> Tensor:
        """Return the frozen matrix's distribution over the rows that are not replaced. Call it in a `ChunkLoss`."""
        return self.compute_logits(hidden, hidden[:0]).index_fill_(1, self.ids, -torch.inf).float().softmax(-1)

    def compute_input_gradients(self, grad_logits: Tensor, hidden: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `hidden` and `rows`. Overwrites `grad_logits`."""
        if self._replaces_all_rows:
            return grad_logits @ rows, grad_logits.T @ hidden
        grad_row_logits = grad_logits.index_select(1, self.ids)
        grad_hidden = (grad_logits.index_fill_(1, self.ids, 0) @ self.weight).addmm_(grad_row_logits, rows)
        return grad_hidden, grad_row_logits.T @ hidden


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, rows: Tensor, compute_chunk: ChunkLoss, head: PartiallyTrainableLMHead
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        grad_hidden, grad_rows = torch.empty_like(hidden), torch.zeros_like(rows, dtype=torch.float32)
        cast_rows = rows.to(hidden.dtype)
        for start in range(0, len(hidden), head.chunk_size):
            tokens = slice(start, start + head.chunk_size)
            loss, grad_logits = compute_chunk(logits := head.compute_logits(hidden[tokens], cast_rows), tokens)
            grad_logits = head.transform.backpropagate(grad_logits, logits)
            grad_hidden[tokens], grad_chunk_rows = head.compute_input_gradients(grad_logits, hidden[tokens], cast_rows)
            total += loss
            grad_rows += grad_chunk_rows
        ctx.save_for_backward(grad_hidden, grad_rows.to(rows.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_rows = ctx.saved_tensors
        return grad_hidden * grad, grad_rows * grad, None, None
