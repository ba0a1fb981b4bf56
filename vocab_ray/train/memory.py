"""A worker's memory from the model's shape, and the fastest settings under which training fits a device."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch

from vocab_ray.model.loading import get_hidden_size, get_model_class
from vocab_ray.model.placement import list_blocks
from vocab_ray.train.config import TrainConfig
from vocab_ray.train.lm_head import get_chunk_size
from vocab_ray.train.settings import TrainerSettings

_USABLE_FRACTION = 0.92  # the CUDA context and fragmentation take the rest
_FOUR_BIT_BYTES = 0.5 + 4 / 64  # with a float32 scale for each 64 weights
_ADAPTER_BYTES = 16  # float32 weight, gradient and optimizer state
_ROW_BYTES = 44  # those, the initial value, its three parts, the computed row and its gradient
_LOGIT_BYTES = {False: 8, True: 22}  # for each logit of a chunk, by whether there is a teacher
_ACTIVATION_RATIO = 1.25  # of stored activations to the input and output widths of the linear layers


@dataclass(frozen=True)
class ModelShape:
    parameter_count: int
    active_parameter_count: int  # that a token is multiplied by
    linear_parameter_count: int  # in the blocks' linear layers, which can be quantized
    adapted_width: int  # the input and output widths of those layers, summed
    activation_width: int  # that, and the widths of a token's experts
    block_count: int
    hidden_size: int
    vocabulary_size: int
    is_tied: bool

    @classmethod
    def from_config(cls, config: Any) -> "ModelShape":
        with torch.device("meta"):
            model = get_model_class(config).from_config(config)
        blocks = list_blocks(model if config.is_encoder_decoder else model.get_decoder())
        weights = [parameter for block in blocks.values() for parameter in block.parameters()]
        matrices, experts = ([weight for weight in weights if weight.ndim == ndim] for ndim in (2, 3))
        expert_count = getattr(config.get_text_config(), "num_experts_per_tok", None) or 1
        linear_count, adapted_width = sum(m.numel() for m in matrices), sum(sum(m.shape) for m in matrices)
        embedding = model.get_input_embeddings().weight
        return cls(
            parameter_count=model.num_parameters(),
            active_parameter_count=linear_count + expert_count * sum(e[0].numel() for e in experts) + embedding.numel(),
            linear_parameter_count=linear_count,
            adapted_width=adapted_width,
            activation_width=adapted_width + expert_count * sum(sum(e.shape[1:]) for e in experts),
            block_count=max(len(blocks), 1),
            hidden_size=get_hidden_size(config),
            vocabulary_size=len(embedding),
            is_tied=getattr(model.get_output_embeddings(), "weight", None) is embedding,
        )


def count_trainable_bytes(shape: ModelShape, config: TrainConfig, row_count: int) -> int:
    matrix_count = 1 if config.is_read_only or shape.is_tied else 2
    row_bytes = shape.vocabulary_size * _ADAPTER_BYTES if config.is_paper else row_count * _ROW_BYTES
    return _ADAPTER_BYTES * config.lora_rank * shape.adapted_width + matrix_count * shape.hidden_size * row_bytes


def estimate_training_bytes(shape: ModelShape, config: TrainConfig, row_count: int) -> int:
    """Return the peak of one worker's tensors."""
    item_size, token_count = getattr(torch, config.precision).itemsize, config.micro_batch_size * config.context
    matrix_bytes = shape.vocabulary_size * shape.hidden_size * item_size
    weight_bytes = shape.parameter_count * item_size + matrix_bytes * (shape.is_tied and config.is_read_only)
    weight_bytes += shape.linear_parameter_count * (2 * config.float8 + (_FOUR_BIT_BYTES - item_size) * config.four_bit)
    if config.zero_stage == 3:  # its shard, and the gathered output matrix and blocks
        weight_bytes = weight_bytes / config.workers + matrix_bytes + 2 * weight_bytes / shape.block_count
    width = _ACTIVATION_RATIO * shape.activation_width
    if config.gradient_checkpointing:
        width = shape.block_count * shape.hidden_size + 2 * width / shape.block_count
    chunk_size = min(get_chunk_size(config.device, token_count), token_count)
    logit_bytes = chunk_size * (shape.vocabulary_size + row_count) * _LOGIT_BYTES[config.is_distilled]
    trainable_bytes = count_trainable_bytes(shape, config, row_count)
    return round(weight_bytes + trainable_bytes + width * token_count * item_size + logit_bytes)


def fit_train_config(
    config: TrainConfig, settings: TrainerSettings, shape: ModelShape, row_count: int, device_bytes: int
) -> TrainConfig:
    """Set what `settings` leaves open to the first combination that fits `device_bytes`, or else to the smallest.

    Quantization is the last resort, because it alone changes the result.
    """
    can_quantize = not config.float8 and shape.linear_parameter_count > 0
    can_shard = config.workers > 1 and not config.float8 and find_spec("deepspeed") is not None
    options: list[Any] = [
        [False, True][: 1 + can_quantize] if settings.four_bit is None else [settings.four_bit],
        [0, 3][: 1 + can_shard] if settings.zero_stage is None else [settings.zero_stage],
        [False, True] if settings.gradient_checkpointing is None else [settings.gradient_checkpointing],
        range(config.micro_batch_size, 0, -1),
    ]
    candidates = [
        replace(config, four_bit=four_bit, zero_stage=stage, gradient_checkpointing=recompute, max_micro_batch=size)
        for four_bit, stage, recompute, size in product(*options)
        if not (four_bit and stage == 3)
    ]
    capacity = _USABLE_FRACTION * device_bytes / (config.workers if config.device == "cpu" else 1)
    return min(candidates, key=lambda candidate: max(estimate_training_bytes(shape, candidate, row_count), capacity))


def format_memory_plan(config: TrainConfig) -> str:
    choices = {
        f"micro-batches of {config.micro_batch_size * config.context:,} tokens": True,
        "gradient checkpointing": config.gradient_checkpointing,
        f"ZeRO stage {config.zero_stage}": config.zero_stage,
        "4-bit frozen weights": config.four_bit,
    }
    return ", ".join(choice for choice, is_used in choices.items() if is_used)
