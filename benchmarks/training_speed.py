"""Training tokens per second: our step beside stock Trainer with PEFT, on the same rows and in the default precision.

Uses random weights of a real model's shape, so it needs no download, Ray or DeepSpeed. On a GPU it also times each fast
path, and Trainer with Liger kernels if `liger-kernel` is installed. From the repository's root:

    python -m benchmarks.training_speed --shape llama-3.1-8b --json results.json
"""

import argparse
import gc
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

from vocab_ray.model.loading import select_default_precision
from vocab_ray.train.distillation import ReadingLoss
from vocab_ray.train.embeddings import FrozenEmbeddings, ReparameterizedEmbeddings
from vocab_ray.train.fast_paths import COMPILED_BLOCKS, FLOAT8, VARLEN_ATTENTION, enable_fast_paths
from vocab_ray.train.lm_head import get_chunk_size
from vocab_ray.train.loss import compute_cross_entropy
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.optimizers import build_optimizers
from vocab_ray.train.packing import Batch, Example, pack_examples
from vocab_ray.train.parallelize import DataParallelBackend
from vocab_ray.vocabulary.edit import ADDED, ChangedRow, VocabularyEdit


class Shape(NamedTuple):
    base_row_count: int
    new_row_count: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool
    context: int
    micro_batch_size: int


SHAPES = {
    "smollm2-135m": Shape(49_152, 1000, 576, 1536, 30, 9, 3, True, 256, 2),
    "llama-3.1-8b": Shape(128_256, 10_000, 4096, 14_336, 32, 32, 8, False, 2048, 2),
}
# Trainer would spread over all of a machine's GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = getattr(torch, select_default_precision(transformers.LlamaConfig(dtype=torch.bfloat16), DEVICE))
LORA_RANK, WARM_UP_STEPS, MEAN_DOCUMENT_TOKENS = 32, 2, 800


def read_clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def build_random_model(shape: Shape) -> Any:
    sizes = dict(zip(shape._fields[2:8], shape[2:8], strict=True))
    config = transformers.LlamaConfig(vocab_size=shape.base_row_count + shape.new_row_count, **sizes)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def build_adapted_model(shape: Shape, *, is_read_only: bool = False) -> AdaptedModel:
    row_count, width = shape.new_row_count, shape.hidden_size
    with torch.device(DEVICE):
        start = {"start": 0.02 * torch.randn(row_count, width), "parts": 0.02 * torch.randn(3, row_count, width)}
        start |= {"size": torch.tensor(0.02), "shares": torch.zeros(row_count)}
        scoring = {"lift": torch.zeros(width), "directions": torch.eye(width, 256), "damping": torch.zeros(256)}
    modules = {"input": ReparameterizedEmbeddings(**start, **scoring)}
    if is_read_only:
        modules = {"input": ReparameterizedEmbeddings(**start), "output": FrozenEmbeddings(start["start"].clone())}
    elif not shape.tie_word_embeddings:
        modules = {"input": ReparameterizedEmbeddings(**{name: value.clone() for name, value in start.items()})} | {
            "output": modules["input"]
        }
    new_ids = range(shape.base_row_count, shape.base_row_count + row_count)
    return AdaptedModel(build_random_model(shape), new_ids, modules).add_adapters(LORA_RANK, 2.0)


def build_distillation_inputs(shape: Shape, rows: torch.Tensor) -> tuple[ReadingLoss, torch.Tensor]:
    """Return the loss, and examples packed like `rows`. Prompts are 60% of their tokens, with 30% of tokens saved."""
    rng, base_count = np.random.default_rng(0), shape.base_row_count
    new_ids = range(base_count, base_count + shape.new_row_count)
    pieces = [tuple(rng.integers(base_count, size=rng.choice([2, 3, 4], p=[0.5, 0.3, 0.2])).tolist()) for _ in new_ids]
    edit_rows = tuple(ChangedRow(i, str(i), each, 1, None, ADDED) for i, each in zip(new_ids, pieces, strict=True))
    edit = VocabularyEdit(base_count, edit_rows, (), is_read_only=True)
    examples = []
    for length in rng.integers(16, 2 * MEAN_DOCUMENT_TOKENS, 256):
        is_answer = np.arange(length) >= 0.6 * length
        is_new = ~is_answer & (rng.random(length) < 0.25)
        ids = np.where(is_new, rng.choice(new_ids, length), rng.integers(base_count, size=length))
        examples.append(Example(ids.tolist(), is_answer.tolist()))
    sequences = pack_examples(examples, rows.shape[-1] - 1, rows[..., 0].numel())
    return ReadingLoss(edit, torch.full((shape.hidden_size,), 1 / shape.hidden_size)), torch.tensor(sequences).view(
        rows.shape
    )


