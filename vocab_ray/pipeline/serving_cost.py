"""The time that a model takes to read a document and generate an answer, from its shape and without its weights.

On a CPU, the coefficients are timed on a few random layers of the same size, in the engine that `summarize` uses.
For a GPU they follow from an H100's specifications.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, MistralConfig

from vocab_ray.generation.cache_size import count_cached_values
from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.transformers_backend import TransformersBackend
from vocab_ray.model.loading import get_position_limit
from vocab_ray.results import SpeedForecast
from vocab_ray.train.memory import ModelShape

# Sustained rates, below the peaks of 990 TFLOP/s and 3.35 TB/s.
_H100_FLOPS, _H100_BYTES_PER_SECOND, _H100_USABLE_BYTES = 5.5e14, 2.7e12, 72e9
_H100_ATTENTION_FLOPS, _H100_LAYER_SECONDS = 3e14, 4e-5
# The probe's weights must exceed the CPU's caches, as the model's do.
_PROBE_PARAMETERS, _PROBE_OUTPUT_WEIGHTS = 14e6, 2**24
_PROBE_VOCABULARY_SIZE, _MAX_PROBE_LENGTH, _SHORT_LENGTH = 64, 1024, 8
_MAX_REPETITIONS, _REPETITION_SECONDS = 9, 0.5


@dataclass(frozen=True)
class _Dimensions:
    layer_count: int
    hidden_size: int
    head_count: int
    head_size: int
    kv_head_count: int
    layer_parameters: float  # that a token is multiplied by

    @classmethod
    def from_config(cls, config: Any, shape: ModelShape) -> "_Dimensions":
        text_config = config.get_text_config().per_layer_config[0]
        head_count = getattr(text_config, "num_attention_heads", None) or 1
        head_size = getattr(text_config, "head_dim", None) or shape.hidden_size // head_count
        kv_head_count = getattr(text_config, "num_key_value_heads", None) or head_count
        layer_parameters = (
            shape.active_parameter_count - shape.vocabulary_size * shape.hidden_size
        ) / shape.block_count
        return cls(shape.block_count, shape.hidden_size, head_count, head_size, kv_head_count, layer_parameters)

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.layer_count * self.kv_head_count * self.head_size


@dataclass(frozen=True)
class _Coefficients:
    """Seconds for the whole model."""

    prompt_token: float  # without attention
    prompt_pair: float  # attention of one prompt token to one earlier token
    step: float  # one decoding step of a batch, without the output layer and the KV cache
    output_row: float  # one row of the output layer, in a step
    cached_token: float  # one token of one sequence's KV cache, in a step


class ServingCostModel:
    def __init__(self, config: Any, device: str, precision: str, batch_size: int, prompt_tokens: float) -> None:
        """`prompt_tokens` is a typical length, at which a CPU is timed."""
        self._config, self._device, self._batch_size = config, device, batch_size
        self._shape, self._dtype = ModelShape.from_config(config), getattr(torch, precision)
        self._dimensions = _Dimensions.from_config(config, self._shape)
        self._timed_coefficients = None
        if device == "cpu":
            length = min(max(round(prompt_tokens), 32 * _SHORT_LENGTH), _MAX_PROBE_LENGTH)
            self._timed_coefficients = _time_cpu(self._dimensions, self._dtype, batch_size, length)

    def forecast_speed(self, prompt_lengths: Sequence[float], output_tokens: int, added_rows: int) -> SpeedForecast:
        """Return the mean cost of a document. One that exceeds the context is split, and each chunk gets an answer."""
        times = [self._forecast_document(length, output_tokens, added_rows) for length in prompt_lengths]
        prefill_seconds, decode_seconds = map(fmean, zip(*times, strict=True))
        return {
            "prompt_tokens": fmean(prompt_lengths),
            "prefill_seconds": prefill_seconds,
            "decode_seconds": decode_seconds,
            "documents_per_second": 1 / (prefill_seconds + decode_seconds),
        }

    def _forecast_document(self, length: float, output_tokens: int, added_rows: int) -> tuple[float, float]:
        chunk_count = max(math.ceil(length / (get_position_limit(self._config) - output_tokens)), 1)
        length /= chunk_count
        batch_size = self._limit_batch_size(length + output_tokens)
        costs = self._timed_coefficients or self._derive_gpu_coefficients(batch_size)
        prefill = length * (costs.prompt_token + costs.prompt_pair * self._count_attended_tokens(length / 2))
        output_layer = costs.output_row * (self._shape.vocabulary_size + added_rows) / batch_size
        step = costs.step / batch_size + costs.cached_token * self._count_attended_tokens(length + output_tokens / 2)
        # The prefill yields the first output token.
        return chunk_count * (prefill + output_layer), chunk_count * (output_tokens - 1) * (step + output_layer)

    def _count_attended_tokens(self, length: float) -> float:
        """Return the mean over the layers, of which some may have a sliding window or no attention."""
        return count_cached_values(self._config, round(length)) / self._dimensions.cached_values_per_token

    def _limit_batch_size(self, length: float) -> float:
        if self._device == "cpu":
            return self._batch_size
        weight_bytes = self._shape.parameter_count * self._dtype.itemsize
        # A larger model is split across enough GPUs to leave a fifth of their memory for the KV cache.
        free_bytes = _H100_USABLE_BYTES * math.ceil(weight_bytes / (0.8 * _H100_USABLE_BYTES)) - weight_bytes
        cache_bytes = count_cached_values(self._config, round(length)) * self._dtype.itemsize
        return min(self._batch_size, max(free_bytes / max(cache_bytes, 1), 1))

    def _derive_gpu_coefficients(self, batch_size: float) -> _Coefficients:
        """Each operation takes the longer of its arithmetic and its memory traffic."""
        shape, dimensions, value_seconds = self._shape, self._dimensions, self._dtype.itemsize / _H100_BYTES_PER_SECOND
        active_count = dimensions.layer_count * dimensions.layer_parameters
        embedding_count = shape.vocabulary_size * shape.hidden_size * (1 if shape.is_tied else 2)
        # In a mixture of experts, each sequence of a batch may select others.
        read_count = min(active_count * batch_size, shape.parameter_count - embedding_count)
        product_seconds = 2 * batch_size / _H100_FLOPS
        return _Coefficients(
            prompt_token=2 * active_count / _H100_FLOPS,
            prompt_pair=4
            * dimensions.layer_count
            * dimensions.head_count
            * dimensions.head_size
            / _H100_ATTENTION_FLOPS,
            step=max(active_count * product_seconds, read_count * value_seconds)
            + dimensions.layer_count * _H100_LAYER_SECONDS,
            output_row=dimensions.hidden_size * max(product_seconds, value_seconds),
            cached_token=dimensions.cached_values_per_token * value_seconds,
        )


def _time_call(function: Callable[[], object]) -> float:
    function()  # the first call selects kernels and allocates memory
    durations: list[float] = []
    while len(durations) < _MAX_REPETITIONS and (len(durations) < 2 or sum(durations) < _REPETITION_SECONDS):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return median(durations)


def _build_probe_model(dimensions: _Dimensions, dtype: torch.dtype) -> Any:
    """Build a few standard decoder layers with the same attention and parameter count, and a negligible vocabulary."""
    attention_width = 2 * dimensions.head_size * (dimensions.head_count + dimensions.kv_head_count)
    mlp_width = (dimensions.layer_parameters / dimensions.hidden_size - attention_width) / 3
    config = MistralConfig(
        sliding_window=None,
        vocab_size=_PROBE_VOCABULARY_SIZE,
        hidden_size=dimensions.hidden_size,
        intermediate_size=32 * max(round(mlp_width / 32), 1),
        num_hidden_layers=min(math.ceil(_PROBE_PARAMETERS / dimensions.layer_parameters), dimensions.layer_count),
        num_attention_heads=dimensions.head_count,
        num_key_value_heads=dimensions.kv_head_count,
        head_dim=dimensions.head_size,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


@torch.inference_mode()
@torch.random.fork_rng(devices=[])
def _time_cpu(dimensions: _Dimensions, dtype: torch.dtype, batch_size: int, length: int) -> _Coefficients:
    model = _build_probe_model(dimensions, dtype)
    layer_ratio = dimensions.layer_count / model.config.num_hidden_layers
    with closing(TransformersBackend(model, _PROBE_VOCABULARY_SIZE)) as backend:

        def run_prefill() -> None:
            backend.add("prompt", torch.randint(_PROBE_VOCABULARY_SIZE, [length]).tolist(), [], SamplingOptions())
            backend.step()
            backend.remove("prompt")

        def time_decoding(prompt_length: int) -> float:
            """The prompts are equal, so the backend computes one KV cache and copies it."""
            keys, started_keys = list(map(str, range(batch_size))), set[str]()
            for key in keys:
                backend.add(key, [0] * prompt_length, [], SamplingOptions())
            while len(started_keys) < batch_size:
                started_keys.update(backend.step())
            seconds = _time_call(backend.step)
            for key in keys:
                backend.remove(key)
            return seconds

        prefill, short_step, long_step = _time_call(run_prefill), time_decoding(_SHORT_LENGTH), time_decoding(length)

    head_counts = (dimensions.head_count, dimensions.kv_head_count, dimensions.kv_head_count)
    query, key, value = (torch.randn(1, count, length, dimensions.head_size, dtype=dtype) for count in head_counts)
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=True
    )
    attention = min(dimensions.layer_count * _time_call(attend), layer_ratio * prefill)
    row_count = _PROBE_OUTPUT_WEIGHTS // max(dimensions.hidden_size, 512)
    hidden, rows = (torch.rand(count, dimensions.hidden_size, dtype=dtype) for count in (batch_size, row_count))
    return _Coefficients(
        prompt_token=(layer_ratio * prefill - attention) / length,
        prompt_pair=attention / (length**2 / 2),
        step=layer_ratio * short_step,
        output_row=_time_call(lambda: torch.nn.functional.linear(hidden, rows).argmax(1)) / row_count,
        cached_token=layer_ratio * max(long_step - short_step, 0) / (batch_size * (length - _SHORT_LENGTH)),
    )
