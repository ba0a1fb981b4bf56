"""Whether `adapt` is worth running on a corpus, and with which budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus
from vocab_ray.errors import VocabRayError
from vocab_ray.generation.generator import DEFAULT_BATCH_SIZES
from vocab_ray.model.loading import get_position_limit, load_config
from vocab_ray.pipeline.config import AdaptConfig, AdaptInputs, resolve_device_config
from vocab_ray.pipeline.estimate import estimate_resolved_run
from vocab_ray.pipeline.forecast_settings import ForecastSettings
from vocab_ray.pipeline.serving_cost import ServingCostModel
from vocab_ray.pipeline.settings import AdaptOptions
from vocab_ray.results import Recommendation, RecommendationVerdict, SavingsPoint, SpeedForecast
from vocab_ray.settings import parse_options
from vocab_ray.train.config import TRAIN_TOKENS_PER_ROW
from vocab_ray.train.memory import ModelShape
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MAX_DEFAULT_CPU_PARAMETERS = 2e9
_LENGTH_BIN_COUNT = 32
# Smaller gains do not justify a model whose quality must be evaluated again.
_MIN_SAVED_PERCENT, _MIN_SPEEDUP, _MIN_CONTEXT_FIT_GAIN = 5, 1.05, 10


@dataclass(frozen=True)
class AdaptPlan:
    """The run that `adapt` would make by default."""

    inputs: AdaptInputs
    config: AdaptConfig
    corpus: Corpus
    settings: ForecastSettings

    @classmethod
    def resolve(
        cls, base: ModelTokenizer, corpus: Corpus, options: Mapping[str, Any], settings: ForecastSettings,
        executor: Executor,
    ) -> Self:  # fmt: skip
        """Raise VocabRayError if the model has no forecast. `options` are those of `adapt`."""
        model_config = load_config(base.files.directory, base.files.name)
        if model_config.is_encoder_decoder:
            raise VocabRayError("The forecast needs a causal model, and this is an encoder-decoder.")
        if settings.output_tokens >= (limit := get_position_limit(model_config)):
            raise VocabRayError(f"--output-tokens is {settings.output_tokens:,}, and the context has {limit:,} tokens.")
        inputs = AdaptInputs(
            **vars(parse_options(AdaptOptions, options)),
            sources=[],
            general_sources=[],
            decontamination_texts=[],
            tokenizer=base,
            model_config=model_config,
            output_directory=Path.cwd(),
        )
        gpu_count = executor.cluster.get_gpu_count()
        is_large = ModelShape.from_config(model_config).parameter_count > _MAX_DEFAULT_CPU_PARAMETERS
        device = settings.device or ("cuda" if gpu_count or is_large else "cpu")
        config = resolve_device_config(inputs, corpus, device, max(gpu_count, 1) if device == "cuda" else 1)
        return cls(inputs, config, corpus, settings)

    @property
    def budget(self) -> int:
        return cast(int, self.config.vocabulary.budget)

    def recommend(self, points: Sequence[SavingsPoint]) -> Recommendation:
        """Select the fastest of `points`, the default method's savings, that the default training suffices for."""
        settings, training, output_tokens = self.settings, self.config.training, self.settings.output_tokens
        lengths = np.sort(list(map(len, self.inputs.tokenizer.encode(self.corpus.read_held_out()))))
        # Evenly spaced quantiles, scaled to the exact mean.
        quantiles = np.quantile(lengths, (np.arange(_LENGTH_BIN_COUNT) + 0.5) / _LENGTH_BIN_COUNT)
        quantiles *= lengths.mean() / quantiles.mean()
        batch_size = settings.batch_size or DEFAULT_BATCH_SIZES["vllm" if training.device == "cuda" else "transformers"]
        model_config = self.inputs.model_config
        costs = ServingCostModel(model_config, training.device, training.precision, batch_size, lengths.mean())

        def forecast_speed(point: SavingsPoint) -> SpeedForecast:
            prompt_lengths = quantiles * (1 - point["tokens_saved_percent"] / 100)
            return costs.forecast_speed(prompt_lengths.tolist(), output_tokens, point["rows"])

        unchanged: SavingsPoint = {"budget": 0, "rows": 0, "tokens_saved_percent": 0}
        candidates = [point for point in points if point["budget"] <= self.budget]
        forecasts = [(point, forecast_speed(point)) for point in candidates or [unchanged]]
        point, adapted = max(forecasts, key=lambda pair: pair[1]["documents_per_second"])
        base, length_ratio = forecast_speed(unchanged), 1 - point["tokens_saved_percent"] / 100
        saved_seconds = 1 / base["documents_per_second"] - 1 / adapted["documents_per_second"]
        training_seconds = estimate_resolved_run(self.inputs, self.config, self.corpus, 0)["seconds"]
        max_length = get_position_limit(model_config) - output_tokens
        recommendation: Recommendation = {
            "verdict": "worthwhile",
            "method": self.config.vocabulary.method,
            "budget": point["budget"],
            "tokens_saved_percent": point["tokens_saved_percent"],
            "context_gain_percent": 100 / length_ratio - 100,
            "in_context_percent": {
                "base": 100 * float(np.mean(lengths <= max_length)),
                "adapted": 100 * float(np.mean(lengths * length_ratio <= max_length)),
            },
            "device": training.device,
            "batch_size": batch_size,
            "output_tokens": output_tokens,
            "speed": {"base": base, "adapted": adapted},
            "speedup": adapted["documents_per_second"] / base["documents_per_second"],
            "train_tokens": training.tokens,
            "training_seconds": training_seconds,
            "payback_documents": math.ceil(training.workers * training_seconds / saved_seconds)
            if saved_seconds > 0
            else None,
            "command": None,
        }
        return recommendation | {"verdict": select_verdict(recommendation, settings.expected_documents)}


def select_verdict(recommendation: Recommendation, expected_documents: int | None) -> RecommendationVerdict:
    if recommendation["train_tokens"] < TRAIN_TOKENS_PER_ROW * max(recommendation["budget"], 1):
        return "small_corpus"
    if recommendation["tokens_saved_percent"] < _MIN_SAVED_PERCENT:
        return "small_saving"
    in_context = recommendation["in_context_percent"]
    if in_context["adapted"] - in_context["base"] >= _MIN_CONTEXT_FIT_GAIN:
        return "worthwhile"
    if recommendation["speedup"] < _MIN_SPEEDUP:
        return "small_speedup"
    if expected_documents and expected_documents < (recommendation["payback_documents"] or math.inf):
        return "late_payback"
    return "worthwhile"
