"""An export's config.json: the base's own file with the changed values, so that it loads wherever the base does.

`save_pretrained` rewrites keys in the installed version's spelling. Transformers 4 ignores version 5's
`rope_parameters`, for example, and silently uses a RoPE base of 10,000.
"""

import json
from copy import deepcopy
from typing import Any

from transformers import LlamaConfig
from transformers.models.auto import tokenization_auto

from vocab_ray.errors import VocabRayError
from vocab_ray.model.resizing import resize_config
from vocab_ray.vocabulary.edit import VocabularyEdit

_SHARED_WITH_LLAMA = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_parameters", "tie_word_embeddings",
    "bos_token_id", "eos_token_id", "pad_token_id", "head_dim", "dtype",
)  # fmt: skip


def can_export_phrases(config: Any) -> bool:
    """Return whether AutoTokenizer will load an export's changed pre-tokenizer. For some model types it never does."""
    if config.model_type == "qwen2":
        return "sliding_attention" not in config.layer_types
    has_forced_class = config.model_type in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    return not has_forced_class or tokenization_auto.TOKENIZER_MAPPING_NAMES[config.model_type] == "TokenizersBackend"


def is_exported_as_llama(config: Any, edit: VocabularyEdit) -> bool:
    """AutoTokenizer discards a changed pre-tokenizer when the model type is qwen2."""
    return config.model_type == "qwen2" and edit.pre_tokenizer is not None


def build_export_config(config: Any, edit: VocabularyEdit) -> Any:
    """Return a copy of `config` resized for `edit`, or the equivalent Llama's with attention biases."""
    resize_config(config := deepcopy(config), edit)
    if edit.pre_tokenizer and not can_export_phrases(config):
        detail = " with sliding-window attention" if config.model_type == "qwen2" else ""
        raise VocabRayError(
            f"AutoTokenizer discards a changed pre-tokenizer for a {config.model_type} model{detail}; "
            "use --method words, without --include terms that contain combining marks."
        )
    if not is_exported_as_llama(config, edit):
        return config
    shared = {name: getattr(config, name) for name in _SHARED_WITH_LLAMA if hasattr(config, name)}
    return LlamaConfig(**shared, attention_bias=True, architectures=["LlamaForCausalLM"])


def format_export_config(stored: dict[str, Any], config: Any, edit: VocabularyEdit) -> str:
    """Return the export's config.json, given the base's `stored` file and the `config` that was loaded from it."""
    exported = build_export_config(config, edit)
    if is_exported_as_llama(config, edit):
        values = json.loads(exported.to_json_string())
        values |= _convert_rope_to_version_4(values["rope_parameters"]) | {"torch_dtype": values.get("dtype")}
    else:
        values = _apply_changes(stored, config.to_dict(), exported.to_dict())
    return json.dumps(_remove_paths(values), indent=2, sort_keys=True) + "\n"


def _apply_changes(stored: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    values = dict(stored)
    for key, value in new.items():
        if value == old.get(key):
            continue
        if not isinstance(value, dict):
            values[key] = value
        elif isinstance(stored.get(key), dict):
            values[key] = _apply_changes(stored[key], old[key], value)
        else:  # the file has the text model's keys at its top level
            values = _apply_changes(values, old[key], value)
    return values


def _remove_paths(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: _remove_paths(value) for key, value in values.items() if key != "_name_or_path"}


def _convert_rope_to_version_4(parameters: dict[str, Any]) -> dict[str, Any]:
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    is_scaled = scaling.get("rope_type", "default") != "default"
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling if is_scaled else None}
