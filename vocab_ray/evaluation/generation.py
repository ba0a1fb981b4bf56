"""Generating outputs and summaries for many requests with one model, with each request run at most once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from vocab_ray.cluster.data import Worker
from vocab_ray.cluster.executor import Executor
from vocab_ray.data.pairs import Pair
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.predictions import build_prediction, compute_mean, has_result
from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest, complete_requests
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.output_cache import OutputCache
from vocab_ray.progress import create_progress_bar, log_progress
from vocab_ray.results import GenerationMetrics
from vocab_ray.storage.cache_versions import compute_cache_key
from vocab_ray.storage.output_directory import lock_output_directory
from vocab_ray.storage.records import (
    BATCH_CHARACTERS,
    batch_records,
    concatenate_records,
    count_characters,
    filter_records,
    map_records,
    spool_records,
)
from vocab_ray.summarization.chunking import SummaryJob, complete_jobs, spool_jobs
from vocab_ray.summarization.prompts import PromptBuilder, PromptTooLongError

KeyedRequests = Sequence[tuple[str, GenerationRequest]]
# An engine's batch drains at the end of each shard, so a shard is several batches long.
_MAX_SHARD_SIZE, _MAX_SHARD_CHARACTERS = 1024, 16 * BATCH_CHARACTERS


@contextmanager
def open_output_cache(directory: Path, executor: Executor | None) -> Iterator[OutputCache]:
    """Lock a command's output cache, which persists until `OutputCache.delete`. `executor`'s nodes must share it."""
    with lock_output_directory(directory, "journal"):
        directory.chmod(0o700)
        if executor:
            executor.cluster.validate_shared_path(directory)
        yield OutputCache(directory)


def get_output_cache_directory(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.unfinished")


@contextmanager
def _open_generator(
    generator: GeneratorSpec, output_cache: OutputCache
) -> Iterator[Callable[[KeyedRequests], dict[str, GenerationOutput]]]:
    def generate(requests: KeyedRequests) -> dict[str, GenerationOutput]:
        outputs = output_cache.append_outputs(complete_requests(engine, requests))
        return dict(create_progress_bar("Generating", len(requests), "", iterable=outputs))

    with closing(engine := generator.open_engine()):
        yield generate


def allocate_replicas(generator: GeneratorSpec, executor: Executor) -> tuple[GeneratorSpec, int]:
    """Return `generator` with `gpus_per_replica` resolved, and the replica count."""
    settings, cluster = generator.settings, executor.cluster
    gpu_count = cluster.get_gpu_count()
    gpus = min(gpu_count, 1) if settings.gpus_per_replica is None else settings.gpus_per_replica
    cluster.validate_resources("Generating", worker_count=1, gpus_per_worker=gpus)
    default_replicas = gpu_count // gpus if gpus else cluster.get_cpu_count() if cluster.is_external else 1
    resolved = replace(generator, settings=settings.model_copy(update={"gpus_per_replica": gpus}))
    return resolved, settings.replicas or max(default_replicas, 1)


def format_causes(outputs: Iterable[GenerationOutput]) -> str:
    """Format the count of each cause among the outputs that have no result."""
    causes = Counter(output.cause for output in outputs if not output.is_result)
    return ", ".join(f"{count:,} × {cause}" for cause, count in causes.most_common())


def validate_outputs(outputs: Sequence[GenerationOutput], generator: GeneratorSpec) -> None:
    """Raise VocabRayError if any request failed transiently, or if none has a result."""
    if failed := [output for output in outputs if output.finish == "failed"]:
        raise VocabRayError(
            f"The endpoint failed on {len(failed):,} requests ({format_causes(failed)}); run again to retry only those."
        )
    if not any(output.is_result for output in outputs):
        problem = "refused" if all(output.finish == "refused" for output in outputs) else "gave no usable reply to"
        advice = "--endpoint-options can change or remove their fields, such as max_completion_tokens"
        if any(output.cause == "HTTP 403" for output in outputs):
            advice = f"check the key in {generator.settings.api_key_variable}"
        raise VocabRayError(f"The endpoint {problem} every request ({format_causes(outputs)}); {advice}.")


def validate_endpoint(generator: GeneratorSpec) -> None:
    """Send one request without user text, so that a wrong URL, API key or model name fails early."""
    prompt = [{"role": "user", "content": "Say yes."}] if generator.uses_chat(None) else "Say yes."
    with closing(generator.open_engine()) as engine:
        validate_outputs(
            [output for _, output in complete_requests(engine, [("", GenerationRequest(prompt, 10))])], generator
        )


def generate_outputs(
    generator: GeneratorSpec, requests: Iterable[GenerationRequest], output_cache: OutputCache, executor: Executor
) -> Sequence[GenerationOutput]:
    version, keys = generator.get_version(), list[str]()
    cached = spool_records(output_cache.read_outputs())

    def select_pending() -> Iterator[tuple[str, GenerationRequest]]:
        known_keys = {key for key, _ in cached}
        for request in requests:
            keys.append(key := compute_cache_key("outputs", [version, asdict(request)]))
            if key not in known_keys:
                known_keys.add(key)
                yield key, request

    pending = spool_records(select_pending())
    cached_count = len(set(keys)) - len(pending)
    log_progress(
        f"{generator.label or generator.name}: {len(pending):,} to write"
        + (f", {cached_count:,} kept from before" if cached_count else "")
    )
    shards = _generate_shards(generator, pending, output_cache, executor) if pending else iter(())
    outputs = concatenate_records(cached, spool_records(item for shard in shards for item in shard.items()))
    indices = {key: index for index, (key, _) in enumerate(outputs)}
    return map_records(lambda key: outputs[indices[key]][1], keys)


def _generate_shards(
    generator: GeneratorSpec, requests: KeyedRequests, output_cache: OutputCache, executor: Executor
) -> Iterator[dict[str, GenerationOutput]]:
    def split_shards(max_count: int) -> Iterator[KeyedRequests]:
        return batch_records(requests, max_count, _MAX_SHARD_CHARACTERS, lambda item: count_characters(item[1].prompt))

    if generator.settings.endpoint:  # in this process, which has the API key
        with _open_generator(generator, output_cache) as generate:
            yield from map(generate, split_shards(len(requests)))
        return
    generator, replicas = allocate_replicas(generator, executor)
    shard_size = len(requests) if replicas == 1 else min(-(-len(requests) // (2 * replicas)), _MAX_SHARD_SIZE)
    worker = Worker(
        partial(_open_generator, generator, output_cache), generator.settings.gpus_per_replica or 0, replicas
    )
    yield from executor.map(worker, split_shards(shard_size))


def create_jobs(
    prompt_builder: PromptBuilder, pairs: Sequence[Pair], demonstrations: Sequence[Pair | None], is_chat: bool
) -> Sequence[SummaryJob]:
    """Build every document's first requests. Raise VocabRayError, with a count, if any document cannot fit."""
    errors = []

    def build_jobs() -> Iterator[SummaryJob]:
        for pair, demonstration in zip(pairs, demonstrations, strict=True):
            try:
                yield SummaryJob(prompt_builder, pair, demonstration, is_chat)
            except PromptTooLongError as error:
                errors.append(str(error))

    jobs = spool_jobs(prompt_builder, build_jobs())
    if errors:
        raise VocabRayError(
            f"{len(errors):,} of {len(pairs):,} documents cannot be used. {errors[0]} Raise --context or remove them."
        )
    return jobs


