"""Mapping a function over items with Ray Data."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from vocab_ray.cluster.connection import Cluster
from vocab_ray.errors import VocabRayError


@dataclass(frozen=True)
class Worker[Item, Result]:
    """A function with costly state, such as a model. Each process enters `open()` once, and maps many items."""

    open: Callable[[], AbstractContextManager[Callable[[Item], Result]]]
    gpus: int = 0
    replicas: int | None = None  # the maximum number of processes


class _RowMapper:
    def __init__(self, open_function: Callable[[], AbstractContextManager[Callable[[Any], Any]]]) -> None:
        self._open_function, self._exit_stack = open_function, ExitStack()
        self._function: Callable[[Any], Any] | None = None

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        # Ray would log the traceback of a raised error, and would retry one from the constructor indefinitely.
        try:
            self._function = self._function or self._exit_stack.enter_context(self._open_function())
            result = self._function(pickle.loads(row["item"]))
        except VocabRayError as error:
            result = error
        return {"result": pickle.dumps(result)}


def _build_block(item: object) -> pa.Table:
    return pa.table({"item": pa.array([pickle.dumps(item)], pa.large_binary())})


def map_with_ray_data[Item, Result](
    cluster: Cluster, function: Callable[[Item], Result] | Worker[Item, Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield the result for each item, in order. A plain function runs in tasks, and a `Worker` in actors."""
    # In Ray's object store, which spills to disk, so that this process holds one item at a time.
    if not (blocks := [cluster.connect().put(_build_block(item)) for item in items]):
        return
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    dataset = ray.data.from_arrow_refs(blocks)
    dataset.context.execution_options.preserve_order = True
    if isinstance(function, Worker):
        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=min(function.replicas or len(blocks), len(blocks)))
        resources = {"num_gpus": function.gpus} if function.gpus else {"num_cpus": 1}
        dataset = dataset.map(_RowMapper, fn_constructor_args=[function.open], compute=pool, **resources)
    else:
        dataset = dataset.map(lambda row: _RowMapper(lambda: nullcontext(function))(row))
    for row in dataset.iter_rows():
        if isinstance(result := pickle.loads(row["result"]), VocabRayError):
            raise result
        yield result
