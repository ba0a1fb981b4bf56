"""A tiny model of any causal architecture in transformers, made by shrinking its default configuration."""

import re

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
UNBUILT = {
    "not a text model on its own": ["gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"],
    "its vision tower needs timm": ["gemma3n"],
    "no tiny configuration": ["blt", "dots3_note", "dots3_note_text", "emu3"],
}
LAYER_COUNT, WINDOW = 4, 12
_MAX_PARAMETER_COUNT = 40_000_000
# The first pattern that matches a whole field name gives its value. Only integer fields are replaced.
_SIZES = {
    r"hidden_size|d_model|n_embd|emb_dim|embedding_size|embedding_dim|word_embed_proj_dim|attention_hidden_size": 64,
    r"(input|output)_embedding_size|lru_width|mamba_d_ssm|projection_dim|out_hidden_size|mm_embed_dim": 64,
    r".*(intermediate|ffn|ffn_hidden|feed_forward)_(size|dim)(_mlp)?|d_inner|dff|dim_ff|n_inner": 64,
    r"(num_hidden|num|n|decoder|encoder|num_decoder|num_encoder)_layers?|depth": LAYER_COUNT,
    r"(\w+_)?(num|n)_(key_value|kv|global_key_value)_heads|linear_num_key_heads": 2,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(\w+_)?head_(dim|size)|dim_head|d_head|kv_channels|mamba_d_head|mamba_headdim": 16,
    r"\w*(lora|adapter)_rank|\w*state_size|mamba_d_state|\w*chunk_size|hidden_size_per_layer_input|laurel_rank": 16,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_group|topk_group|(mamba_)?n_groups|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"\w*sliding_window(_size)?|window_size|attention_window_size|local_attention|index_topk": WINDOW,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
# Fields without a usable default, or that depend on others, by a pattern for the model type.
_OVERRIDES = {
    "deepseek_v2|dots1": _EXPERTS,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
        "num_hidden_layers": 8,
        "layer_types": None,
    },
    "deepseek_v32": {"index_n_heads": 32},  # with few heads, ReLU gives equal scores, and top-k is then arbitrary
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n.*": {"num_kv_shared_layers": 2},
    "gemma4(_text|_unified|_unified_text)?": {
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
    },
    "gemma2": {"final_logit_softcapping": 3.0},
    "granite.*": {"logits_scaling": 8.0, "embedding_multiplier": 12.0},
    "hunyuan.*|ministral": {"head_dim": 16},
    "kolibri1_1": {
        "index_layers": [1],
        "index_num_heads": 2,
        "index_compression": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 4,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp.*": _INDEXER,
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba2?": {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": 4},
    "zamba2": {"hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrink_layer_list(values):
    """Keep each kind of layer, in the order of first appearance, then again."""
    kinds = list(dict.fromkeys(map(repr, values)))
    by_repr = {repr(value): value for value in values}
    return [by_repr[kinds[index % len(kinds)]] for index in range(LAYER_COUNT)]


def _shrink_fields(fields, vocabulary_size):
    layer_count, shrunk = fields.get("num_hidden_layers") or fields.get("num_layers"), {}
    for name, value in fields.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrink_fields(value, vocabulary_size)
        elif type(value) is int and name in (
            "vocab_size",
            "vocab_size_per_layer_input",
            "unpadded_vocab_size",
            "decoder_vocab_size",
        ):
            value = vocabulary_size
        elif re.fullmatch(r"(bos|eos|pad)_token_id", name) and value is not None:
            value = 0
        elif type(value) is int and size and value > 0:
            value = size
        elif isinstance(value, list | tuple) and len(value) == layer_count:
            value = [size] * LAYER_COUNT if size else _shrink_layer_list(value)
        elif name == "initializer_range":
            value = 0.1
        elif name == "is_decoder":
            value = True
        shrunk[name] = value
    return shrunk


def build_tiny_config(model_type, vocabulary_size):
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = _shrink_fields(config_class().to_dict(), vocabulary_size)
    text_fields = fields.get("text_config") or fields
    text_fields.pop("per_layer_config", None)
    if text_fields.get("kv_lora_rank") and "qk_nope_head_dim" in text_fields:  # latent attention derives these
        text_fields |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
    for pattern, overrides in _OVERRIDES.items():
        text_fields |= overrides if re.fullmatch(pattern, model_type) else {}
    if text_fields.get("is_encoder_decoder"):
        text_fields |= {"is_encoder_decoder": False, "is_decoder": True}
    return config_class.from_dict(fields)


def _get_saved_class(config):
    """Return the class of published checkpoints, which for a multimodal model includes its vision tower."""
    is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def build_architecture(model_type, vocabulary_size, directory):
    config = build_tiny_config(model_type, vocabulary_size)
    with torch.device("meta"):
        parameter_count = _get_saved_class(config).from_config(config).num_parameters()
    assert parameter_count <= _MAX_PARAMETER_COUNT, f"{parameter_count:,} parameters remain"
    torch.manual_seed(0)
    _get_saved_class(config).from_config(config, dtype=torch.float32).save_pretrained(directory)
