"""The stage that trains one round, for `adapt`, `finetune` and each trial of `sweep`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vocab_ray.cluster.executor import Executor
from vocab_ray.metrics.bits_per_byte import ScoringInputs
from vocab_ray.model.checks import ReferenceOutput
from vocab_ray.pipeline.stages.base import Stage
from vocab_ray.pipeline.stages.training import run_training_round
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.stage_cache import StageOutput
from vocab_ray.tracking import Tracker
from vocab_ray.train.checkpoint import TrainingState, concatenate_curves
from vocab_ray.train.config import TrainConfig
from vocab_ray.train.job import TrainingJob
from vocab_ray.vocabulary.edit import VocabularyEdit


@dataclass(frozen=True)
class TrainedCheckpoint:
    """The best checkpoint of a finished round."""

    output: StageOutput
    edit: VocabularyEdit
    row_ids: Sequence[int]
    lora_scale: float
    reference_output: ReferenceOutput


@dataclass(frozen=True, kw_only=True)
class TrainingStage(Stage):
    name: str = "training"
    model_files: ModelFiles
    edit: VocabularyEdit
    config: TrainConfig
    dataset: StageOutput
    has_examples: bool  # whether the dataset holds prompts with answers, and not packed documents
    embedding_init: StageOutput
    previous_rounds: Sequence[StageOutput] = ()
    validation: ScoringInputs
    reference_text: str
    reference_ids: list[int]
    base_bits_per_byte: float | None = None  # on `validation`
    tracker: Tracker | None = None
    executor: Executor
    unkeyed_fields = ("base_bits_per_byte", "tracker", "executor")

    def get_key_fields(self) -> dict[str, Any]:
        # Only ZeRO's checkpoints depend on the worker count, and none on the memory that activations get.
        config = asdict(self.config) | {"workers": self.config.zero_stage and self.config.workers}
        del config["max_micro_batch"], config["gradient_checkpointing"]
        return super().get_key_fields() | {"config": config}

    def run(self, output_directory: Path) -> None:
        previous_states = [TrainingState.load(output.directory) for output in self.previous_rounds]

        def log_curve(state: TrainingState) -> None:
            if self.tracker:
                self.tracker.log_curve(concatenate_curves([*previous_states, state]))

        run_training_round(self.executor, self.build_job(output_directory), self.base_bits_per_byte, log_curve)

    def build_job(self, output_directory: Path) -> TrainingJob:
        return TrainingJob(
            model_files=self.model_files,
            edit=self.edit,
            config=self.config,
            embedding_init_directory=self.embedding_init.directory,
            validation=self.validation,
            reference_ids=self.reference_ids,
            dataset_directory=self.dataset.directory,
            initial_checkpoint=find_best_weights(self.previous_rounds[-1]) if self.previous_rounds else None,
            output_directory=output_directory,
            has_examples=self.has_examples,
        )

    def load_checkpoint(self, output: StageOutput) -> TrainedCheckpoint:
        losses = TrainingState.load(output.directory).probe_nats
        reference_output = ReferenceOutput(self.reference_text, self.reference_ids, losses)
        row_ids = self.build_job(output.directory).row_ids
        return TrainedCheckpoint(output, self.edit, row_ids, self.config.lora_scale, reference_output)


def find_best_weights(output: StageOutput) -> Path:
    return TrainingState.load(output.directory).get_best_weights_path(output.directory)
