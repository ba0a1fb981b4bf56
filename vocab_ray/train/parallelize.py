"""The interface that turns the gradients of all workers into one update, and plain data parallelism."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from vocab_ray.errors import find_memory_error, get_first_line
from vocab_ray.train.loss import Loss
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.packing import Batch

MAX_GRADIENT_NORM = 1.0


class BatchMemoryError(MemoryError):
    """A step ran out of memory before it communicated or changed a parameter, so it can be repeated."""


class ParallelBackend(Protocol):
    def step(self, compute_loss: Loss, batches: Sequence[Batch], target_count: float) -> Tensor:
        """Update on this worker's `batches`, and return their summed loss divided by `target_count`.

        `target_count` is the mean number of scored tokens per worker in this step, so that every scored token has the
        same weight however the batch is split.
        """

    def gather_parameters(self) -> AbstractContextManager[object]:
        """Return a context in which the trainable parameters are unsharded."""

    def save(self, directory: Path) -> None: ...

    def load(self, directory: Path) -> None: ...


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def wait_for_all_workers() -> None:
    if get_world_size() > 1:
        dist.barrier()


def all_reduce_mean(value: Tensor) -> Tensor:
    if get_world_size() > 1:
        dist.all_reduce(value)
        value /= get_world_size()
    return value


def accumulate_gradients(
    model: AdaptedModel, compute_loss: Loss, batches: Sequence[Batch], target_count: float
) -> Tensor:
    """Backpropagate the summed loss of `batches` divided by `target_count`, and return that value."""
    # The rows cost as much as a few transformer blocks, so they are computed and differentiated once for all batches.
    rows = {name: values for name, values in model.compute_rows().items() if len(values)}
    leaves = {name: values.detach().requires_grad_(values.requires_grad) for name, values in rows.items()}
    losses = []
    try:
        for batch in batches:
            loss = model(batch, compute_loss, leaves) / target_count
            loss.backward()
            losses.append(loss.detach())
    except RuntimeError as error:
        if not find_memory_error(error):
            raise
        model.zero_grad()
        raise BatchMemoryError(get_first_line(error)) from error
    for name, leaf in leaves.items():
        if leaf.grad is not None:
            rows[name].backward(leaf.grad)
    return torch.stack(losses).sum()


class DataParallelBackend:
    def __init__(self, model: AdaptedModel, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._parameters = list(model.get_trainable_parameters().values())

    def step(self, compute_loss: Loss, batches: Sequence[Batch], target_count: float) -> Tensor:
        loss = accumulate_gradients(self._model, compute_loss, batches, target_count)
        if get_world_size() > 1:
            gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
            averaged = all_reduce_mean(torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, part in zip(gradients, averaged.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))
        torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def gather_parameters(self) -> AbstractContextManager[object]:
        return nullcontext()

    def save(self, directory: Path) -> None:
        if get_rank() == 0:
            states = [optimizer.state_dict() for optimizer in self._optimizers]
            torch.save([self._parameters, states], directory / "optimizer.pt")

    @torch.no_grad()
    def load(self, directory: Path) -> None:
        values, states = torch.load(directory / "optimizer.pt", map_location="cpu", weights_only=True)
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.copy_(value)
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
