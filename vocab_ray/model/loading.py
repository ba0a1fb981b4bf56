"""Loading weights, and choosing where and in what precision to run them."""

import sys
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils import logging

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.model.placement import copy_mapped_tensor, plan_block_devices
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_T5_FAMILY = ("t5", "mt5")


def configure_libraries() -> None:
    """Apply the process-wide settings for running a model. Loading one does this; importing the package does not."""
    logging.disable_progress_bar()
    # On an H100, torch prefers cuDNN's attention, which builds a new plan for every sequence length.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _has_bfloat16(device: str) -> bool:
    """Return whether `device` has native bfloat16. Emulated bfloat16 is slower than float32."""
    if device == "cuda":
        # Without a local GPU, the run is for a cluster's GPUs.
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def get_hidden_size(config: Any) -> int:
    return getattr(config.get_text_config(), "hidden_size", None) or 1


def get_position_limit(config: Any) -> int:
    return max(getattr(config.get_text_config(), "max_position_embeddings", None) or 0, 0) or sys.maxsize


def set_attention(model: Any, name: str | None) -> None:
    """Select the text model's attention implementation. None is the one that a stock load selects."""
    config = model.config.get_text_config()
    native_name = vars(model).setdefault("_native_attention", config._attn_implementation)
    config._attn_implementation = name or native_name


def select_default_precision(config: Any, device: str) -> str:
    """Return bfloat16 if possible. GPT-2 and small Pythias have logits too large for its 8 significant bits."""
    tolerates_bfloat16 = config.dtype == torch.bfloat16 or (
        config.dtype == torch.float16 and get_hidden_size(config) >= 2048
    )
    return "bfloat16" if tolerates_bfloat16 and _has_bfloat16(device) else "float32"


def load_config(directory: Path, name: str) -> Any:
    with translate_errors(f"The configuration of {name} does not load"):
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    decoder_types = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if config.model_type not in (_T5_FAMILY if config.is_encoder_decoder else decoder_types):
        raise VocabRayError(f"{name} is a {config.model_type} model; this needs a causal language model or a T5.")
    if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config())):
        raise VocabRayError(f"{name} is quantized; adapt the full-precision model and quantize the result.")
    return config


def get_model_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def load_model(directory: Path, dtype: torch.dtype | str = "auto", **options: Any) -> Any:
    configure_libraries()
    model_class = get_model_class(load_config(directory, str(directory)))
    with translate_errors(f"The weights in {directory} do not load"):
        model, loading_info = model_class.from_pretrained(
            directory, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
        )
    if loading_info["missing_keys"]:
        raise VocabRayError(
            f"The weights in {directory} lack {min(loading_info['missing_keys'])}, which would be left random."
        )
    set_attention(model, None)  # records the stock implementation
    return model.requires_grad_(False)


def load_model_on_device(directory: Path, device: str | None = None, precision: str | None = None) -> Any:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    config = load_config(directory, str(directory))
    dtype = getattr(torch, precision or select_default_precision(config, device))
    with torch.device("meta"):
        empty_model = get_model_class(config).from_config(config, dtype=dtype)
    if device_map := plan_block_devices(empty_model, device):
        # Blocks on disk are read from the checkpoint itself, except for tensors that transformers converts.
        offload_directory = tempfile.TemporaryDirectory()
        model = load_model(directory, dtype, device_map=device_map, offload_folder=offload_directory.name)
        weakref.finalize(model, offload_directory.cleanup)
        return model
    model = load_model(directory, dtype)
    for parameter in model.parameters():
        parameter.data = copy_mapped_tensor(parameter.data, device)  # on a CPU too: unaligned weights slow products
    return model.to(device)


def has_tied_embeddings(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def load_hf_tokenizer(directory: Path) -> ModelTokenizer:
    return ModelTokenizer.from_pretrained(ModelFiles.from_directory(directory).download())


@dataclass(frozen=True)
class ModelLoader:
    """Loads a model on whichever node it is sent to."""

    files: ModelFiles
    device: str
    precision: str
    gpu_count: int = 1  # that hold the model between them, if `device` is cuda

    def load_model(self, directory: Path | None = None) -> Any:
        return load_model_on_device(
            directory or self.files.download(weights="safetensors").directory, self.device, self.precision
        )
