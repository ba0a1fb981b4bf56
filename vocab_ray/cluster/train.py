"""Running a training function on Ray Train workers."""

import logging
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vocab_ray.cluster.connection import Cluster
from vocab_ray.errors import VocabRayError
from vocab_ray.storage import remote

# Takes the function through which it reports progress.
type TrainingFunction = Callable[[Callable[[Any], object]], None]

MAX_RESTART_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class WorkerGroup:
    size: int
    use_gpu: bool
    storage_directory: Path  # for Ray Train's records; every node must reach it
    needs_process_group: bool = False  # even with one worker, as DeepSpeed does


def get_ray_storage_options(directory: Path) -> dict[str, Any]:
    """Return the `RunConfig` arguments that store Ray's records in `directory`, which may be in an object store."""
    if not remote.get_uri(directory):
        return {"storage_path": str(directory)}
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    filesystem, path = remote.get_filesystem(directory)
    return {"storage_path": path, "storage_filesystem": PyFileSystem(FSSpecHandler(filesystem))}


def run_worker_group(
    cluster: Cluster, function: TrainingFunction, group: WorkerGroup, on_report: Callable[[Any], object]
) -> None:
    """Call `function` on each worker, in one torch process group, and again if a worker dies."""
    ray = cluster.connect()
    if not group.use_gpu:
        cluster.validate_resources("Training", worker_count=group.size, gpus_per_worker=0)
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer
    from ray.util.queue import Queue

    from vocab_ray.cluster import process_group

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    # On the driver's node, the queue survives the loss of any worker node.
    node_id = ray.get_runtime_context().get_node_id()
    affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
    reports = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": affinity})
    run_worker = partial(function, reports.put)
    group.storage_directory.mkdir(exist_ok=True)
    if not cluster.is_external:
        run_worker = partial(process_group.run_in_process_group, run_worker, group.storage_directory, group.use_gpu)
    cpus = 1 if group.use_gpu else cluster.get_cpus_per_worker(group.size)
    trainer = TorchTrainer(
        lambda: run_worker(),
        torch_config=process_group.build_torch_config(is_single_node=not cluster.is_external),
        scaling_config=ScalingConfig(num_workers=group.size, use_gpu=group.use_gpu, resources_per_worker={"CPU": cpus}),
        # Ray Train would resume any earlier run of the same name, but `function` resumes from its own checkpoints.
        run_config=RunConfig(
            name=uuid.uuid4().hex,
            failure_config=FailureConfig(max_failures=MAX_RESTART_COUNT),
            **get_ray_storage_options(group.storage_directory),
        ),
    )
    fit_result: Future[object] = Future()

    def run_fit() -> None:
        try:
            fit_result.set_result(trainer.fit())
        except BaseException as error:
            fit_result.set_exception(error)

    # On the main thread, Ray Train would handle Ctrl-C itself and exit successfully.
    threading.Thread(target=run_fit, daemon=True).start()
    is_done = False
    while not is_done:
        is_done = bool(wait([fit_result], timeout=0.5).done)
        for report in reports.get_nowait_batch(reports.qsize()):
            on_report(report)
    reports.shutdown(force=True)
    try:
        fit_result.result()
    except TrainingFailedError as error:
        cause = str(error).strip().splitlines()[-1]
        raise VocabRayError(f"Training failed {MAX_RESTART_COUNT + 1} times, last with: {cause}") from error
    remote.remove_path(group.storage_directory)
