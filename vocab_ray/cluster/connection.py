"""The connection to Ray, and the resources of its nodes."""

import logging
import math
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from vocab_ray.cluster.local_ray import start_local_ray
from vocab_ray.cluster.ray_patches import get_autoscaler_node_groups
from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.storage import remote
from vocab_ray.storage.files import read_yaml
from vocab_ray.storage.temporary import create_temporary_directory, remove_directories, select_stale_directories


class Cluster:
    """Connects on first use, so that a run which does not need Ray never starts it."""

    def __init__(self, address: str | None) -> None:
        self.address = address or os.environ.get("RAY_ADDRESS")
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        remove_directories(select_stale_directories(remote.list_roots()))
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            if remote.LOCAL_ROOT.exists():
                remove_local_copy = partial(shutil.rmtree, remote.LOCAL_ROOT, ignore_errors=True)
                remove_local_copy()
                if _is_connected() and self.is_external:
                    self._run_on_each_node(remove_local_copy)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the address: a worker process is already connected."""
        return Cluster, (self.address,)

    @property
    def is_external(self) -> bool:
        """Whether workers may be on other machines."""
        return self.address not in (None, "local") or (_is_connected() and len(sys.modules["ray"].nodes()) > 1)

    def connect(self) -> Any:
        """Return the `ray` module, after joining the cluster or starting a local instance."""
        if not _is_connected():
            sigterm_handler = signal.getsignal(signal.SIGTERM)
            self._cleanup.enter_context(_join_cluster(str(self.address)) if self.is_external else start_local_ray())
            if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler aborts without cleaning up
            if self.is_external:
                # Only the driver's host can tell whether the process that created a copy is still alive.
                roots = {root for node_roots in self._run_on_each_node(remote.list_roots) for root in node_roots}
                if stale_roots := select_stale_directories(roots):
                    self._run_on_each_node(partial(remove_directories, stale_roots))
        return sys.modules["ray"]

    def _list_live_nodes(self) -> list[dict[str, Any]]:
        return [node for node in self.connect().nodes() if node["Alive"]]

    def _list_node_types(self) -> list[tuple[dict[str, float], float]]:
        """Return the resources and maximum count of each node type, including those that an autoscaler can add."""
        if not self.is_external:
            if _is_connected():  # unlike `os.cpu_count`, Ray applies a container's CPU quota
                return [(node["Resources"], 1) for node in self._list_live_nodes()]
            import torch

            return [({"CPU": os.cpu_count() or 1, "GPU": torch.cuda.device_count()}, 1)]
        # Some autoscalers report their node types to the cluster. `ray up` only leaves its file on the head.
        if groups := get_autoscaler_node_groups(self.connect()):
            return [(dict(group.resources), math.inf if group.max_count < 0 else group.max_count) for group in groups]
        config = read_yaml(path) if (path := Path.home() / "ray_bootstrap_config.yaml").exists() else {}
        return [
            (node_type.get("resources", {}), max(node_type.get("max_workers", 0), name == config["head_node_type"]))
            for name, node_type in config.get("available_node_types", {}).items()
        ] or [(node["Resources"], 1) for node in self._list_live_nodes()]

    def get_cpu_count(self) -> int:
        return int(self.connect().cluster_resources().get("CPU", 0)) if self.is_external else os.cpu_count() or 1

    def get_cpus_per_worker(self, worker_count: int) -> int:
        """Return the largest CPU count per worker at which `worker_count` workers fit on the live nodes.

        It is at most the CPU count of the smallest node, so that a failed worker can be rescheduled on any node.
        """
        cpu_counts = [int(node["Resources"].get("CPU", 0)) for node in self._list_live_nodes()]
        candidates = range(1, min(filter(None, cpu_counts), default=1) + 1)
        return max((cpus for cpus in candidates if sum(n // cpus for n in cpu_counts) >= worker_count), default=1)

    def get_gpu_count(self) -> int:
        """Return the number of live GPUs or, if the cluster has scaled to none, that of its smallest GPU node type."""
        if self.is_external and (live_count := int(self.connect().cluster_resources().get("GPU", 0))):
            return live_count
        gpu_counts = (resources.get("GPU") for resources, max_count in self._list_node_types() if max_count)
        return int(min(filter(None, gpu_counts), default=0))

    def validate_resources(self, activity: str, *, worker_count: int, gpus_per_worker: int) -> None:
        """Raise if the workers can never all run at once; Ray would wait for them indefinitely."""
        resource, amount = ("GPU", gpus_per_worker) if gpus_per_worker else ("CPU", 1)
        node_types = [(resources.get(resource, 0) // amount, count) for resources, count in self._list_node_types()]
        capacity = sum(workers_per_node * count for workers_per_node, count in node_types if workers_per_node)
        if worker_count > capacity:
            location = "the cluster at its largest" if self.is_external else "this machine"
            raise VocabRayError(
                f"{activity} needs {worker_count} × {amount} {resource}, and {location} has room for {capacity:.0f}."
            )

    def validate_shared_path(self, path: Path) -> None:
        if self.is_external and not remote.get_uri(path) and not all(self._run_on_each_node(path.resolve().exists)):
            raise VocabRayError(f"Some nodes cannot see {path}; use a URI, or storage that every node mounts.")

    def _run_on_each_node[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Return the results of the nodes that stay alive."""
        ray = self.connect()
        affinity, task = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy, ray.remote(lambda: function())
        strategies = [affinity(node["NodeID"], soft=False) for node in self._list_live_nodes()]
        results = []
        for reference in [task.options(num_cpus=0, scheduling_strategy=strategy).remote() for strategy in strategies]:
            with suppress(ray.exceptions.RayError):
                results.append(ray.get(reference, timeout=60))
        return results

    @contextmanager
    def create_scratch_directory(self, shared_parent: Path) -> Iterator[Path]:
        """Yield a directory for a temporary corpus copy, under `shared_parent` if other nodes must read it."""
        if self.is_external and remote.get_uri(shared_parent):
            raise VocabRayError("On a cluster, this command needs an --out that every node mounts, and not a URI.")
        with create_temporary_directory(shared_parent if self.is_external else None) as directory:
            self.validate_shared_path(directory)
            yield directory


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    import ray

    with translate_errors(f"Cannot join the Ray cluster at {address}"):
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()
