"""Resolving and validating everything that a recipe specifies, before any training or generation."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vocab_ray.data.pairs import Pair, spool_pairs
from vocab_ray.data.settings import PairSettings, TermSettings
from vocab_ray.data.terms import Term, read_terms
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.scoring import Scorer
from vocab_ray.evaluation.settings import ScoreSettings
from vocab_ray.experiments.recipe import BASE_SYSTEM, Recipe
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.metrics.registry import METRICS
from vocab_ray.pipeline.acceptance import load_acceptance_pairs
from vocab_ray.pipeline.config import AdaptInputs, resolve_adapt_inputs
from vocab_ray.pipeline.settings import AdaptOptions
from vocab_ray.progress import log_progress
from vocab_ray.settings import PathOrName, parse_section
from vocab_ray.storage.model_files import ModelFiles, find_model
from vocab_ray.storage.output_directory import validate_output_directory
from vocab_ray.storage.records import (
    concatenate_records,
    map_records,
)
from vocab_ray.summarization.chunking import split_source
from vocab_ray.summarization.demonstrations import find_retriever
from vocab_ray.summarization.prompts import PromptBuilder
from vocab_ray.summarization.settings import ExampleSettings, PromptSettings, SampleSettings, SplitSettings
from vocab_ray.summarization.splits import remove_test_overlap
from vocab_ray.summarization.stored_task import select_task, validate_prompt_format
from vocab_ray.summarization.task import Task
from vocab_ray.train.settings import FineTuneSettings


class _ModelSettings(EngineSettings):
    model: PathOrName


class _JudgeSettings(_ModelSettings, SampleSettings): ...


class SplitSection(NamedTuple):
    split: SplitSettings
    pairs: PairSettings


class _SummarizeSection(NamedTuple):
    prompt: PromptSettings
    engine: EngineSettings


class _FineTuneSection(NamedTuple):
    training: FineTuneSettings
    examples: ExampleSettings


class Judge(NamedTuple):
    generator: GeneratorSpec
    sample: SampleSettings


@dataclass(frozen=True, kw_only=True)
class ExperimentPlan:
    recipe: Recipe
    output_directory: Path
    base: ModelFiles
    task_name: str
    task: Task
    pairs: Sequence[Pair]
    given_test_count: int  # the last pairs, which come from `test_pairs`
    terms: list[Term]
    finetune_settings: FineTuneSettings
    example_settings: ExampleSettings
    split_settings: SplitSettings
    variants: dict[str, AdaptInputs]
    prompt_settings: PromptSettings
    engine_settings: EngineSettings
    retriever: ModelFiles | None
    generators: dict[str, GeneratorSpec]  # the base and the external models; variants are added after training
    scorer: Scorer
    include_training_data: bool
    judge: Judge | None

    def create_prompt_builder(self, generators: Iterable[GeneratorSpec]) -> PromptBuilder:
        encoders = [encoder for generator in generators if (encoder := generator.load_prompt_encoder())]
        return PromptBuilder(self.task, encoders, self.prompt_settings.max_characters)


def read_recipe_pairs(recipe: Recipe, task: Task, settings: PairSettings) -> tuple[Sequence[Pair], int]:
    pairs, test_pairs = (
        spool_pairs(names, settings, [*task.columns, "summary"]) if names else []
        for names in (recipe.pairs, recipe.test_pairs)
    )
    if not test_pairs:
        return pairs, 0
    train_pairs = remove_test_overlap(test_pairs, pairs)
    if excluded_count := len(pairs) - len(train_pairs):
        log_progress(f"{excluded_count:,} pairs are left out, as copies of test pairs or from their groups")
    if not train_pairs:
        raise VocabRayError("`test_pairs` needs other `pairs` to learn from.")
    all_pairs = concatenate_records(train_pairs, test_pairs)
    return map_records(lambda pair: pair | {"id": str(pair["id"])}, all_pairs), len(test_pairs)


def build_variant_inputs(
    recipe: Recipe, name: str, options: dict[str, Any], out: str | Path, command: str = "adapt"
) -> AdaptInputs:
    options = recipe.adapt | options
    parse_section(AdaptOptions, options, name)
    if misplaced := sorted(options.keys() & {"address", "tracking_uri", "dry_run"}):
        raise VocabRayError(f"{name}: {misplaced[0]} applies to the whole run; give it on the command line.")
    if not recipe.corpus:
        raise VocabRayError("The recipe has no corpus to train on; add `corpus:` or give --corpus.")
    return resolve_adapt_inputs(
        recipe.model, recipe.corpus, out, {"quote_examples": recipe.quote_examples} | options, command
    )


def _validate_api_keys(engines: Iterable[EngineSettings]) -> None:
    hosts: dict[str, str] = {}
    for engine in engines:
        if engine.endpoint and os.environ.get(engine.api_key_variable):
            host = urlsplit(engine.endpoint).netloc.rpartition("@")[2]
            if (other := hosts.setdefault(engine.api_key_variable, host)) != host:
                raise VocabRayError(f"{other} and {host} would get the same key; give each its own api_key_variable.")


def plan_experiment(recipe: Recipe) -> ExperimentPlan:
    # Validate every section first, since resolving a model can download it.
    split = parse_section(SplitSection, recipe.split, "split")
    prompt_settings, engine_settings = parse_section(_SummarizeSection, recipe.summarize, "summarize")
    score_settings = parse_section(ScoreSettings, recipe.score, "score")
    judge = parse_section(_JudgeSettings, recipe.judge, "judge") if recipe.judge else None
    engine_options = engine_settings.model_dump(exclude_unset=True)
    external_models = {
        name: parse_section(_ModelSettings, engine_options | options, name) for name, options in recipe.others.items()
    }
    if engine_settings.endpoint:
        raise VocabRayError("summarize: an endpoint belongs to one model; name it under `others`.")
    _validate_api_keys(filter(None, [*external_models.values(), judge]))
    if not (recipe.pairs or recipe.terms):
        raise VocabRayError("The recipe has nothing to test on; add `pairs:` or `terms:`, or give --pairs.")
    prompt_format = engine_settings.model_dump(exclude_unset=True, include={"chat", "context"})
    finetune = parse_section(_FineTuneSection, prompt_format | recipe.finetune, "finetune")
    if engine_settings.chat not in (None, finetune.training.chat):
        raise VocabRayError("`chat` differs between `finetune` and `summarize`; give it in one of them.")

    base = find_model(recipe.model, with_weights=False)
    task_name, task = select_task(recipe.task, base)
    pairs, given_test_count = read_recipe_pairs(recipe, task, split.pairs)
    output_directory = validate_output_directory(recipe.out, "run", base.directory)
    models = {BASE_SYSTEM: (recipe.model, engine_settings)}
    models |= {name: (settings.model, settings) for name, settings in external_models.items()}
    plan = ExperimentPlan(
        recipe=recipe,
        output_directory=output_directory,
        base=base,
        task_name=task_name,
        task=task,
        pairs=pairs,
        given_test_count=given_test_count,
        terms=read_terms(recipe.terms, TermSettings()) if recipe.terms else [],
        finetune_settings=finetune.training,
        example_settings=finetune.examples,
        split_settings=split.split,
        variants={
            name: build_variant_inputs(recipe, name, options, output_directory / "variants" / name)
            for name, options in recipe.variants.items()
        },
        prompt_settings=prompt_settings,
        engine_settings=engine_settings,
        retriever=find_retriever(prompt_settings.retriever or task.retriever) if recipe.has_demonstrations else None,
        scorer=Scorer.from_settings(score_settings, task, ["source", "summary"] if pairs else [], base),
        include_training_data=score_settings.include_training_data,
        judge=Judge(GeneratorSpec.from_model(judge.model, judge), judge) if judge else None,
        generators={name: replace(GeneratorSpec.from_model(*model), label=name) for name, model in models.items()},
    )
    _validate_plan(plan)
    return plan


def _validate_plan(plan: ExperimentPlan) -> None:
    if any(METRICS[metric].is_corpus_level for metric in plan.scorer.metrics) and len(plan.recipe.test_sets) > 1:
        raise VocabRayError("A correlation needs one test set; give `test_pairs:` or `splits: [random]`.")
    for inputs in plan.variants.values():
        load_acceptance_pairs(inputs)
    prompt_builder = plan.create_prompt_builder(plan.generators.values())
    if plan.pairs:
        for name, generator in plan.generators.items():
            if name != BASE_SYSTEM or not plan.recipe.has_finetune:
                validate_prompt_format(plan.task, generator.settings.chat, generator.files)
        split_source(prompt_builder, plan.pairs[0])
    if plan.judge:
        plan.judge.generator.load_prompt_encoder()
