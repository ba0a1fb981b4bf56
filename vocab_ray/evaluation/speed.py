"""A base and an adapted model's speed on the same documents, with the same engine and equal output lengths."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from vocab_ray.cluster.data import Worker
from vocab_ray.cluster.executor import Executor
from vocab_ray.errors import VocabRayError
from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest, SamplingOptions
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.generation.timing import TimedRun, time_requests
from vocab_ray.results import Percentiles, SpeedMetrics

RequestLists = Sequence[Sequence[GenerationRequest]]

_WARM_UP_REQUEST = GenerationRequest("warm up " * 4, sampling=SamplingOptions(max_tokens=4, ignore_eos=True))
_BYTES_PER_VALUE = {"float32": 4, "bfloat16": 2}


@contextmanager
def _open_timer(generator: GeneratorSpec) -> Iterator[Callable[[RequestLists], list[TimedRun]]]:
    with closing(generator.open_engine()) as engine:
        time_requests(engine, [_WARM_UP_REQUEST] * 2)
        yield lambda request_lists: [time_requests(engine, requests) for requests in request_lists]


def time_request_lists(generator: GeneratorSpec, request_lists: RequestLists, executor: Executor) -> list[TimedRun]:
    """Load one replica and run each list in turn. A later list may reuse cached prompts, so time only the first."""
    worker = Worker(partial(_open_timer, generator), generator.settings.gpus_per_replica or 0, 1)
    (runs,) = executor.map(worker, [request_lists])
    if failed_count := sum(not output.is_result for run in runs for output in run.outputs):
        raise VocabRayError(f"The engine failed on {failed_count:,} requests of {generator.name}.")
    return runs


def match_output_length(
    request: GenerationRequest, base_output: GenerationOutput, base_encoder: PromptEncoder, encoder: PromptEncoder
) -> GenerationRequest:
    """Return `request`, made to run for as many tokens as `encoder`'s model needs to write the base's output."""
    saved_count = len(base_encoder.encode_output(base_output.text)) - len(encoder.encode_output(base_output.text))
    max_tokens = max((base_output.tokens or 0) - saved_count, 1)
    return replace(request, max_characters=None, stop=(), sampling=SamplingOptions(max_tokens, ignore_eos=True))


def _compute_percentiles(values: Sequence[float]) -> Percentiles:
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return {"p50": p50, "p90": p90, "p99": p99}


def build_speed_metrics(generator: GeneratorSpec, run: TimedRun, hourly_price: float | None) -> SpeedMetrics:
    from vocab_ray.generation.cache_size import count_cached_values
    from vocab_ray.model.loading import load_config

    assert generator.files and generator.settings.precision
    lengths = [(output.prompt_tokens or 0, output.tokens or 0) for output in run.outputs]
    config, cache_bytes = load_config(generator.files.directory, generator.name), None
    if not config.is_encoder_decoder:
        value_count = fmean(count_cached_values(config, sum(pair)) for pair in lengths)
        cache_bytes = value_count * _BYTES_PER_VALUE[generator.settings.precision]
    documents_per_second = len(lengths) / run.total_seconds
    return {
        "documents_per_second": documents_per_second,
        "first_token_seconds": _compute_percentiles(run.first_token_seconds),
        "latency_seconds": _compute_percentiles(run.latency_seconds),
        "prompt_tokens": fmean(prompt_tokens for prompt_tokens, _ in lengths),
        "output_tokens": fmean(output_tokens for _, output_tokens in lengths),
        "cache_bytes": cache_bytes,
        "cost_per_1000_documents": hourly_price and 1000 / documents_per_second / 3600 * hourly_price,
    }
