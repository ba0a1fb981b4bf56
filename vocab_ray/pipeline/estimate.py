"""`--dry-run`: approximate time, memory and disk, from the model's shape and without its weights."""

import shutil
import time
from pathlib import Path
from typing import Any

import torch

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus
from vocab_ray.pipeline.acceptance import estimate_forward_tokens, get_passage_count, load_acceptance_pairs
from vocab_ray.pipeline.config import AdaptConfig, AdaptInputs, resolve_adapt_config
from vocab_ray.pipeline.continuation import find_continuation
from vocab_ray.pipeline.stages.corpus import read_corpus
from vocab_ray.pipeline.training_inputs import get_answer_tokens, get_sampled_tokens
from vocab_ray.results import AdaptEstimate, ResourceEstimate
from vocab_ray.storage.stage_cache import StageCache
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.train.config import TrainConfig
from vocab_ray.train.memory import ModelShape, count_trainable_bytes, estimate_training_bytes

_FLOPS_PER_PARAMETER = 2  # for each token of a forward pass
# The costs of a token, in forward passes.
_STEP_COST, _TEACHER_COST, _RECOMPUTATION_COST = 2.4, 1.1, 1.0
_ANSWER_COST = 2.0  # of a token in a prompt that the base answers, or in that answer
_SAMPLING_COST = 8.0
_UTILIZATION = {"cpu": 0.82, "cuda": 0.6}  # the fraction of a matrix product's speed that a model reaches
_FIXED_SECONDS = 60
# Beside the training tensors: the libraries and what earlier stages leave in the heap, or the CUDA context.
_FIXED_MEMORY_BYTES = {"cpu": 1.8e9, "cuda": 0.8e9}
_H100_FLOPS = 7e14
# A GPU waits on kernel launches in decoding, and in the steps of a small model. Both are for each block.
_GPU_CHECK_SECONDS, _GPU_MICRO_BATCH_SECONDS = 1e-6, 3e-3


def estimate_adapt_run(inputs: AdaptInputs, executor: Executor) -> AdaptEstimate:
    inputs, pairs = load_acceptance_pairs(inputs)
    if continuation := find_continuation(inputs, StageCache(inputs.output_directory)):
        inputs = continuation.apply_settings(inputs)
    with create_temporary_directory() as directory:
        corpus = read_corpus(inputs.sources, inputs.corpus_settings, directory, inputs.decontamination_texts)
        config = resolve_adapt_config(inputs, corpus, executor)
    return estimate_resolved_run(inputs, config, corpus, len(pairs))


def estimate_resolved_run(inputs: AdaptInputs, config: AdaptConfig, corpus: Corpus, pair_count: int) -> AdaptEstimate:
    settings, total_tokens = config.to_settings(), config.training.tokens + sum(config.train_more)
    passage_count = get_passage_count(inputs, config.training)
    check_tokens = estimate_forward_tokens(passage_count, pair_count, is_chat=inputs.tokenizer.is_chat)
    return {
        "dry_run": True,
        "documents": corpus.documents,
        "budget": settings["budget"],
        "train_tokens": settings["train_tokens"],
        "train_more": settings["train_more"],
        "acceptance_documents": passage_count,
        "workers": settings["workers"],
        "device": settings["device"],
        "precision": settings["precision"],
        **estimate_resources(
            inputs.model_config, config, total_tokens, check_tokens, corpus.size, inputs.output_directory
        ),
    }


def estimate_resources(
    model_config: Any,
    config: AdaptConfig,
    token_count: int,
    check_tokens: int,
    corpus_bytes: int,
    output_directory: Path,
) -> ResourceEstimate:
    shape, row_count = ModelShape.from_config(model_config), config.vocabulary.budget or 0
    trainable_bytes = count_trainable_bytes(shape, config.training, row_count)
    tensor_bytes = estimate_training_bytes(shape, config.training, row_count)
    checkpoint_bytes = shape.parameter_count * getattr(model_config.dtype, "itemsize", 4)
    existing_directory = next(path for path in (output_directory, *output_directory.parents) if path.exists())
    return {
        "seconds": round(_estimate_seconds(shape, config.training, token_count, check_tokens)),
        "memory_bytes": round(_FIXED_MEMORY_BYTES[config.training.device] + tensor_bytes),
        # The base and the export, two checkpoints with optimizer state, the corpus and its token ids.
        "disk_bytes": round(2 * checkpoint_bytes + 2 * trainable_bytes + corpus_bytes + 4 * token_count),
        "free_disk_bytes": shutil.disk_usage(existing_directory).free,
    }


def _estimate_seconds(shape: ModelShape, config: TrainConfig, token_count: int, check_tokens: int) -> float:
    is_gpu = config.device == "cuda"
    flops = _UTILIZATION[config.device] * _measure_flops(config)
    token_seconds = _FLOPS_PER_PARAMETER * shape.active_parameter_count / flops
    step_cost = _STEP_COST + _TEACHER_COST * config.is_distilled + _RECOMPUTATION_COST * config.gradient_checkpointing
    launch_seconds = shape.block_count * _GPU_MICRO_BATCH_SECONDS / (config.micro_batch_size * config.context) * is_gpu
    training_seconds = token_count * max(step_cost * token_seconds, launch_seconds) / (config.workers if is_gpu else 1)
    # The other stages run on one worker: both models score the test text, and evaluations add about as much again.
    other_tokens: float = check_tokens + 4 * config.eval_tokens
    other_tokens += _SAMPLING_COST * (config.eval_tokens / 8 + get_sampled_tokens(config))
    other_tokens += _ANSWER_COST * get_answer_tokens(config, token_count) * config.is_distilled
    other_seconds = other_tokens * max(token_seconds, shape.block_count * _GPU_CHECK_SECONDS * is_gpu)
    return _FIXED_SECONDS + training_seconds + other_seconds


def _measure_flops(config: TrainConfig) -> float:
    if config.device == "cuda" and not torch.cuda.is_available():
        return _H100_FLOPS  # the GPUs are on other nodes
    size = 8192 if config.device == "cuda" else 1024
    matrix = torch.randn(size, size, device=config.device).to(getattr(torch, config.precision))
    durations: list[float] = []
    while len(durations) < 10 and sum(durations) < 1:  # emulated bfloat16 takes seconds for one product
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)
