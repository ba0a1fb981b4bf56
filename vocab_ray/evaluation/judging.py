"""Rating summaries with a language model."""

from collections.abc import Sequence
from itertools import batched

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.pairs import Pair
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.generation import format_causes, generate_outputs, validate_outputs
from vocab_ray.evaluation.predictions import Scores, SystemPredictions
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.output_cache import OutputCache
from vocab_ray.progress import log_progress
from vocab_ray.storage.records import (
    LazySequence,
)
from vocab_ray.summarization.judging import JUDGED_CRITERIA, build_judge_request, parse_rating
from vocab_ray.summarization.prompts import make_control_token_escaper


def validate_judge_context(generator: GeneratorSpec, rows: Sequence[Pair]) -> None:
    """Raise VocabRayError if a row exceeds the judge's context: a part of a document cannot show faithfulness."""
    if (encoder := generator.load_prompt_encoder()) is None:
        return
    escape = make_control_token_escaper([encoder])
    too_long_ids = {
        str(row["id"])
        for row in rows
        if not all(
            encoder.fits_context(build_judge_request(row, criterion, escape, encoder.is_chat).prompt, 1)
            for criterion in JUDGED_CRITERIA
        )
    }
    if too_long_ids:
        raise VocabRayError(
            f"{len(too_long_ids):,} of {len({str(row['id']) for row in rows}):,} documents, with their summaries, "
            f"exceed the context of {encoder.context_length:,} tokens of the judge {generator.name}. Raise --context, "
            "use a judge with a longer context, or remove those documents."
        )


def judge_systems(
    generator: GeneratorSpec, systems: SystemPredictions, output_cache: OutputCache, executor: Executor
) -> dict[str, Scores]:
    """Rate every summary. A rating that one system lacks is None for all, so that the means cover the same rows."""
    # Ordered by document, so that the engine's prefix cache still holds it.
    tables = list(systems.values())
    rows = LazySequence(sum(map(len, tables)), lambda index: tables[index % len(tables)][index // len(tables)])
    validate_judge_context(generator, rows)
    encoder = generator.load_prompt_encoder()
    escape, is_chat = make_control_token_escaper([encoder] if encoder else []), generator.uses_chat(encoder)
    requests = (build_judge_request(row, criterion, escape, is_chat) for row in rows for criterion in JUDGED_CRITERIA)
    validate_outputs(outputs := generate_outputs(generator, requests, output_cache, executor), generator)
    if causes := format_causes(outputs):
        log_progress(f"Judgments without a rating, which are excluded for every system: {causes}")
    scores: dict[str, Scores] = {name: {criterion: [] for criterion in JUDGED_CRITERIA} for name in systems}
    for offset, criterion in enumerate(JUDGED_CRITERIA):
        for ratings in batched(map(parse_rating, outputs[offset :: len(JUDGED_CRITERIA)]), len(systems)):
            for name, rating in zip(systems, ratings, strict=True):
                scores[name][criterion].append(None if None in ratings else rating)
    return scores