def time_our_steps(
    shape: Shape,
    rows: torch.Tensor,
    fast_paths: Sequence[str] = (),
    *,
    gradient_checkpointing: bool = False,
    is_distilled: bool = False,
    micro_batch_size: int | None = None,
) -> list[float]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # as the product does
    model = build_adapted_model(shape, is_read_only=is_distilled)
    rows = rows.view(len(rows), -1, micro_batch_size or shape.micro_batch_size, rows.shape[-1])
    model.head.chunk_size = get_chunk_size(DEVICE, rows[0, 0, :, 1:].numel())
    if gradient_checkpointing:
        model.enable_gradient_checkpointing()
    if is_distilled:
        compute_loss, rows = build_distillation_inputs(shape, rows)
    else:
        is_document_start = torch.rand(rows.shape) < 1 / MEAN_DOCUMENT_TOKENS
        compute_loss, rows = compute_cross_entropy, torch.where(is_document_start, ~rows, rows)
    rejections = enable_fast_paths(model, compute_loss, fast_paths, Batch.from_packed_rows(rows[0, 0].numpy()))
    if any(rejections.values()):
        raise RuntimeError(f"A fast path was rejected: {rejections}")
    backend = DataParallelBackend(model, build_optimizers(model, "muon", 1e-4, 1e-3))
    times = [read_clock()]
    for step in rows:
        batches = [Batch.from_packed_rows(micro_batch.numpy()) for micro_batch in step]
        backend.step(compute_loss, batches, sum(len(batch.scored_indices) for batch in batches))
        times.append(read_clock())
    return times


def time_trainer_steps(shape: Shape, rows: torch.Tensor, *, use_liger: bool = False) -> list[float]:
    torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default
    ids = list(range(shape.base_row_count, shape.base_row_count + shape.new_row_count))
    matrices = {"embed_tokens": ids} if shape.tie_word_embeddings else {"embed_tokens": ids, "lm_head": ids}
    lora = peft.LoraConfig(
        r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", trainable_token_indices=matrices
    )
    times = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(read_clock())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=rows.shape[2],
            gradient_accumulation_steps=rows.shape[1],
            num_train_epochs=1,
            bf16=torch.bfloat16 == DTYPE,
            use_cpu=DEVICE == "cpu",
            use_liger_kernel=use_liger,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        data = [{"input_ids": row[:-1], "labels": row[:-1]} for row in rows.flatten(0, 2)]
        model = peft.get_peft_model(build_random_model(shape), lora)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return times


def list_contenders() -> dict[str, Callable[[Shape, torch.Tensor], list[float]]]:
    if DEVICE == "cpu":
        distillation = partial(time_our_steps, is_distilled=True)
        return {
            "vocab-ray": time_our_steps,
            "vocab-ray, distilling": distillation,
            "Trainer with PEFT": time_trainer_steps,
        }
    compiled = [VARLEN_ATTENTION, COMPILED_BLOCKS]
    contenders = {
        "vocab-ray": partial(time_our_steps, fast_paths=compiled),
        "vocab-ray, distilling": partial(time_our_steps, fast_paths=compiled, is_distilled=True),
        "vocab-ray --float8": partial(time_our_steps, fast_paths=[*compiled, FLOAT8]),
        "vocab-ray, distilling, as on a 24 GB GPU": partial(
            time_our_steps, fast_paths=compiled, is_distilled=True, gradient_checkpointing=True, micro_batch_size=1
        ),
        "vocab-ray, not compiled": partial(time_our_steps, fast_paths=[VARLEN_ATTENTION]),
        "Trainer with PEFT": time_trainer_steps,
    }
    if find_spec("liger_kernel"):  # last, because it patches transformers' classes
        contenders["Trainer with PEFT and Liger"] = partial(time_trainer_steps, use_liger=True)
    return contenders


def measure_contenders(shape_name: str, step_count: int, context: int | None = None) -> Iterator[dict[str, Any]]:
    """Print a row for each contender, and yield the results so far."""
    shape = SHAPES[shape_name]
    context, micro_batch_count = context or shape.context, 4 if DEVICE == "cuda" else 1
    torch.manual_seed(0)
    size = (WARM_UP_STEPS + step_count, micro_batch_count, shape.micro_batch_size, context + 1)
    rows = torch.randint(shape.base_row_count + shape.new_row_count, size)
    device_name = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    results: dict[str, Any] = {"device": device_name, "torch": torch.__version__, "shape": shape_name, "steps": {}}
    print(f"| {device_name} | Tokens per second (median step) | Peak GPU GB | Seconds to start |\n|---|---|---|---|")
    for name, time_steps in list_contenders().items():
        gc.collect()
        torch.compiler.reset()
        if DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        start_time, times = read_clock(), time_steps(shape, rows)
        step_seconds = statistics.median(end - start for start, end in pairwise(times[WARM_UP_STEPS:]))
        result = results["steps"][name] = {
            "tokens_per_second": round(rows[0, ..., 1:].numel() / step_seconds),
            "peak_gigabytes": round(torch.cuda.max_memory_reserved() / 1e9, 1) if DEVICE == "cuda" else None,
            "start_seconds": round(times[0] - start_time),
        }
        print("|", " | ".join(map(str, [name, *result.values()])), "|", flush=True)
        yield results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b" if DEVICE == "cuda" else "smollm2-135m")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--context", type=int, help="default: what `adapt` picks for this shape's usual run")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    for results in measure_contenders(options.shape, options.steps, options.context):
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
