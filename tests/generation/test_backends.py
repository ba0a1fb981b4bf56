"""Every architecture decodes with its own logits, whichever backend runs it."""

import pytest
import torch
import transformers

from vocab_ray import VocabRayError
from vocab_ray.generation.cache_size import count_cached_values
from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.native_backend import NativeBackend
from vocab_ray.generation.engines.transformers_backend import TransformersBackend
from vocab_ray.generation.generator import create_transformers_backend

VOCABULARY_SIZE = 300
SHAPE = {
    "vocab_size": VOCABULARY_SIZE, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# Longer than the probe, and shorter than the prompts.
WINDOW = {"sliding_window": 12}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
# Each architecture's configuration, and whether the unpadded backend can run it.
ARCHITECTURES = {
    "granite": ({"logits_scaling": 8.0, "embedding_multiplier": 12.0}, True),
    "qwen3_moe": (EXPERTS | {"num_experts": 4}, True),
    "gemma3": (ALTERNATING, True),
    "gemma4_text": (
        WINDOW
        | {"layer_types": ALTERNATING["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY_SIZE, "hidden_size_per_layer_input": 8},
        True,
    ),
    "gemma2": (ALTERNATING | {"attn_logit_softcapping": 1.0}, False),
    "gpt_oss": (ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2}, False),
    "qwen3_next": (EXPERTS | HYBRID | {"num_experts": 4, "shared_expert_intermediate_size": 16}, False),
    "llama4_text": ({"attention_chunk_size": 12, "num_local_experts": 2, "intermediate_size_mlp": 64}, False),
    "phi3": (
        {"original_max_position_embeddings": 24, "max_position_embeddings": 96, "rope_parameters": LONGROPE},
        False,
    ),
    "mamba": ({}, False),
}


def build_model(model_type):
    options = SHAPE | ARCHITECTURES[model_type][0]
    if model_type == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        options = {"text_config": options, "vision_config": vision | {"image_size": 28, "patch_size": 14}}
        options["mm_tokens_per_image"] = 4
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **options)
    ).eval()


def assert_matches_stock_logprobs(backend, stock):
    sequences = {"short": [5], "long": list(range(10, 31)), "late": list(range(40, 75))}
    options = SamplingOptions(logprobs=3)
    for step in range(6):
        for key in {0: ["short", "long"], 2: ["late"]}.get(step, []):
            backend.add(key, sequences[key], [], options)
        for key, (token_id,) in backend.step().items():
            with torch.no_grad():
                expected = stock(torch.tensor([sequences[key]]), use_cache=False).logits[0, -1].log_softmax(0)
            (actual,) = backend.get_logprobs(key)
            assert token_id == expected.argmax()
            assert list(actual.values()) == pytest.approx(expected[list(actual)].tolist(), abs=1e-4)
            sequences[key] = [*sequences[key], token_id]
    assert len(sequences["late"]) > 35


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_selected_backend_matches_stock_logprobs(model_type):
    backend = create_transformers_backend(build_model(model_type), VOCABULARY_SIZE)
    if ARCHITECTURES[model_type][1]:
        assert isinstance(backend, TransformersBackend)
    else:
        assert backend.uses_cache
    assert_matches_stock_logprobs(backend, build_model(model_type))


def test_rejected_model_keeps_its_stock_attention():
    model, ids = build_model("gemma2"), torch.arange(20)[None]
    expected = model(ids).logits
    with pytest.raises(VocabRayError, match="gemma2"):
        TransformersBackend(model, VOCABULARY_SIZE)
    assert torch.equal(model(ids).logits, expected)


def test_native_backend_does_not_use_a_cache_that_fails_the_probe():
    model = build_model("granite")
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"cache": None}), with_kwargs=True)
    backend = NativeBackend(model, VOCABULARY_SIZE)
    assert not backend.uses_cache
    assert_matches_stock_logprobs(backend, build_model("granite"))


@pytest.mark.parametrize("model_type", ["granite", "gemma3", "gemma4_text", "qwen3_next"])
def test_count_cached_values_matches_the_models_cache(model_type):
    model = build_model(model_type)
    layers = model(torch.arange(10)[None], use_cache=True).cache.layers
    tensors = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    assert count_cached_values(model.config, 10) == sum(tensor.numel() for tensor in tensors if tensor is not None)
    if model_type == "gemma3":  # one layer's window ends at 12 tokens
        assert count_cached_values(model.config, 100) == (100 + 12) * 2 * 2 * 8
