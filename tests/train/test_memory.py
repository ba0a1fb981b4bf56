"""Fitting a model into the memory that there is."""

import pytest
import torch
from transformers import LlamaConfig

import vocab_ray
from tests.support.training_jobs import TINY_RUN
from vocab_ray.model import placement
from vocab_ray.model.checks import ReferenceOutput, compute_reference_nll
from vocab_ray.model.loading import load_model, load_model_on_device
from vocab_ray.train.config import resolve_train_config
from vocab_ray.train.memory import ModelShape, estimate_training_bytes, fit_train_config
from vocab_ray.train.settings import TrainSettings

SIZES = {"8B": (4096, 14_336, 32, 32), "70B": (8192, 28_672, 80, 64)}


@pytest.mark.parametrize(
    ("size", "worker_count", "gigabytes", "options", "expected"),
    [
        ("8B", 1, 80, {}, (2, False, 0, False)),
        ("8B", 1, 40, {}, (1, False, 0, False)),
        ("8B", 1, 25, {}, (1, True, 0, False)),
        ("8B", 1, 16, {}, (1, True, 0, True)),
        ("8B", 2, 25, {"zero_stage": 1}, (1, True, 1, False)),
        ("70B", 8, 80, {}, (2, True, 3, False)),
        ("70B", 1, 80, {}, (2, True, 0, True)),
    ],
)
def test_the_plan_is_the_fastest_that_fits(size, worker_count, gigabytes, options, expected):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    model_config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8, **dict(zip(names, SIZES[size], strict=True)))
    hardware = {"device": "cuda", "precision": "bfloat16", "worker_count": worker_count}
    settings, shape = (
        TrainSettings(training="distill", batch_tokens=2**15, **options),
        ModelShape.from_config(model_config),
    )
    config = resolve_train_config(settings, model_config, train_tokens=10**8, **hardware)
    config = fit_train_config(config, settings, shape, 10_000, gigabytes * 10**9)
    assert (config.micro_batch_size, config.gradient_checkpointing, config.zero_stage, config.four_bit) == expected
    assert estimate_training_bytes(shape, config, 10_000) < gigabytes * 10**9


def test_four_bit_training_is_scored_and_exported_with_the_original_weights(models, corpus, tmp_path):
    options = TINY_RUN | {"four_bit": True, "train_tokens": 4096, "training": "next-token"}
    metrics = vocab_ray.adapt(models["qwen2"], corpus, tmp_path / "run", **options)
    assert metrics["settings"]["four_bit"]
    assert metrics["training"]["best_tokens"] > 0
    reference = ReferenceOutput.load(tmp_path / "run/model")
    nats = compute_reference_nll(load_model(tmp_path / "run/model"), reference.ids)
    assert nats == pytest.approx(reference.nats, abs=1e-4)


def test_a_model_larger_than_memory_runs_from_disk_with_the_same_results(models, corpus, tmp_path, monkeypatch):
    options = TINY_RUN | {"train_tokens": 2560, "acceptance_documents": 2}
    expected = vocab_ray.adapt(models["llama"], corpus, tmp_path / "resident", **options)
    monkeypatch.setattr(placement, "get_device_bytes", lambda device: 1)
    assert any(parameter.is_meta for parameter in load_model_on_device(models["llama"]).parameters())
    actual = vocab_ray.adapt(models["llama"], corpus, tmp_path / "streamed", **options)
    assert actual["acceptance"]["measures"]["copying"]["adapted"] == pytest.approx(
        expected["acceptance"]["measures"]["copying"]["adapted"], rel=1e-4
    )


@pytest.mark.parametrize("is_mapped", [False, True])
def test_copying_a_tensor_leaves_its_values(tmp_path, is_mapped):
    expected = torch.arange(2**19, dtype=torch.float32)
    expected.numpy().tofile(tmp_path / "values")
    mapped = torch.from_file(str(tmp_path / "values"), shared=False, size=len(expected))
    tensor = mapped if is_mapped else torch.frombuffer(bytearray(expected.numpy()), dtype=torch.float32)
    assert torch.equal(placement.copy_mapped_tensor(tensor, "cpu"), expected)
    assert torch.equal(tensor, expected)
