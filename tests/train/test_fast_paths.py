"""What a CPU can test of the GPU fast paths: graphs on the meta device, FP8 arithmetic, and the fallback."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig

from tests.support.tiny_models import FAMILIES
from vocab_ray import VocabRayError
from vocab_ray.model.loading import load_model
from vocab_ray.train import fast_paths
from vocab_ray.train.config import resolve_train_config
from vocab_ray.train.fast_paths import COMPILED_BLOCKS, FLOAT8, VARLEN_ATTENTION, enable_fast_paths, select_fast_paths
from vocab_ray.train.float8 import Float8Linear
from vocab_ray.train.loss import compute_cross_entropy
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.packing import Batch
from vocab_ray.train.settings import TrainSettings


def build_batch(document_count):
    rows = np.random.default_rng(0).integers(1, 1000, (1, 65))
    rows[0, 1 : 4 * document_count : 4][1:] ^= -1
    return Batch.from_packed_rows(rows)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_blocks_compile_to_one_graph_for_any_document_count(models, family):
    torch.compiler.reset()
    AdaptedModel(base := load_model(models[family], torch.bfloat16))  # the probes need values, and are cached
    model = AdaptedModel(base.to("meta")).add_adapters(4, 2.0)
    model.body.get_input_embeddings().requires_grad_()
    model.uses_varlen_attention, counter = True, CompileCounterWithBackend("aot_eager")
    for block in model.get_blocks():
        block.compile(backend=counter, fullgraph=True)
    for document_count in range(1, 12):
        model.compute_hidden_states(build_batch(document_count)).sum().backward()
    assert counter.frame_count == 1


def test_float8_product_and_gradient_stay_within_its_rounding_error():
    torch.manual_seed(0)
    # Row magnitudes span six orders, which one scale per tensor could not represent.
    weight = torch.randn(48, 64) * torch.logspace(-3, 3, 48)[:, None]
    inputs = (torch.randn(20, 64) * torch.logspace(-3, 3, 20)[:, None]).requires_grad_()
    actual, expected, grad = Float8Linear(weight)(inputs), inputs @ weight.T, torch.randn(20, 48)
    gradients = [torch.autograd.grad(output, inputs, grad)[0] for output in (actual, expected)]
    magnitudes = inputs.norm(dim=1)[:, None] * weight.norm(dim=1)
    assert ((actual - expected) / magnitudes).abs().max() < 0.03
    assert (gradients[0] - gradients[1]).norm() / gradients[1].norm() < 0.05


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda y: -y, "gradient cosine"), (lambda y: y.view(7, -1), "invalid for input")]
)
def test_a_faulty_fast_path_is_rejected_and_the_others_stay(models, monkeypatch, fault, reason):
    class FaultyLinear(Float8Linear):
        def forward(self, inputs):
            return fault(super().forward(inputs))

    model, names = AdaptedModel(load_model(models["llama"])).add_adapters(4, 2.0), [VARLEN_ATTENTION, FLOAT8]
    assert enable_fast_paths(model, compute_cross_entropy, names, build_batch(3)) == dict.fromkeys(names)
    fast_paths.set_fast_paths(model, ())
    expected_loss = model(build_batch(3), compute_cross_entropy)
    monkeypatch.setattr(fast_paths, "Float8Linear", FaultyLinear)
    rejections = enable_fast_paths(model, compute_cross_entropy, names, build_batch(3))
    assert rejections[VARLEN_ATTENTION] is None
    assert reason in rejections[FLOAT8]
    assert model(build_batch(3), compute_cross_entropy) == expected_loss
    assert all(parameter.grad is None for parameter in model.parameters())


def test_fast_paths_follow_the_device_and_the_run_length():
    hardware = {"train_tokens": 1, "device": "cuda", "precision": "bfloat16", "worker_count": 1}
    train_config = resolve_train_config(TrainSettings(), config := AutoConfig.for_model("llama"), **hardware)
    for change, token_count, expected in [
        ({}, 10**5, [VARLEN_ATTENTION]),
        ({}, 10**8, [VARLEN_ATTENTION, COMPILED_BLOCKS]),
        ({"float8": True}, 10**5, [VARLEN_ATTENTION, COMPILED_BLOCKS, FLOAT8]),
        ({"zero_stage": 3}, 10**8, [VARLEN_ATTENTION]),
        ({"precision": "float32"}, 10**8, []),
        ({"device": "cpu"}, 10**8, []),
    ]:
        assert select_fast_paths(replace(train_config, **change), token_count, is_packed=True) == expected
    with pytest.raises(VocabRayError, match="--float8 requires"):
        resolve_train_config(TrainSettings(float8=True), config, **hardware | {"device": "cpu"})
