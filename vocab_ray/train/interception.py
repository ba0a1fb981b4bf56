"""Changing one layer's computation for one call of a model that is otherwise run as it is."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@contextmanager
def replace_forward(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    previous = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if previous:
            module.forward = previous


class _RowSubstitution(TorchFunctionMode):
    def __init__(self, token_to_row_index: Tensor, rows: Tensor) -> None:
        super().__init__()
        self._token_to_row_index, self._rows = token_to_row_index, rows

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if function is not nn.functional.embedding:
            return result
        indices = self._token_to_row_index[arguments[0]]
        trainable = nn.functional.embedding(indices.clamp(min=0), self._rows).to(result.dtype)
        return torch.where(indices[..., None] >= 0, trainable, result)


def substitute_rows(layer: nn.Module, token_to_row_index: Tensor, rows: Tensor | None) -> AbstractContextManager[None]:
    """Make the lookup inside `layer` return `rows` for their ids, so that its own scale or norm applies to them."""
    if rows is None:
        return nullcontext()
    forward = layer.forward

    def look_up(*arguments: Any, **keywords: Any) -> Tensor:
        with _RowSubstitution(token_to_row_index, rows):
            return forward(*arguments, **keywords)

    return replace_forward(layer, look_up)
