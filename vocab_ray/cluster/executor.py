"""Where functions run: in this process, or on Ray. Callers use `run`, `map` and `train`, and never choose."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from vocab_ray.cluster.connection import Cluster
from vocab_ray.cluster.data import Worker, map_with_ray_data
from vocab_ray.cluster.memory import free_gpu_memory, reuse_freed_memory
from vocab_ray.cluster.settings import ClusterSettings
from vocab_ray.cluster.train import TrainingFunction, WorkerGroup, run_worker_group
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import capture_progress, log_progress

# Each thread holds several copies of its item, so more threads would cost memory and save little time.
_MAX_THREAD_COUNT = 6


class Executor:
    """Runs work in this process. It starts a local Ray instance only for work that needs several processes."""

    def __init__(self, cluster: Cluster | None = None) -> None:
        self.cluster = cluster or Cluster(None)

    def run[Result](self, function: Callable[[], Result], *, gpu: int = 0, is_coordinator: bool = False) -> Result:
        """Call `function` once.

        Args:
            function: Takes no arguments. On a cluster it is pickled, and restarted if its node is lost.
            gpu: Whether it needs a GPU.
            is_coordinator: Whether it mostly waits for `map`, and so must not reserve a CPU.
        """
        result = function()
        if gpu:
            free_gpu_memory()
        return result

    def map[Item, Result](
        self, function: Callable[[Item], Result] | Worker[Item, Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield the result for each item, in order. A plain function must be thread-safe."""
        if not isinstance(function, Worker):
            yield from _map_in_threads(function, items)
        elif (function.replicas or 1) > 1:
            yield from map_with_ray_data(self.cluster, function, items)
        else:
            with function.open() as process_item:
                yield from map(process_item, items)
            if function.gpus:
                del process_item
                free_gpu_memory()

    def train(self, function: TrainingFunction, group: WorkerGroup, on_report: Callable[[Any], object]) -> None:
        """Call `function(report)` on each worker of `group`. Values passed to `report` reach `on_report` here."""
        if group.size > 1 or group.needs_process_group:
            return run_worker_group(self.cluster, function, group, on_report)
        with reuse_freed_memory():
            self.run(lambda: function(on_report), gpu=group.use_gpu)


class RayExecutor(Executor):
    """Runs work on the Ray cluster that the user named or connected to."""

    def run[Result](self, function: Callable[[], Result], *, gpu: int = 0, is_coordinator: bool = False) -> Result:
        if not self.cluster.is_external:
            return super().run(function, gpu=gpu)

        def run_task() -> tuple[Result, list[str]]:
            with capture_progress() as messages:
                return function(), messages

        ray = self.cluster.connect()
        # A fraction of a CPU keeps a coordinator off a head that has none, unless it would block the only CPU.
        cpus = 0.01 * (self.cluster.get_cpu_count() > 1) if is_coordinator else 1
        # A process that has used a GPU keeps some of its memory, so it is not reused.
        task = ray.remote(num_cpus=cpus, num_gpus=int(gpu), max_calls=int(gpu > 0))(run_task)
        try:
            result, messages = ray.get(task.remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, VocabRayError | OSError) else error from None
        for message in messages:
            log_progress(message)
        return result

    def map[Item, Result](
        self, function: Callable[[Item], Result] | Worker[Item, Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        return map_with_ray_data(self.cluster, function, items)

    def train(self, function: TrainingFunction, group: WorkerGroup, on_report: Callable[[Any], object]) -> None:
        run_worker_group(self.cluster, function, group, on_report)


def select_executor(cluster: Cluster) -> Executor:
    return (RayExecutor if cluster.address or cluster.is_external else Executor)(cluster)


@contextmanager
def open_executor(settings: ClusterSettings) -> Iterator[Executor]:
    """Yield the executor for `settings`, and afterwards stop any Ray instance that it started."""
    with Cluster(settings.address) as cluster:
        yield select_executor(cluster)


def _map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Read `items` lazily. `ThreadPoolExecutor.map(buffersize=...)` does the same, but not on Python 3.12."""
    thread_count = min(os.cpu_count() or 1, _MAX_THREAD_COUNT)
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
