"""Peak memory above the idle process, of one CPU worker and of each of several under ZeRO-3. Linux only.

It covers the load, two training steps, validation, checkpoints and the export, of a random float32 model of 2 GB:

    python -m benchmarks.training_memory
"""

import argparse
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from tests.support.tiny_models import GENERAL_TEXT, build_tokenizer
from tests.support.training_jobs import make_job
from vocab_ray.data.pairs import write_pairs
from vocab_ray.model.export import export_model
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.job import TrainingJob
from vocab_ray.train.memory import ModelShape, estimate_training_bytes
from vocab_ray.train.trainer import run_training_job

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 30, "num_attention_heads": 16}
OPTIONS = {"budget": 0, "train_tokens": 128, "batch_tokens": 64, "context": 16, "eval_tokens": 100, "rehearsal": 0}


def read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def run_worker(rank: int, job: TrainingJob) -> None:
    config, directory = job.config, job.output_directory
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(config.workers), GLOO_SOCKET_IFNAME="lo")
    if config.zero_stage:
        import deepspeed  # noqa: F401

        store = dist.FileStore(f"{directory}-store", config.workers)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=config.workers)
    shape = ModelShape.from_config(transformers.AutoConfig.from_pretrained(job.model_files.directory))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle_bytes = read_status_bytes("VmRSS")
    run_training_job(job)
    if rank == 0:
        trained = load_file(TrainingState.load(directory).get_best_weights_path(directory))
        (directory / "model").mkdir()
        export_model(job.model_files, job.edit, trained, job.row_ids, config.lora_scale, directory / "model")
    peak, estimate = read_status_bytes("VmHWM") - idle_bytes, estimate_training_bytes(shape, config, len(job.row_ids))
    print(f"| {config.workers} | {config.zero_stage} | {rank} | {peak / 1e9:.2f} | {estimate / 1e9:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    worker_count = parser.parse_args().workers
    with tempfile.TemporaryDirectory() as name:
        (base := (directory := Path(name)) / "base").mkdir()
        config = transformers.LlamaConfig(vocab_size=build_tokenizer("llama", base).get_vocab_size(), **SIZES)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
        write_pairs([{"text": text} for text in GENERAL_TEXT], directory / "corpus.parquet")
        job = make_job(base, directory / "corpus.parquet", directory, **OPTIONS)
        print("| Workers | ZeRO stage | Rank | Peak GB | Estimated GB |\n|---|---|---|---|---|", flush=True)
        for count, stage in (1, 0), (worker_count, 3):
            train_config = replace(job.config, workers=count, zero_stage=stage)
            variant = replace(job, config=train_config, output_directory=directory / f"zero-{stage}")
            torch.multiprocessing.spawn(run_worker, (variant,), count)


if __name__ == "__main__":
    main()
