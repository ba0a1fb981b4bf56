"""`summarize`: documents in, a table of one model's summaries out."""

from typing import Unpack

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import SummarizeKeywords
from vocab_ray.commands.options import SummarizeOptions
from vocab_ray.data.pairs import OUTPUT_SUFFIXES, spool_pairs, write_pairs
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.embeddings import select_demonstrations
from vocab_ray.evaluation.generation import (
    build_generation_metrics,
    get_output_cache_directory,
    open_output_cache,
    predict_summaries,
)
from vocab_ray.evaluation.leakage import find_leaked_pairs
from vocab_ray.evaluation.predictions import has_result
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.progress import log_progress
from vocab_ray.results import SummarizeResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage.files import SourceNames, validate_output_file
from vocab_ray.storage.model_files import find_model
from vocab_ray.storage.records import map_records
from vocab_ray.summarization.demonstrations import find_retriever
from vocab_ray.summarization.examples import describe_unknown_characters
from vocab_ray.summarization.prompts import PromptBuilder
from vocab_ray.summarization.stored_task import select_task, validate_prompt_format


def summarize(
    model: StrPath, pairs: SourceNames, out: StrPath, **options: Unpack[SummarizeKeywords]
) -> SummarizeResult:
    """Generate a summary of each document, in the column `prediction` of `out`.

    Args:
        model: A hub name or a directory, or the model's name at `endpoint`.
        pairs: Tables with the column `source`.
        out: A new `.parquet` or `.jsonl` file.
        **options: See `vocab-ray summarize --help`, or docs/options.md.

    Returns:
        Counts, lengths and timings of the summaries.

    Raises:
        VocabRayError: An option or input is invalid, or the engine or endpoint fails.
    """
    settings = parse_options(SummarizeOptions, options)
    output_path = validate_output_file(out, OUTPUT_SUFFIXES)
    generator = GeneratorSpec.from_model(model, settings.engine)
    _, task = select_task(settings.task.task, generator.files)
    validate_prompt_format(task, settings.engine.chat, generator.files)
    rows = spool_pairs(pairs, settings.pairs, task.columns)
    pool_names = settings.summarize.demonstrations
    pool = pool_names and spool_pairs(pool_names, settings.pairs, [*task.columns, "summary"])
    retriever = find_retriever(settings.prompt.retriever or task.retriever) if pool else None
    prompt_encoder = generator.load_prompt_encoder()
    other_encoders = [
        PromptEncoder(find_model(name, with_weights=False), context_length=settings.engine.context)
        for name in settings.summarize.fit_also
    ]
    if settings.engine.context and not (prompt_encoder or other_encoders):
        raise VocabRayError("An endpoint's tokens cannot be counted here; for --context, name it in --fit-also too.")
    prompt_builder = PromptBuilder(
        task, [*filter(None, [prompt_encoder]), *other_encoders], settings.prompt.max_characters
    )

    if prompt_encoder and (problem := describe_unknown_characters(prompt_encoder, rows, task.columns)):
        log_progress(problem)
    leaked = (
        find_leaked_pairs(generator.files, rows) if generator.files and "summary" in rows[0] else [False] * len(rows)
    )

    with (
        open_executor(settings.cluster) as executor,
        open_output_cache(get_output_cache_directory(output_path), executor) as output_cache,
    ):
        demonstrations = select_demonstrations(retriever, [(pool, rows)], executor)[0] if pool else [None] * len(rows)
        predictions = predict_summaries(generator, prompt_builder, rows, demonstrations, output_cache, executor)
        write_pairs(map_records(lambda row, flag: row | {"in_training_data": flag}, predictions, leaked), output_path)
        if all(map(has_result, predictions)):
            output_cache.delete()
        else:
            log_progress(f"To request only the missing summaries, remove {output_path.name} and repeat the command")
    return {"out": str(output_path), **build_generation_metrics(predictions), "in_training_data": sum(leaked)}
