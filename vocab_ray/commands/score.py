"""`score`: summaries in, their metrics out."""

from typing import Unpack, cast

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import ScoreKeywords
from vocab_ray.commands.options import ScoreOptions
from vocab_ray.data.pairs import OUTPUT_SUFFIXES
from vocab_ray.evaluation.predictions import build_score_result, read_systems, write_scores
from vocab_ray.evaluation.scoring import Scorer, get_required_columns, infer_task, select_comparable_rows
from vocab_ray.results import ScoreResult
from vocab_ray.settings import parse_options
from vocab_ray.storage.files import SourceNames, validate_output_file
from vocab_ray.storage.model_files import find_model
from vocab_ray.summarization.task import load_task


def score(predictions: SourceNames, **options: Unpack[ScoreKeywords]) -> ScoreResult:
    """Score summaries against their references and sources.

    Args:
        predictions: One table of summaries for each system.
        **options: See `vocab-ray score --help`, or docs/options.md.

    Returns:
        Each metric's mean. Several systems are under `systems`, each after the first compared with it.

    Raises:
        VocabRayError: An option or input is invalid, or the tables hold different documents.
    """
    settings = parse_options(ScoreOptions, options)
    output_path = settings.output.out and validate_output_file(settings.output.out, OUTPUT_SUFFIXES)
    tokenizer = find_model(settings.tokenizer.model, with_weights=False) if settings.tokenizer.model else None
    systems = read_systems(predictions, settings.pairs, get_required_columns(settings.scoring.metrics))
    task = load_task(settings.task.task) if settings.task.task else infer_task(systems, tokenizer)
    columns = set.intersection(*(set(rows[0]) for rows in systems.values()))
    if task.metrics and not settings.scoring.metrics:  # a missing one is reported below
        columns.update(get_required_columns(task.metrics))
    scorer = Scorer.from_settings(settings.scoring, task, columns, tokenizer)
    required_columns = get_required_columns(scorer.metrics)
    if not all(row.get(column) for rows in systems.values() for row in rows for column in required_columns):
        read_systems(predictions, settings.pairs, required_columns)  # raises, naming the file, row and column
    systems, counts = select_comparable_rows(systems, settings.scoring.include_training_data)
    with open_executor(settings.cluster) as executor:
        scores = scorer.score_systems(systems, executor)
    if output_path:
        write_scores(systems, scores, output_path)
    return cast(ScoreResult, build_score_result(scores, counts))
