"""`judge`: summaries in, a language model's ratings of them out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack, cast

from vocab_ray.cluster.executor import Executor, open_executor
from vocab_ray.commands.keywords import JudgeKeywords
from vocab_ray.commands.options import JudgeOptions
from vocab_ray.data.pairs import OUTPUT_SUFFIXES
from vocab_ray.evaluation.generation import get_output_cache_directory, open_output_cache
from vocab_ray.evaluation.judging import judge_systems
from vocab_ray.evaluation.predictions import (
    SystemPredictions,
    build_score_result,
    compute_systems_fingerprint,
    exclude_unanswered,
    read_systems,
    sample_systems,
    write_scores,
)
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.output_cache import OutputCache
from vocab_ray.results import RatingsResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage.files import SourceNames, compute_fingerprint, validate_output_file
from vocab_ray.summarization.judging import build_rating_metrics


def judge(model: StrPath, predictions: SourceNames, **options: Unpack[JudgeKeywords]) -> RatingsResult:
    """Rate the coherence, relevance and faithfulness of summaries from 1 to 5 with a language model.

    Args:
        model: A hub name or a directory, or the model's name at `endpoint`.
        predictions: One table of summaries for each system.
        **options: See `vocab-ray judge --help`, or docs/options.md.

    Returns:
        The mean ratings. Several systems are under `systems`, each after the first compared with it.

    Raises:
        VocabRayError: An option or input is invalid, or a document exceeds the model's context.
    """
    settings = parse_options(JudgeOptions, options)
    output_path = settings.output.out and validate_output_file(settings.output.out, OUTPUT_SUFFIXES)
    systems, exclusions = exclude_unanswered(read_systems(predictions, settings.pairs, ["source"]))
    systems, generator = sample_systems(systems, settings.sample), GeneratorSpec.from_model(model, settings.engine)
    with (
        open_executor(settings.cluster) as executor,
        _open_judge_cache(output_path, generator, systems, executor) as output_cache,
    ):
        scores = judge_systems(generator, systems, output_cache, executor)
        if output_path:
            write_scores(systems, scores, output_path)
        counts = {name: build_rating_metrics(ratings) | exclusions[name] for name, ratings in scores.items()}
        if not any(system_counts["failed"] for system_counts in counts.values()):
            output_cache.delete()
    return cast(RatingsResult, build_score_result(scores, counts))


@contextmanager
def _open_judge_cache(
    output_path: Path | None, generator: GeneratorSpec, systems: SystemPredictions, executor: Executor
) -> Iterator[OutputCache]:
    """Open the cache. Without `output_path`, an endpoint's is per user, so that a retry is not billed twice."""
    if output_path:
        with open_output_cache(get_output_cache_directory(output_path), executor) as output_cache:
            yield output_cache
    elif generator.settings.endpoint:
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vocab-ray")
        fingerprint = compute_fingerprint(generator.get_version(), compute_systems_fingerprint(systems))
        with open_output_cache(cache_directory / f"judge-{fingerprint}", None) as output_cache:
            yield output_cache
    else:
        with executor.cluster.create_scratch_directory(Path.cwd()) as directory:
            yield OutputCache(directory)
