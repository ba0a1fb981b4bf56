"""`compare`: a base and an adapted model's speed, memory and quality on the user's documents."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Unpack, cast

from vocab_ray.cluster.executor import Executor, open_executor
from vocab_ray.commands.keywords import CompareKeywords
from vocab_ray.commands.options import CompareOptions
from vocab_ray.data.documents import read_documents
from vocab_ray.data.pairs import Pair, normalize_text, spool_pairs
from vocab_ray.data.settings import CorpusSettings, PairSettings
from vocab_ray.data.sources import find_sources
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.generation import allocate_replicas
from vocab_ray.evaluation.leakage import find_leaked_pairs
from vocab_ray.evaluation.predictions import SystemPredictions, build_score_result
from vocab_ray.evaluation.scoring import Scorer
from vocab_ray.evaluation.speed import build_speed_metrics, match_output_length, time_request_lists
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.metrics.rouge import RougeScorer
from vocab_ray.progress import log_progress
from vocab_ray.results import CompareResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage.files import SourceNames
from vocab_ray.summarization.prompts import PromptBuilder, PromptContent
from vocab_ray.summarization.stored_task import select_task, validate_prompt_format


def compare(model: StrPath, base: StrPath, pairs: SourceNames, **options: Unpack[CompareKeywords]) -> CompareResult:
    """Summarize the same documents with a base and an adapted model, and measure their speed, memory and quality.

    Args:
        model: The adapted model: a hub name or a directory.
        base: The model to compare it with.
        pairs: Tables with the column `source` and optionally `summary`, or text files.
        **options: See `vocab-ray compare --help`, or docs/options.md.

    Returns:
        Each model's `speed` at equal output lengths, and the `quality` of its own summaries.

    Raises:
        VocabRayError: An option or input is invalid, no document is usable, or the engine fails.
    """
    settings = parse_options(CompareOptions, options)
    if (settings.engine.replicas or 1) > 1:
        raise VocabRayError("compare measures one replica of each model; omit --replicas.")
    engine_settings = EngineSettings(**settings.engine.model_dump())
    generators = [GeneratorSpec.from_model(name, engine_settings) for name in (base, model)]
    base_encoder, encoder = encoders = [cast(PromptEncoder, each.load_prompt_encoder()) for each in generators]
    files = encoder.tokenizer.files
    task_name, task = select_task(settings.task.task, files)
    validate_prompt_format(task, settings.engine.chat, files)
    rows = _read_rows(pairs, settings.pairs, task.columns)
    scorer = Scorer.from_settings(settings.scoring, task, set(rows[0]), None)
    prompt_builder = PromptBuilder(task, encoders, settings.comparison.max_characters)
    rows, skipped = _sample_rows(rows, prompt_builder, encoder, settings)
    base_requests, requests = (
        [prompt_builder.build_request(PromptContent(row), each.is_chat) for row in rows] for each in encoders
    )

    with open_executor(settings.cluster) as executor:
        base_generator, generator = _resolve_shared_settings(generators, executor)
        log_progress(f"Timing {base_generator.name} on {len(rows):,} documents")
        (base_run,) = time_request_lists(base_generator, [base_requests], executor)
        matched_requests = [
            match_output_length(request, output, base_encoder, encoder)
            for request, output in zip(requests, base_run.outputs, strict=True)
        ]
        log_progress(f"Timing {generator.name} at the same output lengths, then generating its own summaries")
        matched_run, own_run = time_request_lists(generator, [matched_requests, requests], executor)
        systems: SystemPredictions = {
            name: [row | {"prediction": output.text.strip()} for row, output in zip(rows, run.outputs, strict=True)]
            for name, run in (("base", base_run), ("adapted", own_run))
        }
        scores = scorer.score_systems(systems, executor)
    base_texts, texts = ([row["prediction"] for row in system] for system in systems.values())
    counts = {name: {"empty": sum(not row["prediction"] for row in system)} for name, system in systems.items()}
    price = settings.comparison.hourly_price
    return {
        "task": task_name,
        "engine": generator.engine_name,
        "precision": str(generator.settings.precision),
        "concurrency": min(generator.get_batch_size(), len(rows)),
        "documents": len(rows),
        "skipped": skipped,
        "speedup": base_run.total_seconds / matched_run.total_seconds,
        "speed": {
            "base": build_speed_metrics(base_generator, base_run, price),
            "adapted": build_speed_metrics(generator, matched_run, price),
        },
        "agreement": fmean(RougeScorer()(texts, base_texts)),
        "quality": build_score_result(scores, counts)["systems"],
    }


def _read_rows(names: SourceNames, settings: PairSettings, columns: Sequence[str]) -> Sequence[Pair]:
    corpus_settings = CorpusSettings(encoding=settings.encoding, text_unit="file")
    files = find_sources(names, corpus_settings, "table")
    if "query" in columns or any(file.is_table for file in files):
        return spool_pairs(names, settings, columns)
    if not (texts := [normalize_text(text) for text, _ in read_documents(files, corpus_settings) if text]):
        raise VocabRayError("The text files of --pairs are empty.")
    return [{"id": index, "source": text} for index, text in enumerate(texts, 1)]


def _sample_rows(
    rows: Sequence[Pair], prompt_builder: PromptBuilder, encoder: PromptEncoder, settings: CompareOptions
) -> tuple[list[Pair], dict[str, int]]:
    """Draw usable rows at random, and count those that were drawn but skipped, by reason."""
    is_leaked = [False] * len(rows)
    if "summary" in rows[0] and not settings.scoring.include_training_data:
        is_leaked = find_leaked_pairs(encoder.tokenizer.files, rows)
    adapted_builder = PromptBuilder(prompt_builder.task, [encoder], prompt_builder.max_characters)
    sample: list[Pair] = []
    skipped = {"in_training_data": 0, "too_long_for_base": 0, "too_long": 0}
    for index in Random(settings.comparison.seed).sample(range(len(rows)), len(rows)):
        if len(sample) == settings.comparison.documents:
            break
        if is_leaked[index]:
            skipped["in_training_data"] += 1
        elif prompt_builder.fits_context(rows[index]):
            sample.append(rows[index])
        else:  # chunks would make the models' work differ
            skipped["too_long_for_base" if adapted_builder.fits_context(rows[index]) else "too_long"] += 1
    if not sample:
        leaked_count = skipped["in_training_data"]
        raise VocabRayError(
            f"No document can be compared: {len(rows) - leaked_count:,} exceed the context of "
            f"{prompt_builder.context_length:,} tokens (see --context), and {leaked_count:,} are in the model's "
            "training data (see --include-training-data)."
        )
    return sample, skipped


def _resolve_shared_settings(generators: Sequence[GeneratorSpec], executor: Executor) -> list[GeneratorSpec]:
    """Give both models an engine that can run both, and the first's GPUs and precision."""
    from vocab_ray.model.loading import load_config, select_default_precision

    first, _ = allocate_replicas(generators[0], executor)
    assert first.files
    device = "cuda" if first.settings.gpus_per_replica else "cpu"
    precision = first.settings.precision or select_default_precision(
        load_config(first.files.directory, first.name), device
    )
    engine_names = {replace(generator, settings=first.settings).engine_name for generator in generators}
    engine_name = "vllm" if engine_names == {"vllm"} else "transformers"
    settings = first.settings.model_copy(update={"engine": engine_name, "precision": precision})
    for generator in generators:
        if generator.files and not generator.files.is_from_hub:
            executor.cluster.validate_shared_path(generator.files.directory)
    return [replace(generator, settings=settings) for generator in generators]
