"""The stages that save a trained checkpoint as a stock model, then verify a fresh load of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from safetensors.torch import load_file

from vocab_ray.data.corpus import Corpus
from vocab_ray.metrics.bits_per_byte import Passage
from vocab_ray.model.checks import run_model_checks
from vocab_ray.model.export import export_model
from vocab_ray.model.loading import load_hf_tokenizer
from vocab_ray.pipeline.stages.acceptance import AcceptanceBaseline, check_acceptance
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.pipeline.stages.scoring import ModelScores, build_bits_per_byte_metrics, score_model
from vocab_ray.pipeline.stages.training_round import TrainedCheckpoint, find_best_weights
from vocab_ray.pipeline.stages.vocabulary import (
    build_vocabulary_metrics,
    log_omitted_files,
    serialize_checks,
    validate_checks,
)
from vocab_ray.reporting.html import render_model_card
from vocab_ray.results import ADAPT_METRICS_VERSION, AdaptMetrics, TrainingMetrics, VocabularyMetrics
from vocab_ray.storage import remote
from vocab_ray.storage.base_files import copy_base_files, list_tokenizer_files
from vocab_ray.storage.base_record import BaseRecord
from vocab_ray.storage.files import write_json, write_text
from vocab_ray.storage.output_directory import METRICS_FILE, REPORT_FILE
from vocab_ray.storage.stage_cache import RESULT_FILE
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.summarization.stored_task import StoredTask
from vocab_ray.vocabulary.writer import write_tokenizer


@dataclass(frozen=True, kw_only=True)
class ExportStage(ModelStage):
    name: str = "model"
    checkpoint: TrainedCheckpoint

    def save_merged_model(self, output_directory: Path) -> None:
        checkpoint, base = self.checkpoint, self.base.files.download(weights="safetensors")
        trained = load_file(remote.download_files(find_best_weights(checkpoint.output)))
        export_model(base, checkpoint.edit, trained, checkpoint.row_ids, checkpoint.lora_scale, output_directory)
        checkpoint.reference_output.save(output_directory)


@dataclass(frozen=True, kw_only=True)
class AdaptExportStage(ExportStage):
    corpus: Corpus
    test_passages: dict[str, list[Passage]]
    is_general_text_sampled: bool
    base_scores: ModelScores
    acceptance_baseline: AcceptanceBaseline | None
    training_metrics: TrainingMetrics
    settings: dict[str, Any]

    def format_progress(self) -> str:
        return "Exporting, then running the invariants and the acceptance check on a fresh load"

    def run(self, output_directory: Path) -> None:
        self.save_merged_model(output_directory)
        write_tokenizer(load_tokenizer(self.base.files), self.checkpoint.edit, output_directory)
        metrics = self._evaluate_export(output_directory)
        log_omitted_files(output_directory)
        write_json(output_directory / METRICS_FILE, metrics)
        write_text(output_directory / "README.md", render_model_card(metrics, is_from_hub=self.base.files.is_from_hub))
        for name in (METRICS_FILE, REPORT_FILE):  # they describe the model that this one replaces
            remote.remove_path(output_directory.parent / name)

    def _evaluate_export(self, directory: Path) -> AdaptMetrics:
        corpus, base_tokenizer = self.corpus, load_tokenizer(self.base.files)
        tokenizer, model = load_hf_tokenizer(directory), self.base.load_model(directory)
        vocabulary = build_vocabulary_metrics(base_tokenizer, tokenizer, self.checkpoint.edit, corpus.read_held_out())
        validate_checks(model_checks := run_model_checks(model, tokenizer, base_tokenizer))
        checks = sorted(vocabulary.pop("checks") + serialize_checks(model_checks), key=lambda check: check["promise"])
        scores = score_model(model, tokenizer, self.test_passages)
        return {
            "format_version": ADAPT_METRICS_VERSION,
            "model": self.base.files.public_name,
            "is_encoder_decoder": self.base.files.is_encoder_decoder,
            "is_read_only": self.checkpoint.edit.is_read_only,
            **check_acceptance(model, tokenizer, self.checkpoint.edit, self.acceptance_baseline),
            "corpus": {
                "documents": corpus.documents,
                "bytes": corpus.size,
                "kept_out": corpus.kept_out,
                "duplicate_percent": corpus.duplicate_percent,
            },
            "vocabulary": cast(VocabularyMetrics, vocabulary),
            "bits_per_byte": build_bits_per_byte_metrics(
                self.base_scores, scores, is_sampled=self.is_general_text_sampled
            ),
            "checks": checks,
            "training": self.training_metrics,
            "settings": self.settings,
        }


@dataclass(frozen=True, kw_only=True)
class TrialAcceptanceStage(ExportStage):
    """Checks a temporary export of a sweep's trial. Its result is the `AcceptanceMetrics`."""

    name: str = "verdict"
    baseline: AcceptanceBaseline

    def run(self, output_directory: Path) -> None:
        edit = self.checkpoint.edit
        with create_temporary_directory(output_directory) as directory:
            self.save_merged_model(directory)
            write_tokenizer(load_tokenizer(self.base.files), edit, directory)
            model, tokenizer = self.base.load_model(directory), load_hf_tokenizer(directory)
            metrics = check_acceptance(model, tokenizer, edit, self.baseline)
        write_json(output_directory / RESULT_FILE, metrics["acceptance"])


@dataclass(frozen=True, kw_only=True)
class FineTuneExportStage(ExportStage):
    stored_task: StoredTask
    model_card: str

    def run(self, output_directory: Path) -> None:
        base = self.base.files.download()
        copy_base_files(base, list_tokenizer_files(base), output_directory)
        self.save_merged_model(output_directory)
        BaseRecord.create(base, output_directory).save(output_directory)
        self.stored_task.save(output_directory)
        write_text(output_directory / "README.md", self.model_card)
        model, tokenizer = self.base.load_model(output_directory), load_hf_tokenizer(output_directory)
        validate_checks(run_model_checks(model, tokenizer, load_tokenizer(self.base.files)))
