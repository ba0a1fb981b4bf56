"""The training loop, on each worker. Called again after any failure, it resumes from the last checkpoint."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from vocab_ray.metrics.bits_per_byte import compute_bits_per_byte
from vocab_ray.progress import log_progress
from vocab_ray.storage import remote
from vocab_ray.train.builder import build_adapted_model, build_loss
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.checkpoint_manager import CheckpointManager
from vocab_ray.train.config import MAX_EVALUATION_COUNT
from vocab_ray.train.fast_paths import enable_fast_paths, select_fast_paths
from vocab_ray.train.job import TOKEN_SIZES_FILE, TrainingJob
from vocab_ray.train.loss import Loss
from vocab_ray.train.optimizers import build_optimizers
from vocab_ray.train.parallelize import (
    BatchMemoryError,
    DataParallelBackend,
    ParallelBackend,
    all_reduce_mean,
    get_rank,
    get_world_size,
)
from vocab_ray.train.zero import ZeroBackend

_WARM_UP_SHARE = 0.04
# Reading the loss makes the host wait for a GPU, which then idles until new kernels are queued.
_SYNC_INTERVAL_STEPS = {"cpu": 1, "cuda": 16}
_MIN_EVALUATION_COUNT = 4


def compute_lr_multiplier(step: int, step_count: int) -> float:
    """Return the factor of a linear warm-up followed by a linear decay to zero."""
    return min((step + 1) / max(step_count * _WARM_UP_SHARE, 1), (1 - step / step_count) / (1 - _WARM_UP_SHARE), 1)


@torch.inference_mode(False)  # also enables gradients, whatever mode a Python caller is in
def run_training_job(
    job: TrainingJob,
    on_evaluation: Callable[[TrainingState], object] | None = None,
    on_step: Callable[[int], object] | None = None,
    compute_loss: Loss | None = None,
) -> None:
    """Train `job` until its state has an outcome.

    Args:
        job: The model, data and configuration.
        on_evaluation: Called on every worker after each evaluation that follows training steps.
        on_step: Called on rank 0 with the number of finished steps; on a GPU, only after some of them.
        compute_loss: Replaces the objective of `job.config`. Validation always measures bits per byte.
    """
    if TrainingState.load(job.output_directory).outcome:
        return
    trainer = Trainer(job, compute_loss or build_loss(job), on_step)
    while not trainer.state.outcome:
        trainer.train_until_evaluation()
        if on_evaluation:
            on_evaluation(trainer.state)


class Trainer:
    """Construction builds the model, then resumes the last checkpoint or evaluates step 0."""

    def __init__(self, job: TrainingJob, compute_loss: Loss, on_step: Callable[[int], object] | None) -> None:
        self.job, self.state, config = job, TrainingState.load(job.output_directory), job.config
        self._compute_loss, self._on_step = compute_loss, on_step
        self._sequences, self._token_sizes = job.load_sequences(), np.load(job.dataset_directory / TOKEN_SIZES_FILE)
        self._step_count = len(self._sequences) // config.rows_per_step
        remote.make_directory(job.output_directory)
        self._model = build_adapted_model(job)
        self._micro_batch_count = config.rows_per_step // get_world_size() // config.micro_batch_size
        self._is_checkpointing = config.gradient_checkpointing
        if config.zero_stage < 3:
            self._retry_with_less_memory(self._enable_fast_paths)
        self._optimizers = build_optimizers(
            self._model, config.optimizer, config.learning_rate, config.row_learning_rate, config.zero_stage
        )
        self._peak_learning_rates = [group["lr"] for group in self._get_parameter_groups()]
        self._backend: ParallelBackend = (
            ZeroBackend(self._model, self._optimizers[0], config.zero_stage, self._micro_batch_count)
            if config.zero_stage
            else DataParallelBackend(self._model, self._optimizers)
        )
        if config.zero_stage == 3:  # sharded weights can be used only once the engine exists
            self._enable_fast_paths()
        self._checkpoints = CheckpointManager(job.output_directory, self.state, self._model, self._backend)
        if self.state.step:
            self._checkpoints.load_resumable()
        elif not self.state.curve:
            self._record_evaluation({"step": 0, "tokens": 0, "bytes": 0, "seconds": 0.0, "loss": None})

    def _enable_fast_paths(self) -> None:
        if self._step_count:
            config = self.job.config
            names = select_fast_paths(config, self._step_count * config.batch_tokens, is_packed=self._model.is_packed)
            size = config.rows_per_step // get_world_size() // self._micro_batch_count
            first_batch = self.job.build_batch(np.array(self._sequences[:size]))
            self.state.fast_paths = enable_fast_paths(self._model, self._compute_loss, names, first_batch)
            if self._model.decoder and not self._model.is_packed:
                self.state.fast_paths["packed documents"] = "this architecture gives other results with them"

    def _retry_with_less_memory[Result](self, function: Callable[[], Result]) -> Result:
        """After running out of memory, use smaller micro-batches, then checkpointing. Neither changes the result."""
        sequence_count = self.job.config.rows_per_step // get_world_size()
        while True:
            # ZeRO's workers must agree on the number of micro-batches.
            is_divisible = not self.job.config.zero_stage and self._micro_batch_count < sequence_count
            try:
                return function()
            except BatchMemoryError:
                if self._is_checkpointing and not is_divisible:
                    raise
            if is_divisible:
                counts = range(self._micro_batch_count + 1, sequence_count + 1)
                self._micro_batch_count = next(count for count in counts if sequence_count % count == 0)
                log_progress(f"Out of memory; continuing with {self._micro_batch_count} micro-batches in each step")
            else:
                self._is_checkpointing = True
                self._model.enable_gradient_checkpointing()
                log_progress("Out of memory; continuing with gradient checkpointing")

    def _get_parameter_groups(self) -> list[dict[str, Any]]:
        """Look the groups up again, because loading a checkpoint replaces them."""
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _get_evaluation_interval(self) -> int:
        """Return the step count at which evaluation takes about a tenth of the time; it has no backward pass."""
        count = self._step_count * self.job.config.batch_tokens // (5 * sum(map(len, self.job.validation.documents)))
        return math.ceil(self._step_count / min(max(count, _MIN_EVALUATION_COUNT), MAX_EVALUATION_COUNT))

    def _run_step(self, step: int) -> tuple[torch.Tensor, int]:
        """Return this worker's loss, and the number of text bytes in the global batch."""
        job, batch_size = self.job, self.job.config.rows_per_step
        for group, peak in zip(self._get_parameter_groups(), self._peak_learning_rates, strict=True):
            group["lr"] = peak * compute_lr_multiplier(step, self._step_count)
        sequences = np.array(self._sequences[step * batch_size : (step + 1) * batch_size])
        micro_batches = list(
            map(job.build_batch, np.split(sequences[get_rank() :: get_world_size()], self._micro_batch_count))
        )
        global_batch = job.build_batch(sequences)
        loss = self._backend.step(
            self._compute_loss, micro_batches, max(len(global_batch.scored_indices), 1) / get_world_size()
        )
        return loss, int(self._token_sizes[global_batch.ids.numpy()].sum())

    def train_until_evaluation(self) -> None:
        config, point, first_step = self.job.config, dict(self.state.curve[-1]), self.state.step
        point["step"] = min(first_step + self._get_evaluation_interval(), self._step_count)
        start_time, loss_sum = time.perf_counter(), torch.zeros((), dtype=torch.float64, device=self._model.device)
        for step in range(first_step + 1, point["step"] + 1):
            loss, byte_count = self._retry_with_less_memory(partial(self._run_step, step - 1))
            loss_sum += loss
            point["tokens"] += config.batch_tokens
            point["bytes"] += byte_count
            if step % _SYNC_INTERVAL_STEPS[config.device] == 0 or step == point["step"]:
                point["loss"] = float(all_reduce_mean(loss_sum / (step - first_step)))
                if not math.isfinite(point["loss"]):
                    self.state.outcome = "diverged"
                    return self._checkpoints.commit()
                if self._on_step and get_rank() == 0:
                    self._on_step(step)
        point["seconds"] += time.perf_counter() - start_time
        self._record_evaluation(point)

    def evaluate(self) -> float:
        """Return the bits per byte of the validation text. Each worker scores a share of it."""
        validation, world_size, nats = self.job.validation, get_world_size(), 0.0
        step_size = self._model.get_scoring_batch_size(validation.documents) * world_size
        for start in range(0, len(validation.documents), step_size):
            indices = range(start, min(start + step_size, len(validation.documents)))[get_rank() :: world_size]
            # Under ZeRO-3, a worker with no share must still take part in the forward pass.
            documents = [validation.documents[index] for index in indices or [start]]
            losses = self._model.compute_token_nll(
                documents, [validation.prompt_lengths[i] for i in indices or [start]]
            )
            nats += float(torch.cat(losses).double().sum()) if indices else 0
        mean_nats = all_reduce_mean(torch.tensor(nats, dtype=torch.float64, device=self._model.device))
        return compute_bits_per_byte(world_size * float(mean_nats), validation.byte_count)

    def _record_evaluation(self, point: dict[str, Any]) -> None:
        """Add `point` to the curve, save the checkpoints, and decide whether to stop."""
        state, score = self.state, self.evaluate()
        if not math.isfinite(score):
            state.outcome = "diverged"
            return self._checkpoints.commit()
        state.step = point["step"]
        if all(score < earlier["bits_per_byte"] for earlier in state.curve):
            state.best_step = state.step
            state.probe_nats = self._model.compute_token_nll([self.job.reference_ids], [1])[0].tolist()
            self._checkpoints.save_best()
        state.curve.append(point | {"bits_per_byte": score})
        if state.step == self._step_count:
            state.outcome = "complete"
        elif state.evaluations_since_best >= self.job.config.patience:
            state.outcome = "stopped early"
        elif state.step:
            self._checkpoints.save_resumable()
        self._checkpoints.commit()
