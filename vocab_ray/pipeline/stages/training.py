"""The training stage: validating the architecture, running one round, and reporting its metrics."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from vocab_ray.cluster.executor import Executor
from vocab_ray.cluster.train import WorkerGroup
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import create_progress_bar, log_progress
from vocab_ray.results import CurvePoint, TrainingMetrics
from vocab_ray.train.checkpoint import TrainingState, concatenate_curves
from vocab_ray.train.job import TrainingJob
from vocab_ray.train.memory import format_memory_plan
from vocab_ray.train.parallelize import get_rank
from vocab_ray.train.trainer import run_training_job


def _train_and_report(job: TrainingJob, report: Callable[[int | TrainingState], object]) -> None:
    run_training_job(job, on_evaluation=lambda state: get_rank() == 0 and report(state), on_step=report)


def run_training_round(
    executor: Executor,
    job: TrainingJob,
    base_bits_per_byte: float | None,
    on_evaluation: Callable[[TrainingState], None],
) -> None:
    """Train `job` and log its progress. Without `base_bits_per_byte`, progress is relative to step 0."""
    config, total_tokens = job.config, job.token_count
    resumed_tokens = TrainingState.load(job.output_directory).step * config.batch_tokens
    log_progress(f"Training on {total_tokens:,} tokens" + f", resuming after {resumed_tokens:,}" * bool(resumed_tokens))
    if config.device == "cuda" or config.gradient_checkpointing or config.zero_stage or config.four_bit:
        log_progress(f"Using {format_memory_plan(config)}")
    logged_fast_paths: set[str] = set()

    def handle_report(report: int | TrainingState) -> None:
        if isinstance(report, int):
            bar.update(report * config.batch_tokens - bar.n)
            return
        for name, rejection in report.fast_paths.items():
            if name not in logged_fast_paths:
                logged_fast_paths.add(name)
                log_progress(f"Not using {name}: {rejection}" if rejection else f"Using {name}")
        if report.curve:
            tokens, seconds, score = (report.curve[-1][key] for key in ("tokens", "seconds", "bits_per_byte"))
            ratio = score / (base_bits_per_byte or report.curve[0]["bits_per_byte"])
            remaining = bar.format_interval(seconds * (total_tokens / tokens - 1)) if 0 < tokens < total_tokens else ""
            suffix = remaining and f"; about {remaining} left"
            log_progress(f"After {tokens:,} tokens: {ratio:.3f} of the base model's bits per byte{suffix}")
            on_evaluation(report)

    group = WorkerGroup(
        size=config.workers,
        use_gpu=config.device == "cuda",
        storage_directory=job.output_directory.with_name("ray"),
        needs_process_group=config.zero_stage > 0,
    )
    with create_progress_bar("Training", total_tokens, "tok", initial=resumed_tokens, smoothing=0.05) as bar:
        executor.train(partial(_train_and_report, job), group, handle_report)
    if TrainingState.load(job.output_directory).outcome == "diverged":
        raise VocabRayError(
            "Training stopped because the loss is no longer a finite number; "
            "lower --learning-rate and --row-learning-rate, or use --precision float32."
        )


def build_training_metrics(
    rounds: Sequence[TrainingState], calibration_tokens: int, base_bits_per_byte: float
) -> TrainingMetrics:
    curve = concatenate_curves(rounds)
    return {
        "tokens": curve[-1]["tokens"] + calibration_tokens,
        "seconds": curve[-1]["seconds"],
        "calibration_tokens": calibration_tokens,
        # What the exported checkpoint was trained on. Each round starts from the best checkpoint of the one before.
        "best_tokens": sum(
            point["tokens"] for state in rounds for point in state.curve if point["step"] == state.best_step
        ),
        "stopped_early": rounds[-1].outcome == "stopped early",
        "base_bits_per_byte": base_bits_per_byte,
        "curve": cast(list[CurvePoint], curve),
    }
