"""Building the model that a job trains, one stage at a time."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from vocab_ray.model.loading import has_tied_embeddings, load_model
from vocab_ray.model.placement import copy_mapped_tensor, release_freed_memory
from vocab_ray.model.resizing import resize_embeddings
from vocab_ray.model.rows import EmbeddingInit
from vocab_ray.storage import remote
from vocab_ray.storage.files import read_json
from vocab_ray.train.distillation import ReadingLoss, WritingLoss
from vocab_ray.train.embeddings import DenseEmbeddings, FrozenEmbeddings, ReparameterizedEmbeddings
from vocab_ray.train.job import EMBEDDING_INIT_FILE, HIDDEN_VARIANCES_FILE, TrainingJob
from vocab_ray.train.lm_head import get_chunk_size
from vocab_ray.train.loss import Loss, compute_cross_entropy
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.probes import TRAITS_FILE, ArchitectureTraits, probe_architecture
from vocab_ray.train.zero import shard_parameters


@torch.random.fork_rng(devices=[])
def build_adapted_model(job: TrainingJob) -> AdaptedModel:
    """Build the model on weights that are mapped from their files, then place them one block at a time."""
    config, is_sharded = job.config, job.config.zero_stage == 3
    device = torch.empty(0, device=config.device).device
    if is_sharded and config.device == "cpu":
        release_freed_memory()
    directory, dtype = job.model_files.download(weights="safetensors").directory, getattr(torch, config.precision)
    model = load_model(directory, "auto" if is_sharded else dtype)  # a load in another dtype copies every weight
    traits = _load_traits(job, model) if is_sharded or config.four_bit else None
    resize_embeddings(model, job.edit)
    adapted_model = AdaptedModel(model, job.row_ids, _build_row_modules(model, job), device=device)
    torch.default_generator.manual_seed(config.seed)  # adapters are initialized on the CPU
    adapted_model.add_adapters(config.lora_rank, config.lora_scale)
    if job.initial_checkpoint:
        _load_trainable_parameters(adapted_model, job.initial_checkpoint)
    for adapter in adapted_model.get_adapters() if config.four_bit else ():
        adapter.quantize_weight(device)
    _place_frozen_weights(adapted_model, model, shard_dtype=dtype if is_sharded else None)
    adapted_model.set_traits(traits or probe_architecture(model))
    adapted_model.head.chunk_size = get_chunk_size(config.device, config.micro_batch_size * config.context)
    if is_sharded and adapted_model.decoder:
        adapted_model.decoder.max_padding_ratio = math.inf  # every worker must make the same number of calls
    if config.gradient_checkpointing:
        adapted_model.enable_gradient_checkpointing()
    return adapted_model


def _load_traits(job: TrainingJob, model: Any) -> ArchitectureTraits:
    """Prefer an earlier stage's probe, since running `model` reads every weight into this process."""
    if remote.exists(path := job.embedding_init_directory / TRAITS_FILE):
        return ArchitectureTraits(**read_json(remote.download_files(path)))
    return probe_architecture(model)


def _place_frozen_weights(adapted: AdaptedModel, model: Any, *, shard_dtype: torch.dtype | None) -> None:
    """Move the weights to the device. With `shard_dtype`, cast them and keep only this worker's shard."""
    placed: set[nn.Parameter] = set()
    for module in (*adapted.get_blocks(), adapted, model):
        weights = [weight for weight in module.parameters() if not weight.requires_grad and weight not in placed]
        for weight in weights:
            dtype = shard_dtype if weight.is_floating_point() else None
            weight.data = copy_mapped_tensor(weight.data, adapted.device, dtype)
        if shard_dtype and module is not model:  # ZeRO gathers only what `adapted` holds
            shard_parameters(weights, adapted.device, shard_dtype)
        placed.update(weights)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(adapted.device)


def _build_row_modules(model: Any, job: TrainingJob) -> dict[str, nn.Module]:
    initial_values: EmbeddingInit = defaultdict(dict)
    for key, value in load_file(remote.download_files(job.embedding_init_directory / EMBEDDING_INIT_FILE)).items():
        matrix_name, name = key.split("/")
        initial_values[matrix_name][name] = value
    if not job.config.is_paper:
        classes: dict[str, type[nn.Module]] = {"input": ReparameterizedEmbeddings}
        classes["output"] = FrozenEmbeddings if job.edit.is_read_only else ReparameterizedEmbeddings
        return {name: classes[name](**initial_values[name]) for name in sorted(initial_values)}
    modules = {"input": DenseEmbeddings(model.get_input_embeddings().weight)}
    if not has_tied_embeddings(model):
        modules["output"] = DenseEmbeddings(model.get_output_embeddings().weight)
    for name, values in initial_values.items():
        modules[name].plain.data[job.edit.ids] = values["start"].to(model.dtype).to(modules[name].plain)
    return dict(modules)


def _load_trainable_parameters(adapted_model: AdaptedModel, path: Path) -> None:
    stored = load_file(remote.download_files(path))
    for name, parameter in adapted_model.get_trainable_parameters().items():
        parameter.data.copy_(stored[name.removeprefix("body.")])


def build_loss(job: TrainingJob) -> Loss:
    if not job.config.is_distilled:
        return compute_cross_entropy
    variances = np.load(remote.download_files(job.embedding_init_directory / HIDDEN_VARIANCES_FILE))
    return (ReadingLoss if job.edit.is_read_only else WritingLoss)(job.edit, torch.from_numpy(variances))
