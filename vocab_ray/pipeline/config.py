"""The inputs of `adapt`, validated before any work, and its settings, resolved once for the corpus and hardware."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus
from vocab_ray.data.pairs import collect_pair_texts, read_pairs
from vocab_ray.data.settings import CorpusSettings, PairSettings
from vocab_ray.data.sources import SourceFile, find_sources
from vocab_ray.errors import VocabRayError
from vocab_ray.model.export_config import can_export_phrases
from vocab_ray.model.loading import load_config, select_default_precision
from vocab_ray.model.placement import get_device_bytes
from vocab_ray.model.span_corruption import SpanCorruption
from vocab_ray.pipeline.settings import AdaptOptions
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.settings import parse_options
from vocab_ray.storage.files import SourceNames
from vocab_ray.storage.model_files import find_model
from vocab_ray.storage.output_directory import validate_output_directory
from vocab_ray.train.config import (
    TRAIN_TOKENS_PER_ROW,
    TrainConfig,
    get_default_train_tokens,
    resolve_train_config,
    validate_train_settings,
)
from vocab_ray.train.memory import ModelShape, fit_train_config
from vocab_ray.train.settings import TrainerSettings, TrainSettings
from vocab_ray.vocabulary.choosing import resolve_budget, validate_vocabulary_settings
from vocab_ray.vocabulary.phrases import has_phrase_pre_tokenizer
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.settings import DEFAULT_BUDGET, RuleSettings, VocabularySettings
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MIN_DEFAULT_BUDGET = 100
LISTED_SLOTS = "listed"  # recorded in place of the path of a `--slots` file


@dataclass(frozen=True)
class AdaptInputs(AdaptOptions):
    """The options as given, with the files that they name."""

    sources: list[SourceFile]
    general_sources: list[SourceFile]
    decontamination_texts: list[str]
    tokenizer: ModelTokenizer
    model_config: Any
    output_directory: Path


@dataclass(frozen=True)
class AdaptConfig:
    """The settings with every default applied. The dry run, the stages, MLflow and metrics.json read only these."""

    vocabulary: VocabularySettings  # its `budget` is never None
    rules: RuleSettings
    training: TrainConfig
    train_more: tuple[int, ...]
    base_bytes_per_token: float

    def to_settings(self) -> dict[str, Any]:
        """Return the resolved values under their option names."""
        training = self.training
        return {
            **self.vocabulary.model_dump(include={"method", "budget", "max_growth"}),
            "slots": LISTED_SLOTS if self.vocabulary.slots_file else self.vocabulary.slots,
            **self.rules.model_dump(include={"min_documents", "join_capitalised"}),
            **{name: value for name, value in asdict(training).items() if name in TrainSettings.model_fields},
            "training": "paper" if training.is_paper else "distill" if training.is_distilled else "next-token",
            "new_tokens": "read" if training.is_read_only else "write",
            "train_tokens": training.tokens,
            "train_more": list(self.train_more),
            "batch_tokens": training.batch_tokens,
            "lora_alpha": training.lora_scale * training.lora_rank,
        }


def resolve_adapt_inputs(
    model: str | os.PathLike[str],
    corpus: SourceNames,
    out: str | os.PathLike[str],
    options: Mapping[str, Any],
    command: str = "adapt",
) -> AdaptInputs:
    parsed = parse_options(AdaptOptions, options)
    general_corpus, keep_out = parsed.run_settings.general_corpus, parsed.run_settings.keep_out
    sources = find_sources(corpus, parsed.corpus_settings)
    general_sources = find_sources(general_corpus, CorpusSettings()) if general_corpus else []
    test_texts = collect_pair_texts(read_pairs(keep_out, PairSettings(), ["source"])) if keep_out else []
    files = find_model(model, with_weights=False)
    output_directory = validate_output_directory(out, command, files.directory)
    tokenizer = load_tokenizer(files)
    model_config = load_config(files.directory, files.name)
    validate_vocabulary_settings(tokenizer, build_token_rules(tokenizer, parsed), parsed.vocabulary_settings)
    validate_train_settings(parsed.train_settings, model_config)
    if model_config.is_encoder_decoder:
        SpanCorruption(tokenizer)  # raises if the tokenizer has no sentinel tokens
    if not files.is_from_hub:
        files.validate_weights()
    return AdaptInputs(
        **vars(parsed),
        sources=sources,
        general_sources=general_sources,
        decontamination_texts=test_texts,
        tokenizer=tokenizer,
        model_config=model_config,
        output_directory=output_directory,
    )


def resolve_adapt_config(inputs: AdaptInputs, corpus: Corpus, executor: Executor) -> AdaptConfig:
    return resolve_device_config(inputs, corpus, *allocate_training_workers(inputs.train_settings, executor))


def resolve_device_config(inputs: AdaptInputs, corpus: Corpus, device: str, worker_count: int) -> AdaptConfig:
    """Apply the defaults for hardware that need not be present."""
    settings, tokenizer = inputs.train_settings, inputs.tokenizer
    sample = corpus.read_held_out()[:200]
    bytes_per_token = sum(len(text.encode()) for text in sample) / sum(map(len, tokenizer.encode(sample)))
    if (train_tokens := settings.train_tokens) is None:
        train_tokens = get_default_train_tokens(int(corpus.size / bytes_per_token), device)
    training = resolve_train_config(
        settings.model_copy(update={"training": _resolve_objective(tokenizer, inputs)}),
        inputs.model_config,
        train_tokens=train_tokens,
        device=device,
        precision=settings.precision or select_default_precision(inputs.model_config, device),
        worker_count=worker_count,
    )
    default_budget = min(max(train_tokens // TRAIN_TOKENS_PER_ROW, _MIN_DEFAULT_BUDGET), DEFAULT_BUDGET)
    rules = build_token_rules(tokenizer, inputs)
    budget = resolve_budget(rules, inputs.vocabulary_settings, default_budget)
    shape = ModelShape.from_config(inputs.model_config)
    training = fit_train_config(training, settings, shape, budget, get_device_bytes(device))
    vocabulary = inputs.vocabulary_settings.model_copy(update={"budget": budget, "method": rules.method})
    return AdaptConfig(vocabulary, inputs.rule_settings, training, settings.train_more, bytes_per_token)


def build_token_rules(tokenizer: ModelTokenizer, options: AdaptOptions) -> TokenRules:
    """Without `--method`, use phrases where distillation can train them: next-token training cannot."""
    settings, is_distilled = options.vocabulary_settings, _resolve_objective(tokenizer, options) == "distill"
    use_phrases = is_distilled and "method" not in settings.model_fields_set and _supports_phrases(tokenizer)
    return TokenRules(tokenizer, "phrases" if use_phrases else settings.method, options.rule_settings)


def _supports_phrases(tokenizer: ModelTokenizer) -> bool:
    config = load_config(tokenizer.files.directory, tokenizer.files.name)
    return can_export_phrases(config) and has_phrase_pre_tokenizer(tokenizer)


def _resolve_objective(tokenizer: ModelTokenizer, options: AdaptOptions) -> str:
    """Return `--training` with its default applied, after checking it against `--new-tokens` and the model."""
    settings = options.train_settings
    can_distill = not tokenizer.files.is_encoder_decoder and options.vocabulary_settings.budget != 0
    default = "distill" if can_distill else "next-token"
    objective = default if settings.training == "default" else settings.training
    if objective == "distill" and not can_distill:
        raise VocabRayError("--training distill needs a causal model and a --budget above 0; use next-token.")
    if objective != "distill" and settings.new_tokens == "read":
        raise VocabRayError(f"--new-tokens read needs --training distill, and this run's training is {objective}.")
    return objective


def allocate_training_workers(settings: TrainerSettings, executor: Executor) -> tuple[str, int]:
    """Return the device and the worker count, after checking that the hardware can provide them."""
    gpu_count = executor.cluster.get_gpu_count()
    device = settings.device or ("cuda" if gpu_count else "cpu")
    worker_count = settings.workers or (max(gpu_count, 1) if device == "cuda" else 1)
    executor.cluster.validate_resources("Training", worker_count=worker_count, gpus_per_worker=int(device == "cuda"))
    return device, worker_count
