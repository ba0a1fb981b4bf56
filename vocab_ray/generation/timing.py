"""Timing requests on an engine, as clients that each send the next request when theirs finishes would see it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from vocab_ray.generation.engines.interface import Engine, GenerationOutput, GenerationRequest
from vocab_ray.progress import create_progress_bar


@dataclass(frozen=True)
class TimedRun:
    """Every list is in the order of the requests."""

    outputs: list[GenerationOutput]
    first_token_seconds: list[float]
    latency_seconds: list[float]
    total_seconds: float


def time_requests(engine: Engine, requests: Sequence[GenerationRequest]) -> TimedRun:
    """Run `requests`, `engine.capacity` at a time. A request's times start when it is added to the engine."""
    keys = list(map(str, range(len(requests))))
    pending = zip(keys, requests, strict=True)
    start_times: dict[str, float] = {}
    first_token_seconds: dict[str, float] = {}
    latency_seconds: dict[str, float] = {}
    outputs: dict[str, GenerationOutput] = {}
    with create_progress_bar("Generating", len(requests), "") as progress_bar:
        run_start_time = time.perf_counter()
        while len(outputs) < len(requests):
            for key, request in islice(pending, engine.capacity - (len(start_times) - len(outputs))):
                start_times[key] = time.perf_counter()
                engine.add(key, request)
            for key, output in engine.step().items():
                first_token_seconds.setdefault(key, seconds := time.perf_counter() - start_times[key])
                if output.finish:
                    outputs[key], latency_seconds[key] = output, seconds
                    progress_bar.update()
        total_seconds = time.perf_counter() - run_start_time
    return TimedRun(
        [outputs[key] for key in keys],
        [first_token_seconds[key] for key in keys],
        [latency_seconds[key] for key in keys],
        total_seconds,
    )