def predict_summaries(
    generator: GeneratorSpec,
    prompt_builder: PromptBuilder,
    pairs: Sequence[Pair],
    demonstrations: Sequence[Pair | None],
    output_cache: OutputCache,
    executor: Executor,
) -> Sequence[Pair]:
    """Return `pairs` with the prediction columns. A document that exceeds the context is summarized in chunks."""
    jobs = create_jobs(prompt_builder, pairs, demonstrations, generator.uses_chat(generator.load_prompt_encoder()))
    generate = partial(generate_outputs, generator, output_cache=output_cache, executor=executor)
    jobs = complete_jobs(prompt_builder, jobs, generate)
    validate_outputs(outputs := spool_records(job.output for job in jobs if job.output), generator)
    if causes := format_causes(outputs):
        log_progress(f"Documents without a summary: {causes}")
    task_column = {"task_definition": prompt_builder.task.model_dump_json()}
    return spool_records(build_prediction(pair, job) | task_column for pair, job in zip(pairs, jobs, strict=True))


def build_generation_metrics(predictions: Sequence[Pair]) -> GenerationMetrics:
    results = filter_records(has_result, predictions)

    return {
        "summaries": len(predictions),
        "finish": dict(Counter(row["finish"] for row in predictions)),
        "chunked": sum(row["chunks"] > 1 for row in predictions),
        "shortened": dict(Counter(row["shortened"] for row in predictions if row["shortened"])),
        "characters_per_summary": fmean([len(row["prediction"]) for row in results] or [0]),
        "prompt_tokens_per_summary": compute_mean([row["prompt_tokens"] for row in results]),
        "tokens_per_summary": compute_mean([row["tokens"] for row in results]),
        "seconds_per_summary": compute_mean([row["seconds"] for row in results]),
    }
