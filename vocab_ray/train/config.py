"""The resolved training configuration for one model, corpus and set of devices."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from vocab_ray.errors import VocabRayError
from vocab_ray.model.loading import get_hidden_size, get_position_limit
from vocab_ray.storage.model_files import T5_CONTEXT_LENGTH
from vocab_ray.train.settings import TrainSettings

_MAX_DEFAULT_TRAIN_TOKENS = {"cpu": 500_000, "cuda": 100_000_000}
_EVAL_TOKENS = {"cpu": 32_000, "cuda": 400_000}
_MAX_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
_MAX_DEFAULT_CONTEXT, _MAX_PASSAGE_TOKENS = 2048, 1016
# The run that the defaults were tuned on; others scale from it.
_TUNED_TOKENS, _TUNED_BATCH_TOKENS, _TUNED_HIDDEN_SIZE = 160_000, 512, 576
_TUNED_LR, _TUNED_ROW_LR = {"muon": 1.4e-3, "adamw": 6e-4}, 0.05
_DISTILLATION_LR_FACTORS = (1.5, 0.5)  # of the adapters and of the rows
_PAPER_LR = 2e-5
_DEFAULT_PATIENCE, MAX_EVALUATION_COUNT = 4, 25
# The number of training tokens that one new embedding row needs.
TRAIN_TOKENS_PER_ROW = 160


@dataclass(frozen=True)
class TrainConfig:
    tokens: int
    is_paper: bool
    lora_rank: int
    lora_scale: float
    optimizer: str
    learning_rate: float
    row_learning_rate: float
    context: int
    rows_per_step: int
    rehearsal: float
    eval_tokens: int
    passage_tokens: int
    patience: int
    seed: int
    device: str
    precision: str
    workers: int
    zero_stage: int
    gradient_checkpointing: bool
    float8: bool = False
    is_distilled: bool = False
    is_read_only: bool = False
    four_bit: bool = False
    max_micro_batch: int | None = None  # in sequences

    @property
    def batch_tokens(self) -> int:
        return self.context * self.rows_per_step

    @property
    def micro_batch_size(self) -> int:
        """The number of sequences in one forward pass."""
        worker_batch_size = self.rows_per_step // self.workers
        max_size = self.max_micro_batch or max(_MAX_MICRO_BATCH_TOKENS[self.device] // self.context, 1)
        return max(count for count in range(1, max_size + 1) if worker_batch_size % count == 0)


def get_max_context_length(config: Any) -> int:
    return T5_CONTEXT_LENGTH if config.is_encoder_decoder else get_position_limit(config)


def get_default_train_tokens(corpus_tokens: int, device: str) -> int:
    return min(corpus_tokens, _MAX_DEFAULT_TRAIN_TOKENS[device])


def validate_train_settings(settings: TrainSettings, config: Any) -> None:
    if settings.zero_stage and not find_spec("deepspeed"):
        raise VocabRayError('--zero-stage needs DeepSpeed; install it with `pip install ".[deepspeed]"`.')
    if settings.four_bit and (settings.float8 or settings.zero_stage == 3):
        raise VocabRayError("--four-bit is incompatible with --float8 and with --zero-stage 3.")
    if settings.float8 and settings.zero_stage == 3:
        raise VocabRayError("--float8 keeps unsharded weights, so it is incompatible with --zero-stage 3.")
    limit = get_max_context_length(config)
    if settings.context and settings.context > limit:
        raise VocabRayError(f"--context is {settings.context:,}, but the model attends to {limit:,} tokens at most.")


def resolve_train_config(
    settings: TrainSettings, config: Any, *, train_tokens: int, device: str, precision: str, worker_count: int
) -> TrainConfig:
    if settings.float8 and (device != "cuda" or precision != "bfloat16" or config.is_encoder_decoder):
        raise VocabRayError(
            f"--float8 requires a causal model in bfloat16 on a GPU; this run uses {precision} on {device}."
        )
    length_ratio = max(train_tokens / _TUNED_TOKENS, 1)
    target_batch_tokens = settings.batch_tokens or _TUNED_BATCH_TOKENS * 2 ** round(math.log2(length_ratio) / 2)
    is_distilled = settings.training == "distill"
    # A distillation example holds a prompt and its answer, so it needs a longer sequence.
    context = settings.context or min(
        max(target_batch_tokens // (1 if is_distilled else 2), 16), _MAX_DEFAULT_CONTEXT, get_max_context_length(config)
    )
    is_paper = settings.training == "paper"
    optimizer = settings.optimizer or ("adamw" if is_paper else "muon")
    lr_factor, row_lr_factor = _DISTILLATION_LR_FACTORS if is_distilled else (1, 1)
    # Longer runs and wider models need lower learning rates.
    lr = (
        _TUNED_LR[optimizer]
        * (_TUNED_HIDDEN_SIZE / max(get_hidden_size(config), _TUNED_HIDDEN_SIZE)) ** 0.5
        / length_ratio**0.125
    )
    return TrainConfig(
        tokens=train_tokens,
        is_paper=is_paper,
        lora_rank=settings.lora_rank,
        lora_scale=(settings.lora_alpha or 2 * settings.lora_rank) / settings.lora_rank,
        optimizer=optimizer,
        learning_rate=settings.learning_rate or (_PAPER_LR if is_paper else lr_factor * lr),
        row_learning_rate=settings.row_learning_rate or row_lr_factor * _TUNED_ROW_LR / length_ratio**0.25,
        context=context,
        rows_per_step=worker_count * max(round(target_batch_tokens / context / worker_count), 1),
        rehearsal=(0 if is_paper else 0.05) if settings.rehearsal is None else settings.rehearsal,
        # Span corruption scores only a small part of a text.
        eval_tokens=settings.eval_tokens or _EVAL_TOKENS[device] * (3 if config.is_encoder_decoder else 1),
        # Replacing tokens that are in use can lengthen a passage, which must still fit in the context.
        passage_tokens=min(_MAX_PASSAGE_TOKENS, get_max_context_length(config) * 3 // 4),
        # Distillation does not overfit, and much of its gain comes as the learning rate decays.
        patience=settings.patience or (MAX_EVALUATION_COUNT if is_distilled else _DEFAULT_PATIENCE),
        seed=settings.seed,
        device=device,
        precision=precision,
        workers=worker_count,
        zero_stage=settings.zero_stage or 0,
        gradient_checkpointing=bool(settings.gradient_checkpointing),
        four_bit=bool(settings.four_bit),
        float8=settings.float8,
        is_distilled=is_distilled,
        is_read_only=is_distilled and settings.new_tokens != "write",
    )
