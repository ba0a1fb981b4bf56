"""An experiment's metrics.json. It is meant to be shared, so it contains no paths or document text."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean, median

from vocab_ray.data.pairs import Pair, compute_document_key
from vocab_ray.evaluation.generation import build_generation_metrics
from vocab_ray.evaluation.predictions import Scores, SystemPredictions, compute_mean, compute_score_differences
from vocab_ray.experiments.plan import ExperimentPlan
from vocab_ray.experiments.recipe import BASE_SYSTEM
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.metrics.concentration import compute_oov_concentration
from vocab_ray.results import (
    EXPERIMENT_METRICS_VERSION,
    AdaptationSummary,
    AdaptMetrics,
    DefinitionsMetrics,
    ExperimentMetrics,
    ScoreDifferences,
    SplitsMetrics,
    SystemMetrics,
)
from vocab_ray.storage.records import (
    map_records,
    select_records,
)
from vocab_ray.summarization.judging import build_rating_metrics
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

ALL_SPLITS = "all"


@dataclass(frozen=True)
class ExperimentResults:
    generators: dict[str, GeneratorSpec]
    adapt_metrics: dict[str, AdaptMetrics]  # by variant
    systems: SystemPredictions
    scores: dict[str, Scores]
    ratings: dict[str, Scores]
    definition_metrics: DefinitionsMetrics | None
    unanswered_counts: dict[str, int]  # documents that a system has no result for, which `systems` omits for all


def get_unique_indices(rows: Sequence[Pair]) -> list[int]:
    """Return each document's first index. Test sets overlap, and duplicates would narrow the intervals."""
    first_indices: dict[str, int] = {}
    for index, row in enumerate(rows):
        first_indices.setdefault(compute_document_key(row), index)
    return list(first_indices.values())


def _select_scores(scores: Scores, indices: Sequence[int]) -> Scores:
    return {name: [values[index] for index in indices] for name, values in scores.items()}


def _compare_with_baselines(
    name: str, scores: dict[str, Scores], baselines: Sequence[str]
) -> dict[str, ScoreDifferences]:
    preceding = baselines[: baselines.index(name)] if name in baselines else baselines
    return {baseline: compute_score_differences(scores[name], scores[baseline]) for baseline in preceding}


def _build_adaptation_metrics(metrics: AdaptMetrics) -> AdaptationSummary:
    vocabulary, settings, training = metrics["vocabulary"], metrics["settings"], metrics["training"]
    return {
        "method": settings["method"],
        "slots": settings["slots"],
        "training": settings["training"],
        "rows": vocabulary["rows"],
        "rows_added": vocabulary["rows_added"],
        "parameters_added": vocabulary["parameters_added"],
        "tokens_saved_percent": vocabulary["tokens_saved_percent"],
        "tokens": training["tokens"],
        "best_tokens": training["best_tokens"],
        "seconds": training["seconds"],
        "bits_per_byte_ratio": metrics["bits_per_byte"]["domain"]["ratio"],
        "acceptance": metrics["acceptance"],
        "kept_out": metrics["corpus"]["kept_out"],
    }


def _build_system_metrics(
    name: str, results: ExperimentResults, subsets: dict[str, list[int]], baselines: list[str]
) -> SystemMetrics:
    generator, rows = results.generators[name], results.systems[name]
    model = None if name in results.adapt_metrics else generator.name
    metrics: SystemMetrics = {"model": model, "splits": {}, "unanswered": results.unanswered_counts[name]}
    fragment_scores: Scores = {}
    if generator.files:
        tokenizer = ModelTokenizer.from_file(generator.files)
        metrics["vocabulary_size"] = tokenizer.embedding_rows
        for side in ("source", "summary", "prediction"):
            fragment_scores[side] = compute_oov_concentration(tokenizer, map_records(itemgetter(side), rows))[
                "fragment_score"
            ]
    if name in results.adapt_metrics:
        metrics["adaptation"] = _build_adaptation_metrics(results.adapt_metrics[name])
    for split, indices in subsets.items():
        scores = {system: _select_scores(system_scores, indices) for system, system_scores in results.scores.items()}
        metrics["splits"][split] = {
            "scores": {metric: fmean(values) for metric, values in scores[name].items()},
            "medians": {metric: median(values) for metric, values in scores[name].items()},
            "versus": _compare_with_baselines(name, scores, baselines),
            "fragment_score": {
                side: fmean(values) for side, values in _select_scores(fragment_scores, indices).items()
            },
            "generation": build_generation_metrics(select_records(rows, indices)),
        }
    if ratings := results.ratings.get(name):
        metrics["judge"] = {
            **build_rating_metrics(ratings),
            "means": {criterion: compute_mean(values) for criterion, values in ratings.items()},
            "versus": _compare_with_baselines(name, results.ratings, baselines),
        }
    return metrics


def build_experiment_metrics(
    plan: ExperimentPlan, splits: SplitsMetrics, results: ExperimentResults
) -> ExperimentMetrics:
    rows = results.systems[BASE_SYSTEM]
    subsets = {
        str(name): [index for index, row in enumerate(rows) if row["split"] == name] for name in plan.recipe.test_sets
    }
    subsets[ALL_SPLITS] = get_unique_indices(rows)
    # Continued pretraining also changes the scores, so the first variant without new tokens is a second baseline.
    baselines = [
        BASE_SYSTEM,
        *[name for name, metrics in results.adapt_metrics.items() if not metrics["vocabulary"]["rows"]][:1],
    ]
    encoder, retriever = plan.scorer.models.encoder, plan.retriever
    return {
        "format_version": EXPERIMENT_METRICS_VERSION,
        "model": plan.base.public_name,
        "task": plan.task_name,
        "pairs": len(plan.pairs),
        "splits": {name: splits["splits"][name] for name in plan.recipe.test_sets},
        "baselines": baselines,
        "retriever": (retriever.public_name if retriever else "BM25") if plan.recipe.has_demonstrations else None,
        "encoder": {"model": encoder.public_name, "layer": plan.scorer.models.layer} if encoder else None,
        "is_fine_tuned": plan.recipe.has_finetune,
        "definitions": results.definition_metrics,
        "judge": plan.judge.generator.name if plan.judge else None,
        "max_characters": plan.prompt_settings.max_characters or plan.task.max_characters,
        "systems": {name: _build_system_metrics(name, results, subsets, baselines) for name in results.systems},
    }
