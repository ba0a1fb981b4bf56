"""A validated, picklable description of a model, from which any node can open an engine."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from os import PathLike
from typing import Any

from vocab_ray.errors import VocabRayError
from vocab_ray.generation.engines.interface import Engine
from vocab_ray.generation.engines.local import Backend, LocalEngine
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.storage.model_files import ModelFiles, find_model

DEFAULT_BATCH_SIZES = {"vllm": 256, "transformers": 16, "endpoint": 8}
_OUTPUT_SETTINGS = {"endpoint", "endpoint_options", "context", "precision", "engine"}
# vLLM computes their logits from the input embeddings, even if the checkpoint has its own output layer.
_ALWAYS_TIED_IN_VLLM = ("gemma2", "gemma3n", "gemma3n_text", "cohere", "cohere2", "cohere2_moe")
_ENDPOINT_OUTPUT_VERSION = 2  # outputs that version 1 cached may be empty or partial


def _is_output_layer_ignored_by_vllm(files: ModelFiles) -> bool:
    config = files.config
    is_untied = any(each.get("tie_word_embeddings") is False for each in (config, config.get("text_config", {})))
    return is_untied and config.get("model_type") in _ALWAYS_TIED_IN_VLLM


@dataclass(frozen=True)
class GeneratorSpec:
    name: str
    files: ModelFiles | None  # None at an endpoint
    settings: EngineSettings
    label: str = ""  # replaces `name` in progress messages

    @classmethod
    def from_model(cls, model: str | PathLike[str], settings: EngineSettings) -> "GeneratorSpec":
        if settings.endpoint:
            return cls(str(model), None, settings)
        if settings.engine == "vllm" and not find_spec("vllm"):
            raise VocabRayError('--engine vllm needs vLLM; install it with `pip install ".[vllm]"`.')
        from vocab_ray.model.loading import load_config

        files = find_model(model, with_weights=False)
        load_config(files.directory, files.name)
        if settings.engine == "vllm" and _is_output_layer_ignored_by_vllm(files):
            raise VocabRayError(
                f"vLLM ignores the untied output layer of {files.name}, a {files.config['model_type']} model; "
                "use --engine transformers."
            )
        files.validate_weights()
        return cls(files.public_name, files, settings)

    def load_prompt_encoder(self) -> PromptEncoder | None:
        if self.files is None:
            return None
        return PromptEncoder(self.files.download(), self.settings.chat, self.settings.context)

    def uses_chat(self, prompt_encoder: PromptEncoder | None) -> bool:
        return prompt_encoder.is_chat if prompt_encoder else self.settings.chat is not False

    def get_version(self) -> list[Any]:
        """Return everything besides the request that determines an output, for cache keys."""
        output_settings = self.settings.model_dump(include=_OUTPUT_SETTINGS)
        return [self.files.get_version() if self.files else [self.name, _ENDPOINT_OUTPUT_VERSION], output_settings]

    def open_engine(self) -> Engine:
        if self.files is None:
            from vocab_ray.generation.engines.endpoint import EndpointEngine

            return EndpointEngine(self.name, self.settings, self.get_batch_size())
        return self.load_local_engine()

    @cached_property
    def engine_name(self) -> str:
        """Resolved on first use, which must follow the allocation of `gpus_per_replica`."""
        if self.files is None:
            return "endpoint"
        if self.settings.engine or self.files.is_encoder_decoder or _is_output_layer_ignored_by_vllm(self.files):
            return self.settings.engine or "transformers"
        # GPUs can be on other nodes, where this node cannot detect vLLM's platform.
        can_run = find_spec("vllm") and (self.settings.gpus_per_replica or self._can_run_vllm_here())
        return "vllm" if can_run else "transformers"

    def _can_run_vllm_here(self) -> bool:
        """A CUDA build of vLLM would take a GPU even if `gpus_per_replica` reserves none."""
        from vocab_ray.generation.engines.vllm_backend import get_vllm_device

        return bool(device := get_vllm_device()) and (device, self.settings.gpus_per_replica) != ("cuda", 0)

    def get_batch_size(self) -> int:
        return self.settings.batch_size or DEFAULT_BATCH_SIZES[self.engine_name]

    def load_local_engine(self) -> LocalEngine:
        from vocab_ray.generation.engines.vllm_backend import VllmBackend, get_vllm_device
        from vocab_ray.model.loading import load_config, load_model_on_device, select_default_precision

        assert self.files
        files, settings, directory = self.files, self.settings, self.files.download(weights="safetensors").directory
        prompt_encoder = PromptEncoder(replace(files, directory=directory), settings.chat, settings.context)
        capacity, gpus = self.get_batch_size(), settings.gpus_per_replica
        backend: Backend
        if self.engine_name == "vllm":
            if not self._can_run_vllm_here():
                raise VocabRayError(
                    "vLLM was built for other hardware, or for GPUs while --gpus-per-replica is 0; "
                    "use --engine transformers."
                )
            config = load_config(directory, files.name)
            precision = settings.precision or select_default_precision(config, get_vllm_device())
            backend = VllmBackend(
                directory, prompt_encoder.context_length, precision, capacity, gpus or 0, settings.gpu_memory_fraction
            )
        else:
            model = load_model_on_device(directory, "cpu" if gpus == 0 else None, settings.precision)
            backend = create_transformers_backend(model, len(prompt_encoder.tokenizer.tokens))
        return LocalEngine(prompt_encoder, backend, capacity)


def create_transformers_backend(model: Any, vocabulary_size: int) -> Backend:
    """Return the fastest backend that gives the model's own logits."""
    from vocab_ray.generation.engines.encoder_decoder_backend import EncoderDecoderBackend
    from vocab_ray.generation.engines.native_backend import NativeBackend
    from vocab_ray.generation.engines.transformers_backend import TransformersBackend

    if model.config.is_encoder_decoder:
        return EncoderDecoderBackend(model, vocabulary_size)
    with suppress(VocabRayError):
        return TransformersBackend(model, vocabulary_size)
    return NativeBackend(model, vocabulary_size)
