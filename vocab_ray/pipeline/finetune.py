"""The stages of `finetune`, in order: build the examples, train and export."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.pairs import Pair
from vocab_ray.evaluation.leakage import save_provenance
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.metrics.bits_per_byte import ScoringInputs
from vocab_ray.model.checks import build_reference_text
from vocab_ray.model.loading import ModelLoader, load_config, select_default_precision
from vocab_ray.model.placement import get_device_bytes
from vocab_ray.pipeline.config import allocate_training_workers
from vocab_ray.pipeline.stages.base import StageRunner, load_tokenizer
from vocab_ray.pipeline.stages.export import FineTuneExportStage
from vocab_ray.pipeline.stages.pairs import PairDatasetStage
from vocab_ray.pipeline.stages.training import build_training_metrics
from vocab_ray.pipeline.stages.training_round import TrainingStage
from vocab_ray.reporting.html import render_finetune_card
from vocab_ray.results import FINETUNE_METRICS_VERSION, FineTuneMetrics
from vocab_ray.storage import remote
from vocab_ray.storage.files import compute_fingerprint, write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.output_directory import METRICS_FILE
from vocab_ray.storage.records import (
    map_records,
    select_records,
)
from vocab_ray.storage.stage_cache import StageCache
from vocab_ray.summarization.prompts import PromptBuilder, PromptContent
from vocab_ray.summarization.splits import select_validation_indices
from vocab_ray.summarization.stored_task import StoredTask
from vocab_ray.summarization.task import Task
from vocab_ray.tracking import Tracker
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.config import TrainConfig, get_max_context_length, resolve_train_config, validate_train_settings
from vocab_ray.train.examples import Examples
from vocab_ray.train.memory import ModelShape, fit_train_config
from vocab_ray.train.settings import FineTuneSettings, TrainerSettings, TrainSettings
from vocab_ray.vocabulary.edit import VocabularyEdit

_MAX_DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class FineTuneData:
    task_name: str
    task: Task
    pairs: Sequence[Pair]  # each fits the context untruncated
    too_long_count: int  # pairs that were excluded because they do not


def run_finetune_pipeline(
    files: ModelFiles,
    data: FineTuneData,
    settings: FineTuneSettings,
    executor: Executor,
    tracker: Tracker,
    output_directory: Path,
) -> FineTuneMetrics:
    stages = StageRunner(StageCache(output_directory), executor)
    executor.cluster.validate_shared_path(output_directory)
    encoder, tokenizer = create_training_prompt_encoder(files, settings), load_tokenizer(files)
    prompt_builder, held_out = PromptBuilder(data.task, [encoder]), select_validation_indices(data.pairs, settings.seed)
    examples = map_records(lambda pair: prompt_builder.encode_example(PromptContent(pair), encoder), data.pairs)
    training_indices = [index for index in range(len(examples)) if index not in held_out]
    training_examples = Examples.from_ids(select_records(examples, training_indices))
    edit = _load_identity_edit(files)
    config = _resolve_config(files, settings, training_examples, len(edit.rows), executor)
    base = ModelLoader(files, config.device, config.precision)

    dataset = stages.run(
        PairDatasetStage(
            base=base,
            edit=edit,
            examples=training_examples,
            mean_length=config.context,
            epochs=settings.epochs,
            global_batch_size=config.rows_per_step,
            seed=config.seed,
        )
    )
    training = TrainingStage(
        model_files=files,
        edit=edit,
        config=config,
        dataset=dataset,
        has_examples=True,
        embedding_init=dataset,
        validation=_build_scoring_inputs(encoder, [examples[index] for index in sorted(held_out)]),
        reference_text=(reference_text := build_reference_text(tokenizer, edit)),
        reference_ids=tokenizer.start_ids + tokenizer.encode([reference_text])[0],
        tracker=tracker,
        executor=executor,
    )
    with tracker.start_run(
        compute_fingerprint(training.serialize_inputs(), settings.model_dump()), settings.model_dump()
    ):
        checkpoint = training.load_checkpoint(stages.resume(training))
        state = TrainingState.load(checkpoint.output.directory)
        training_metrics = build_training_metrics([state], 0, state.curve[0]["bits_per_byte"])
        # If the checkpoint of step 0 is the best, the export has seen no pair.
        trained_pairs = select_records(data.pairs, training_indices if training_metrics["best_tokens"] else [])
        metrics = FineTuneMetrics(
            format_version=FINETUNE_METRICS_VERSION,
            model=files.public_name,
            task=data.task_name,
            chat=encoder.is_chat,
            context=encoder.context_length,
            pairs={"trained": len(trained_pairs), "held_out": len(held_out), "too_long": data.too_long_count},
            training=training_metrics,
        )
        task = StoredTask(
            name=data.task_name,
            task=data.task,
            chat=encoder.is_chat,
            context=encoder.context_length,
            is_conversational="messages" in data.pairs[0],
        )
        card = render_finetune_card(metrics, files)
        export = FineTuneExportStage(base=base, checkpoint=checkpoint, stored_task=task, model_card=card)
        stages.run(export, output_directory / "model")
        save_provenance(output_directory, files, trained_pairs)
        write_json(output_directory / METRICS_FILE, metrics)
        remote.upload_files(output_directory / METRICS_FILE)
        tracker.log_curve(state.curve)
    return metrics


def create_training_prompt_encoder(files: ModelFiles, settings: FineTuneSettings) -> PromptEncoder:
    default_context = min(get_max_context_length(load_config(files.directory, files.name)), _MAX_DEFAULT_CONTEXT)
    return PromptEncoder(files, settings.chat, settings.context or default_context)


def _resolve_config(
    files: ModelFiles, settings: FineTuneSettings, examples: Examples, row_count: int, executor: Executor
) -> TrainConfig:
    """Resolve the trainer's settings, treating each example as one sequence of the mean length."""
    model_config = load_config(files.directory, files.name)
    train_settings = TrainSettings(**settings.model_dump(include=set(TrainerSettings.model_fields)))
    validate_train_settings(train_settings, model_config)
    device, worker_count = allocate_training_workers(settings, executor)
    mean_length = round(fmean(examples.spans[:, 1]))
    config = resolve_train_config(
        train_settings.model_copy(update={"context": mean_length, "batch_tokens": mean_length * settings.batch_pairs}),
        model_config,
        train_tokens=settings.epochs * len(examples) * mean_length,
        device=device,
        precision=settings.precision or select_default_precision(model_config, device),
        worker_count=worker_count,
    )
    return fit_train_config(config, settings, ModelShape.from_config(model_config), row_count, get_device_bytes(device))


def _build_scoring_inputs(encoder: PromptEncoder, examples: Sequence[tuple[list[int], list[int]]]) -> ScoringInputs:
    byte_count = sum(len(encoder.get_token_bytes(token_id)) for _, answer in examples for token_id in answer)
    prompt_lengths = [len(prompt) for prompt, _ in examples]
    return ScoringInputs([prompt + answer for prompt, answer in examples], prompt_lengths, byte_count or 1)


def _load_identity_edit(files: ModelFiles) -> VocabularyEdit:
    """Return an edit that changes no token and keeps the rows that `adapt` changed trainable."""
    edit = VocabularyEdit.load_or_empty(tokenizer := load_tokenizer(files))
    identity_rows = tuple(replace(row, pieces=(row.id,)) for row in edit.rows)
    return VocabularyEdit(tokenizer.embedding_rows, identity_rows, (), is_read_only=edit.is_read_only)
