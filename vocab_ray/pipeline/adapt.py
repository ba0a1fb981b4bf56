"""The stages of `adapt`, in order. `run_adapt_pipeline` is the outline; `sweep` reuses the steps before training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.metrics.bits_per_byte import Passage
from vocab_ray.model.loading import ModelLoader
from vocab_ray.model.placement import count_required_gpus
from vocab_ray.pipeline.acceptance import get_passage_count, load_acceptance_pairs, run_base_acceptance
from vocab_ray.pipeline.config import AdaptInputs, resolve_adapt_config
from vocab_ray.pipeline.context import AdaptContext
from vocab_ray.pipeline.continuation import resolve_continuation
from vocab_ray.pipeline.stages.base import StageRunner, load_tokenizer
from vocab_ray.pipeline.stages.corpus import CorpusStage, CountStage
from vocab_ray.pipeline.stages.export import AdaptExportStage
from vocab_ray.pipeline.stages.general_text import SamplingStage
from vocab_ray.pipeline.stages.scoring import BaseScoringStage
from vocab_ray.pipeline.stages.token_selection import TokenSelectionStage
from vocab_ray.pipeline.stages.training import build_training_metrics
from vocab_ray.pipeline.training_inputs import (
    get_calibration_tokens,
    prepare_training,
    sample_texts,
    split_context_passages,
)
from vocab_ray.reporting.html import render_adapt_report, select_example_sentences
from vocab_ray.results import ADAPT_METRICS_VERSION, AdaptMetrics
from vocab_ray.storage import remote
from vocab_ray.storage.files import compute_fingerprint, read_versioned_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.output_directory import METRICS_FILE, write_results
from vocab_ray.storage.stage_cache import StageCache, StageOutput
from vocab_ray.tracking import Tracker
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.memory import ModelShape
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.settings import VocabularySettings
from vocab_ray.vocabulary.spans import SpanSplitter


def run_adapt_pipeline(
    inputs: AdaptInputs, executor: Executor, tracker: Tracker, cache: StageCache | None = None
) -> AdaptMetrics:
    """Run the stages that `cache` lacks. A shared `cache` holds only those before training."""
    inputs, acceptance_pairs = load_acceptance_pairs(inputs)
    cache = cache or StageCache(inputs.output_directory)
    output_stages = StageRunner(StageCache(inputs.output_directory) if cache.is_shared else cache, executor)
    continuation = None if cache.is_shared else resolve_continuation(inputs, cache)
    if continuation:
        inputs = continuation.apply_settings(inputs)

    context = read_corpora(inputs, StageRunner(cache, executor))
    (vocabulary,) = select_vocabularies(context, [context.config.vocabulary])
    test_passages = select_test_passages(context)
    baseline = context.stages.run(BaseScoringStage(name="baseline", base=context.base, passages=test_passages))
    passage_count = get_passage_count(inputs, context.config.training)
    acceptance_baseline = run_base_acceptance(context, "test", passage_count, acceptance_pairs)
    rounds = prepare_training(context, vocabulary)
    base_bits_per_byte = cast(float, rounds[0].base_bits_per_byte)

    settings = context.config.to_settings() | {"acceptance_documents": passage_count}
    with tracker.start_run(compute_fingerprint(vocabulary.key, baseline.key, settings), settings):
        outputs = continuation.list_rounds(cache) if continuation else []
        for stage in rounds[len(outputs) :]:
            stage = replace(stage, previous_rounds=[*outputs], tracker=tracker)
            outputs.append(output_stages.resume(stage))
        states, edit = [TrainingState.load(output.directory) for output in outputs], rounds[0].edit
        calibration_tokens = get_calibration_tokens(edit, context.config.training)
        export = AdaptExportStage(
            base=context.base,
            checkpoint=rounds[-1].load_checkpoint(outputs[-1]),
            corpus=context.corpus,
            test_passages=test_passages,
            is_general_text_sampled=not context.general_corpus,
            base_scores=baseline.read_result(),
            acceptance_baseline=acceptance_baseline,
            training_metrics=build_training_metrics(states, calibration_tokens, base_bits_per_byte),
            settings=settings,
        )
        model = output_stages.run(export, inputs.output_directory / "model")
        return _write_report(inputs, context.corpus, edit, model, tracker)


def read_corpora(inputs: AdaptInputs, stages: StageRunner) -> AdaptContext:
    files, vocabulary, cluster = inputs.tokenizer.files, inputs.vocabulary_settings, stages.executor.cluster
    list_files = (vocabulary.include, vocabulary.slots_file, vocabulary.word_list, inputs.rule_settings.exclude)
    for path in filter(None, (stages.cache.root.parent, None if files.is_from_hub else files.directory, *list_files)):
        cluster.validate_shared_path(path)
    stage = CorpusStage(
        sources=inputs.sources,
        settings=inputs.corpus_settings,
        decontamination_texts=inputs.decontamination_texts,
        executor=stages.executor,
    )
    corpus, general_corpus = Corpus.open(stages.run(stage).directory), None
    config = resolve_adapt_config(inputs, corpus, stages.executor)
    if inputs.general_sources:
        stage = replace(stage, name="general-corpus", sources=inputs.general_sources, settings=CorpusSettings())
        general_corpus = Corpus.open(stages.run(stage).directory)
        general_corpus.validate_split()
    if not cluster.is_external:
        files.download(weights="safetensors")  # last, after every cheaper check
    training = config.training
    weight_bytes = (
        ModelShape.from_config(inputs.model_config).parameter_count * getattr(torch, training.precision).itemsize
    )
    base = ModelLoader(
        files, training.device, training.precision, min(count_required_gpus(weight_bytes), training.workers)
    )
    return AdaptContext(stages, config, base, inputs.tokenizer, corpus, general_corpus)


def select_vocabularies(context: AdaptContext, variants: Sequence[VocabularySettings]) -> list[StageOutput]:
    stages, corpus, rules = context.stages, context.corpus, context.config.rules
    splitter = SpanSplitter.from_tokenizer(context.tokenizer)
    counts = stages.run(
        CountStage(corpus=corpus, splitter=splitter, min_documents=rules.min_documents, executor=stages.executor)
    )
    output = stages.run(
        TokenSelectionStage(base=context.base, corpus=corpus, counts=counts, variants=variants, rule_settings=rules)
    )
    return [StageOutput(output.directory / str(i), compute_fingerprint(output.key, i)) for i in range(len(variants))]


def select_test_passages(context: AdaptContext) -> dict[str, list[Passage]]:
    token_count = context.config.training.eval_tokens
    if context.general_corpus:
        general_texts = context.general_corpus.read_held_out()
    else:
        stage = SamplingStage(name="general", base=context.base, prose_tokens=token_count // 8)
        general_texts = sample_texts(context, stage)["prose"]
    passages = {
        "domain": split_context_passages(context, context.corpus.read_held_out("test"), token_count),
        "general": split_context_passages(context, general_texts, token_count // 4),
    }
    return {name: passage_set for name, passage_set in passages.items() if passage_set}


def _write_report(
    inputs: AdaptInputs, corpus: Corpus, edit: VocabularyEdit, model: StageOutput, tracker: Tracker
) -> AdaptMetrics:
    metrics_path, examples = remote.download_files(model.directory / METRICS_FILE), []
    metrics = cast(AdaptMetrics, read_versioned_json(metrics_path, ADAPT_METRICS_VERSION))
    if inputs.run_settings.quote_examples:
        tokenizer = load_tokenizer(ModelFiles.from_directory(model.directory))
        examples = select_example_sentences(inputs.tokenizer, tokenizer, edit, corpus.read_held_out("test"))
    report = render_adapt_report(metrics, inputs.tokenizer, edit, examples)
    paths = write_results(inputs.output_directory, metrics, report)
    tracker.log_curve(metrics["training"]["curve"])
    tracker.log_result(
        {name: metrics.get(name) for name in ("acceptance", "vocabulary", "bits_per_byte", "chat")}, paths
    )
    return metrics
