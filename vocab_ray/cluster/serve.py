"""Two Ray Serve deployments: an HTTP ingress, and the model's replicas behind it.

Rejections, health checks and metrics then never wait for a busy or restarting model.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import BackPressureError, RayServeException

from vocab_ray.cluster.ray_patches import bind_serve_to_loopback
from vocab_ray.errors import VocabRayError
from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest
from vocab_ray.generation.engines.local import LocalEngine
from vocab_ray.serving.batching import Batcher
from vocab_ray.serving.model import OverloadedError, ReplicaPool

# A request's line in Ray's log would hold its address, and a client may put anything there.
_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_MAX_OPEN_REQUESTS = 4096
# How long a replica that is scaled down or replaced may finish its requests. Ray's default is 20 seconds.
_DRAIN_TIMEOUT_SECONDS = 600
_DEPLOYMENT_NAMES = ("model", "base")


@dataclass(frozen=True)
class ReplicaConfig:
    min_replicas: int
    max_replicas: int
    batch_size: int
    max_queued_requests: int
    cpus_per_replica: int
    gpus_per_replica: int


class _Model:
    def __init__(self, open_engine: Callable[[], LocalEngine]) -> None:
        bind_serve_to_loopback()
        self._batcher = Batcher(open_engine)

    def check_health(self) -> None:
        self._batcher.check_health()

    async def stream_outputs(self, request: GenerationRequest, wants_updates: bool) -> AsyncIterator[GenerationOutput]:
        outputs: Any = self._batcher.stream_outputs(request, wants_updates)
        try:
            async for output in outputs:
                yield output
        finally:
            await outputs.aclose()


class _DeploymentPool:
    def __init__(self, handle: Any) -> None:
        self._handle = handle.options(stream=True)

    async def stream_outputs(self, request: GenerationRequest, wants_updates: bool) -> AsyncIterator[GenerationOutput]:
        outputs = self._handle.stream_outputs.remote(request, wants_updates)
        try:
            async for output in outputs:
                yield output
        except BackPressureError:
            raise OverloadedError from None
        except (ray.exceptions.RayError, RayServeException):
            yield GenerationOutput("", "failed")
        except BaseException:
            outputs.cancel()
            raise

    async def count_running(self) -> int:
        status = await asyncio.to_thread(serve.status)
        deployments = status.applications[self._handle.app_name].deployments
        return deployments[self._handle.deployment_name].replica_states.get("RUNNING", 0)


def build_serve_application(
    engine_loaders: Sequence[Callable[[], LocalEngine]],
    build_app: Callable[[list[ReplicaPool]], Any],
    config: ReplicaConfig,
) -> Any:
    """Deploy a model and optionally its base, each with the replicas of `config`."""

    class Front:
        def __init__(self, *models: Any) -> None:
            bind_serve_to_loopback()
            self._models = models

        def __serve_build_asgi_app__(self) -> Any:
            return build_app(list(map(_DeploymentPool, self._models)))

    scaling = {
        "min_replicas": config.min_replicas,
        "max_replicas": config.max_replicas,
        "target_ongoing_requests": 0.75 * config.batch_size,
        "upscale_delay_s": 5,
        "look_back_period_s": 15,
    }
    model = serve.deployment(
        _Model,
        max_ongoing_requests=config.batch_size,
        max_queued_requests=config.max_queued_requests,
        ray_actor_options={"num_cpus": config.cpus_per_replica, "num_gpus": config.gpus_per_replica},
        health_check_period_s=2,
        graceful_shutdown_timeout_s=_DRAIN_TIMEOUT_SECONDS,
        max_constructor_retry_count=2,
        logging_config=_LOGGING,
        **(
            {"autoscaling_config": scaling}
            if config.max_replicas > config.min_replicas
            else {"num_replicas": config.min_replicas}
        ),
    )
    front = serve.deployment(
        serve.ingress()(Front),
        name="front",
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=_DRAIN_TIMEOUT_SECONDS,
        max_constructor_retry_count=2,
        logging_config=_LOGGING,
    )
    loaders_by_name = zip(_DEPLOYMENT_NAMES, engine_loaders, strict=False)
    return front.bind(*(model.options(name=name).bind(load_engine) for name, load_engine in loaders_by_name))


@contextmanager
def deploy_application(application: Any, name: str, host: str, port: int) -> Iterator[None]:
    """Deploy `application`, and yield once it accepts requests."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    # A running Serve keeps its own address, and an application of the same name would be replaced.
    if any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True)):
        raise VocabRayError("Ray Serve already runs on this cluster; deploy to it with a file from actors/.")
    try:
        try:
            serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=_LOGGING)
            serve.run(application, name=name)
        except RuntimeError as error:
            cause = re.sub(r"\x1b\[\d+m|\S*VocabRayError: ", "", str(error).strip().splitlines()[-1])
            raise VocabRayError(f"The server did not start: {cause}") from None
        yield
    finally:
        serve.shutdown()
