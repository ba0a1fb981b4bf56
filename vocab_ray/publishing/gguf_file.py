"""Writing a GGUF file with llama.cpp's `gguf` library.

llama.cpp's own converter is not packaged, and it rejects every tokenizer whose ids for a fixed text it does not know.
"""

from pathlib import Path
from typing import Any

import gguf
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vocab_ray.errors import VocabRayError
from vocab_ray.model.loading import has_tied_embeddings
from vocab_ray.train.config import get_max_context_length
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}


def validate_gguf_support(config: Any) -> None:
    if config.model_type not in _ARCHITECTURES:
        raise VocabRayError(f"--gguf supports the model types {', '.join(_ARCHITECTURES)}, not {config.model_type}.")
    is_llama = _ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA
    for key, value, supported_values in (
        ("hidden_act", config.hidden_act, ["silu"]),
        ("rope_type", config.rope_parameters["rope_type"], ["default", *["linear", "llama3"] * is_llama]),
        ("attention_bias", getattr(config, "attention_bias", False), [False, *[True] * is_llama]),
    ):
        if value not in supported_values:
            raise VocabRayError(f"--gguf does not support a {config.model_type} model whose {key} is {value}.")


def write_gguf(path: Path, config: Any, tokenizer: ModelTokenizer, pre_tokenizer: str, model: Any = None) -> None:
    """Write `model` in its own precision, or only the metadata without one. `pre_tokenizer` is llama.cpp's name."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]])
    _add_shape(writer, config)
    _add_tokenizer(writer, tokenizer, pre_tokenizer)
    if model is not None:
        _add_tensors(writer, model)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _get_head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_shape(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    # llama.cpp has no sliding window for these architectures, so it is equivalent only within one window.
    writer.add_context_length(get_max_context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add_size in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add_size(_get_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: ModelTokenizer, pre_tokenizer: str) -> None:
    tokens = tokenizer.tokens + [""] * (tokenizer.embedding_rows - len(tokenizer.tokens))
    types = {index: gguf.TokenType.UNUSED for index, token in enumerate(tokens) if not token}
    for token in tokenizer.spec["added_tokens"]:
        types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    types |= dict.fromkeys(tokenizer.fallback_ids, gguf.TokenType.BYTE)
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types([types.get(index, gguf.TokenType.NORMAL) for index in range(len(tokens))])
    writer.add_tokenizer_pre(pre_tokenizer)
    merges = tokenizer.spec["model"]["merges"]
    if tokenizer.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:  # SentencePiece merges the pair whose result has the highest score
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.token_bytes[tokenizer.encode(["a"])[0][0]].startswith(b" "))
    special_tokens = gguf.SpecialVocab(tokenizer.files.directory, n_vocab=len(tokens))
    special_tokens.add_special_token["bos"] = bool(tokenizer.start_ids)
    if tokenizer.start_ids:
        special_tokens.special_token_ids["bos"] = tokenizer.start_ids[0]
    if tokenizer.end_of_turn_id is not None:
        special_tokens.special_token_ids["eot"] = tokenizer.end_of_turn_id
    special_tokens.add_to_gguf(writer, quiet=True)


def _add_tensors(writer: gguf.GGUFWriter, model: Any) -> None:
    config = model.config
    architecture, head_size = _ARCHITECTURES[config.model_type], _get_head_size(config)
    names, weights = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), model.state_dict()
    writer.add_file_type(_TYPES[model.dtype][1])
    if has_tied_embeddings(model):
        del weights["lm_head.weight"]
    if (rope_type := config.rope_parameters["rope_type"]) != "default":
        unscaled = config.rope_parameters["rope_theta"] ** (-torch.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", (unscaled / ROPE_INIT_FUNCTIONS[rope_type](config)[0]).numpy())
    for name, tensor in weights.items():
        if architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj"):
            # RoPE pairs dimension i with i + head_size / 2 in transformers, and adjacent dimensions in llama.cpp.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        if tensor.ndim == 1:  # llama.cpp requires float32 norms and biases
            tensor = tensor.float()
        writer.add_tensor(
            str(names.get_name(name, try_suffixes=(".weight", ".bias"))),
            tensor.contiguous().view(torch.uint8).numpy(),
            raw_dtype=_TYPES[tensor.dtype][0],
        )
