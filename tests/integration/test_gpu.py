"""The GPU paths against the CPU's. `make test-gpu` runs these; they need neither Ray nor a download."""

import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

import vocab_ray
from tests.support.tiny_models import FAMILIES
from tests.support.training_jobs import TINY_RUN, make_job
from vocab_ray.generation.decoding import DecodingRequest, decode_requests
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.model.loading import load_model, load_model_on_device
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.train import fast_paths
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.embeddings import DenseEmbeddings
from vocab_ray.train.fast_paths import COMPILED_BLOCKS, FLOAT8, VARLEN_ATTENTION, enable_fast_paths
from vocab_ray.train.loss import compute_cross_entropy
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.optimizers import build_optimizers
from vocab_ray.train.packing import Batch
from vocab_ray.train.parallelize import DataParallelBackend, accumulate_gradients
from vocab_ray.train.trainer import run_training_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")
REQUIRES_BITSANDBYTES = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="requires bitsandbytes")
ALL_FAST_PATHS = [VARLEN_ATTENTION, COMPILED_BLOCKS, FLOAT8]


@pytest.fixture(autouse=True)
def isolate_test(monkeypatch):
    torch.compiler.reset()
    # GPU images lack MLflow, which other tests cover.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unused")
    for name in ("mlflow", "mlflow.entities"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock(__spec__=ModuleSpec(name, None)))


def build_trainable_model(model_directory, device, dtype):
    torch.manual_seed(0)
    model = load_model(model_directory, dtype).to(device)
    rows = {"input": DenseEmbeddings(model.get_input_embeddings().weight[[5, 7]])}
    adapted = AdaptedModel(model, [5, 7], rows).add_adapters(16, 2.0)
    for name, parameter in adapted.get_trainable_parameters().items():
        if name.endswith("up"):
            parameter.data.copy_(0.02 * torch.randn(parameter.shape))
    return adapted


def build_random_batch(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(1, 1000, (2, 201))
    return Batch.from_packed_rows(np.where(rng.random(rows.shape) < 0.02, ~rows, rows))


def get_gradient(adapted):
    return torch.cat([parameter.grad.flatten().cpu() for parameter in adapted.get_trainable_parameters().values()])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("path_count", "tolerance"), [(0, 0.05), (1, 0.05), (2, 0.05), (3, 0.3)])
def test_fast_paths_match_float32_on_a_cpu(models, family, path_count, tolerance):
    reference = build_trainable_model(models[family], "cpu", torch.float32)
    adapted, names = build_trainable_model(models[family], "cuda", torch.bfloat16), ALL_FAST_PATHS[:path_count]
    assert enable_fast_paths(adapted, compute_cross_entropy, names, build_random_batch(0)) == dict.fromkeys(names)
    expected_loss, loss = (
        accumulate_gradients(each, compute_cross_entropy, [build_random_batch(1)], 400) for each in (reference, adapted)
    )
    assert float(loss) == pytest.approx(float(expected_loss), rel=0.005)
    expected = get_gradient(reference)
    assert (get_gradient(adapted) - expected).norm() / expected.norm() < tolerance


def test_steps_neither_synchronize_nor_recompile(models):
    adapted = build_trainable_model(models["llama"], "cuda", torch.bfloat16)
    enable_fast_paths(adapted, compute_cross_entropy, ALL_FAST_PATHS[:2], build_random_batch(0))
    engine = DataParallelBackend(adapted, build_optimizers(adapted, "muon", 1e-2, 1e-2))
    batches = [build_random_batch(seed) for seed in range(8)]
    first_loss = engine.step(compute_cross_entropy, batches, 3200)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            last_loss = [engine.step(compute_cross_entropy, batches, 3200) for _ in range(3)][-1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last_loss < first_loss


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"precision": "bfloat16"}),
        ("llama", {"precision": "bfloat16", "new_tokens": "write"}),
        ("qwen2", {"precision": "bfloat16", "float8": True}),
        ("mistral", {"precision": "bfloat16", "training": "paper", "gradient_checkpointing": True}),
        pytest.param("llama", {"precision": "bfloat16", "four_bit": True}, marks=REQUIRES_BITSANDBYTES),
        ("gpt2", {}),
        ("t5", {}),
    ],
)
def test_adapt_exports_a_verified_model(models, t5s, corpus, tmp_path, monkeypatch, family, options):
    monkeypatch.setattr(fast_paths, "_MIN_TOKENS_TO_COMPILE", 0)
    base = (models | t5s)[family]
    metrics = vocab_ray.adapt(base, corpus, tmp_path / "run", **TINY_RUN | options)
    assert metrics["settings"]["device"] == "cuda"
    assert metrics["training"]["tokens"] == TINY_RUN["train_tokens"]
    state = TrainingState.load(next(tmp_path.glob("run/stages/training-*/")))
    path_count = 3 if "float8" in options else 2 if options else 0
    assert state.fast_paths == dict.fromkeys(ALL_FAST_PATHS[:path_count])
    assert vocab_ray.verify(tmp_path / "run/model", base=base)["passed"]


def test_every_zero_stage_matches_the_plain_engine(models, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(fast_paths, "_MIN_TOKENS_TO_COMPILE", 0)
    job = make_job(models["llama"], corpus, tmp_path, precision="bfloat16")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    curves = []
    try:
        for stage in range(4):
            run_training_job(
                stage_job := replace(
                    job, output_directory=tmp_path / str(stage), config=replace(job.config, zero_stage=stage)
                )
            )
            curves.append([point["bits_per_byte"] for point in TrainingState.load(stage_job.output_directory).curve])
    finally:
        dist.destroy_process_group()
    assert curves[0][-1] < curves[0][0]
    assert curves[1:] == [pytest.approx(curves[0], rel=0.005)] * 3


def test_finetune_then_summarize_matches_the_cpu(models, pairs, task, write_table, tmp_path):
    table = write_table(pairs)
    options = {"task": task, "precision": "bfloat16", "epochs": 3, "batch_pairs": 4}
    curve = vocab_ray.finetune(models["llama"], table, tmp_path / "run", **options)["training"]["curve"]
    assert curve[-1]["bits_per_byte"] < curve[0]["bits_per_byte"]
    vocab_ray.summarize(tmp_path / "run/model", table, tmp_path / "gpu.parquet", task=task)
    vocab_ray.summarize(tmp_path / "run/model", table, tmp_path / "cpu.parquet", task=task, gpus_per_replica=0)
    actual, expected = (pq.read_table(tmp_path / f"{name}.parquet")["prediction"] for name in ("gpu", "cpu"))
    assert actual == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_matches_the_cpu(models, documents, family):
    encoder = PromptEncoder(ModelFiles.from_directory(models[family]))
    prompts = [encoder.encode(text[: 20 + 7 * index]) for index, text in enumerate(documents[:12])]
    requests = [DecodingRequest(ids, max_bytes=5 + 3 * index) for index, ids in enumerate(prompts)]
    actual, expected = (
        decode_requests(load_model_on_device(models[family], device, "float32"), encoder, requests)
        for device in ("cuda", "cpu")
    )
    assert actual == expected
