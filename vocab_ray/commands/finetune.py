"""`finetune`: a model and pairs in, a checkpoint that has learned the task out."""

from collections.abc import Sequence
from typing import Unpack

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import FinetuneKeywords
from vocab_ray.commands.options import FineTuneOptions
from vocab_ray.data.columns import MissingColumnError
from vocab_ray.data.pairs import Pair, read_conversation_pairs, spool_pairs
from vocab_ray.data.settings import PairSettings
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress
from vocab_ray.results import FineTuneResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage import remote
from vocab_ray.storage.files import SourceNames
from vocab_ray.storage.model_files import find_model
from vocab_ray.storage.output_directory import lock_output_directory, validate_output_directory
from vocab_ray.summarization.examples import select_whole_pairs, validate_characters
from vocab_ray.summarization.stored_task import build_conversation_task, select_task
from vocab_ray.summarization.task import Task
from vocab_ray.tracking import Tracker, preload_tracking

_CONVERSATION_TASK_NAME = "conversations"


def finetune(model: StrPath, pairs: SourceNames, out: StrPath, **options: Unpack[FinetuneKeywords]) -> FineTuneResult:
    """Fine-tune a model on pairs or conversations, and write `model/` and `metrics.json` to `out`.

    Args:
        model: A hub name or a directory.
        pairs: Tables with the columns `source` and `summary`, or tables of conversations.
        out: The output directory: new, empty, or an earlier run's.
        **options: See `vocab-ray finetune --help`, or docs/options.md.

    Returns:
        The content of `metrics.json`, and `out`.

    Raises:
        VocabRayError: An option or input is invalid, or training diverges.
    """
    preload_tracking(options.get("tracking_uri"))
    # These import torch, which overlaps with the preloading.
    from vocab_ray.pipeline.finetune import FineTuneData, create_training_prompt_encoder, run_finetune_pipeline

    settings = parse_options(FineTuneOptions, options)
    files = find_model(model, with_weights=False)
    task_name, task = select_task(settings.task.task, files)
    output_directory = validate_output_directory(out, "finetune", files.directory)
    rows = _read_training_pairs(pairs, settings, task)
    prompt_encoder = create_training_prompt_encoder(files, settings.training)
    if "messages" in rows[0]:
        task_name, task = _CONVERSATION_TASK_NAME, build_conversation_task(is_chat=prompt_encoder.is_chat)
        log_progress(f"The tables hold conversations, so no task applies; they have {len(rows):,} assistant turns")
    validate_characters(prompt_encoder, task, rows, settings.examples.allow_unknown_characters)
    fitting_rows = select_whole_pairs(task, [prompt_encoder], rows)
    data = FineTuneData(task_name, task, fitting_rows, len(rows) - len(fitting_rows))
    files.validate_weights()
    with open_executor(settings.cluster) as executor, lock_output_directory(output_directory, "finetune"):
        tracker = Tracker(settings.tracking.tracking_uri, output_directory)
        metrics = run_finetune_pipeline(files, data, settings.training, executor, tracker, output_directory)
    return {"out": remote.format_path(output_directory), **metrics}


def _read_training_pairs(names: SourceNames, settings: FineTuneOptions, task: Task) -> Sequence[Pair]:
    try:
        return spool_pairs(names, settings.pairs, [*task.columns, "summary"])
    except MissingColumnError as error:
        if error.column != PairSettings().source_column:
            raise
        pairs = read_conversation_pairs(names, settings.pairs, error)
    if settings.task.task:
        raise VocabRayError(
            "The tables hold conversations, which have their own prompts; omit --task, "
            "or name a document and its summary with --source-column and --summary-column."
        )
    return pairs
