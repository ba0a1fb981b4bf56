"""Running a recipe: from a corpus and pairs to a comparison of the base model and its variants."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.pairs import Pair, collect_pair_texts, compute_document_key, spool_written_pairs, write_pairs
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.definitions import evaluate_definition_retrieval, write_definition_results
from vocab_ray.evaluation.embeddings import select_demonstration_indices
from vocab_ray.evaluation.generation import allocate_replicas, create_jobs, predict_summaries, validate_endpoint
from vocab_ray.evaluation.judging import judge_systems, validate_judge_context
from vocab_ray.evaluation.leakage import find_leaked_pairs
from vocab_ray.evaluation.predictions import (
    Scores,
    SystemPredictions,
    compute_systems_fingerprint,
    exclude_unanswered,
    has_result,
    sample_indices,
    sample_systems,
    select_rows,
)
from vocab_ray.evaluation.splits import SPLITS_FILE, write_splits
from vocab_ray.experiments.comparison import ExperimentResults, build_experiment_metrics, get_unique_indices
from vocab_ray.experiments.plan import ExperimentPlan, plan_experiment
from vocab_ray.experiments.recipe import BASE_SYSTEM, Recipe
from vocab_ray.experiments.report import render_experiment_report
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.output_cache import OutputCache
from vocab_ray.pipeline.adapt import run_adapt_pipeline
from vocab_ray.pipeline.estimate import estimate_adapt_run
from vocab_ray.pipeline.finetune import FineTuneData, create_training_prompt_encoder, run_finetune_pipeline
from vocab_ray.progress import log_progress
from vocab_ray.reporting.acceptance import format_verdict_label
from vocab_ray.results import (
    AdaptMetrics,
    DefinitionsMetrics,
    DefinitionsResult,
    ExperimentMetrics,
    ExperimentResult,
    RunResult,
    SplitsMetrics,
)
from vocab_ray.storage import remote
from vocab_ray.storage.files import compute_fingerprint, read_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.output_directory import REPORT_FILE, lock_output_directory, write_results
from vocab_ray.storage.records import (
    compute_records_fingerprint,
    concatenate_records,
    filter_records,
    map_records,
    select_records,
    spool_records,
)
from vocab_ray.storage.stage_cache import StageCache, make_json_stage
from vocab_ray.summarization.demonstrations import get_demonstrations
from vocab_ray.summarization.examples import select_whole_pairs, validate_characters
from vocab_ray.summarization.settings import SampleSettings
from vocab_ray.tracking import Tracker


def run_recipe(recipe: Recipe, executor: Executor) -> RunResult:
    plan = plan_experiment(recipe)
    for generator in (*plan.generators.values(), *([plan.judge.generator] if plan.judge else [])):
        if generator.settings.endpoint:
            validate_endpoint(generator)
        else:
            allocate_replicas(generator, executor)
    if recipe.dry_run:
        estimates = {name: estimate_adapt_run(inputs, executor) for name, inputs in plan.variants.items()}
        return {"dry_run": True, "variants": estimates}
    with lock_output_directory(plan.output_directory, "run"):
        executor.cluster.validate_shared_path(plan.output_directory)
        tracker = Tracker(recipe.tracking_uri, plan.output_directory)
        parameters = {"model": plan.base.public_name, "task": plan.task_name, "variants": ", ".join(plan.variants)}
        with tracker.start_run(compute_fingerprint(recipe.model_dump()), parameters):
            experiment = _Experiment(plan, executor, tracker, StageCache(plan.output_directory, is_shared=True))
            return experiment.compare_summaries() if plan.pairs else experiment.compare_definitions()


@dataclass(frozen=True)
class _Splits:
    metrics: SplitsMetrics
    train_pairs: dict[str, Sequence[Pair]]  # by split
    test_pairs: dict[str, Sequence[Pair]]  # by split, limited to `test_documents`
    held_out_pairs: Sequence[Pair]  # the complete test sets, so that a larger `test_documents` needs no retraining
    finetune_pairs: Sequence[Pair]  # in no test set

    @cached_property
    def test_rows(self) -> Sequence[Pair]:
        return spool_records(pair | {"split": name} for name, pairs in self.test_pairs.items() for pair in pairs)


@dataclass(frozen=True)
class _Experiment:
    plan: ExperimentPlan
    executor: Executor
    tracker: Tracker
    stage_cache: StageCache

    @property
    def output_cache(self) -> OutputCache:
        return OutputCache(self.stage_cache.root / "outputs")

    def compare_definitions(self) -> DefinitionsResult:
        metrics = self._rank_definitions(self._create_generators(self._adapt_variants([])))
        self.tracker.log_result(metrics["models"], write_definition_results(metrics, self.plan.output_directory))
        return {"out": remote.format_path(self.plan.output_directory), **metrics}

    def compare_summaries(self) -> ExperimentResult:
        plan, splits = self.plan, self._split_pairs()
        self._validate_inputs(splits.test_rows, splits.finetune_pairs)
        demonstrations = self._select_demonstrations(splits)
        adapt_metrics = self._adapt_variants(collect_pair_texts(splits.held_out_pairs))
        generators = self._create_generators(adapt_metrics)
        definition_metrics = self._rank_definitions(generators) if plan.terms else None
        if plan.recipe.has_finetune:
            generators = self._finetune_models(generators, splits.finetune_pairs)
        generators |= {name: generator for name, generator in plan.generators.items() if name != BASE_SYSTEM}
        predictions = self._generate_summaries(generators, splits.test_rows, demonstrations)
        systems, unanswered_counts = _select_answered_rows(predictions, plan.recipe.test_sets)
        scores, ratings = self._score_systems(systems), self._judge_systems(systems)
        results = ExperimentResults(
            generators, adapt_metrics, systems, scores, ratings, definition_metrics, unanswered_counts
        )
        metrics = build_experiment_metrics(plan, splits.metrics, results)
        self._write_results(metrics, results)
        return {"out": remote.format_path(plan.output_directory), **metrics}

    def _split_pairs(self) -> _Splits:
        plan, settings = self.plan, self.plan.split_settings
        inputs = [
            compute_records_fingerprint(plan.pairs),
            plan.given_test_count,
            plan.base.get_version(),
            settings.model_dump(),
        ]
        write = partial(
            write_splits, plan.base, plan.pairs, settings, self.executor, given_test_count=plan.given_test_count
        )
        stage = self.stage_cache.run_stage("splits", inputs, write, output_directory=plan.output_directory / "splits")
        directory = remote.download_files(stage.directory)
        train_pairs, test_pairs = (
            {name: spool_written_pairs(directory / name / file) for name in plan.recipe.test_sets}
            for file in ("train.parquet", "test.parquet")
        )
        sample = SampleSettings(documents=plan.recipe.test_documents, seed=settings.seed)
        held_out = concatenate_records(*test_pairs.values())
        held_out_keys = set(map(compute_document_key, held_out))
        return _Splits(
            read_json(directory / SPLITS_FILE),
            train_pairs,
            sample_systems(test_pairs, sample),
            held_out,
            filter_records(lambda pair: compute_document_key(pair) not in held_out_keys, plan.pairs),
        )

    def _validate_inputs(self, test_rows: Sequence[Pair], training_pairs: Sequence[Pair]) -> None:
        """Check the test pairs against the existing models' training data, contexts and alphabet, before training."""
        plan = self.plan
        for name, generator in plan.generators.items():
            if (
                generator.files
                and not plan.include_training_data
                and any(find_leaked_pairs(generator.files, test_rows))
            ):
                raise VocabRayError(
                    f"The model {name} was trained on some of the test pairs. Test on other pairs, or add "
                    "`include_training_data: true` under `score`."
                )
        if plan.recipe.has_finetune:
            encoder = create_training_prompt_encoder(plan.base, plan.finetune_settings)
            validate_characters(encoder, plan.task, training_pairs, plan.example_settings.allow_unknown_characters)
            select_whole_pairs(plan.task, [encoder], training_pairs)
        create_jobs(
            plan.create_prompt_builder(plan.generators.values()), test_rows, [None] * len(test_rows), is_chat=False
        )
        if plan.judge:  # the reference approximates the summaries, which do not exist yet
            rows = select_records(test_rows, _sample_judged_indices(test_rows, plan.judge.sample))
            rows = map_records(lambda row: row | {"prediction": row["summary"]}, rows)
            validate_judge_context(plan.judge.generator, rows)

    def _run_cached(self, name: str, inputs: Any, compute: Callable[[], Any]) -> Any:
        return self.stage_cache.run_stage(name, inputs, make_json_stage(compute)).read_result()

    def _select_demonstrations(self, splits: _Splits) -> Sequence[Pair | None]:
        if not self.plan.recipe.has_demonstrations:
            return [None] * len(splits.test_rows)
        retriever = self.plan.retriever
        searches = [(splits.train_pairs[name], pairs) for name, pairs in splits.test_pairs.items()]
        inputs = [[*map(compute_records_fingerprint, chain(*searches))], retriever and retriever.get_version()]
        select = partial(select_demonstration_indices, retriever, searches, self.executor)
        indices = self._run_cached("demonstrations", inputs, select)
        return concatenate_records(*map(get_demonstrations, (pool for pool, _ in searches), indices))

    def _adapt_variants(self, test_texts: list[str]) -> dict[str, AdaptMetrics]:
        metrics = {}
        for name, inputs in self.plan.variants.items():
            log_progress(f"Adapting: {name}")
            with lock_output_directory(inputs.output_directory, "adapt"):
                inputs = replace(inputs, decontamination_texts=inputs.decontamination_texts + test_texts)
                metrics[name] = run_adapt_pipeline(
                    inputs, self.executor, self.tracker.create_child(name), self.stage_cache
                )
            log_progress(f"Acceptance check of {name}: {format_verdict_label(metrics[name]['acceptance'])}")
        return metrics

    def _create_generator(self, run_directory: Path) -> GeneratorSpec:
        generator = GeneratorSpec.from_model(remote.format_path(run_directory / "model"), self.plan.engine_settings)
        return replace(generator, label=run_directory.name)

    def _create_generators(self, variants: Iterable[str]) -> dict[str, GeneratorSpec]:
        adapted = {name: self._create_generator(self.plan.output_directory / "variants" / name) for name in variants}
        return {BASE_SYSTEM: self.plan.generators[BASE_SYSTEM], **adapted}

    def _rank_definitions(self, generators: dict[str, GeneratorSpec]) -> DefinitionsMetrics:
        return evaluate_definition_retrieval(_get_files(generators), self.plan.terms, self.executor, self.stage_cache)

    def _finetune_models(self, generators: dict[str, GeneratorSpec], pairs: Sequence[Pair]) -> dict[str, GeneratorSpec]:
        plan, models, finetuned = self.plan, _get_files(generators), {}
        encoders = [create_training_prompt_encoder(files, plan.finetune_settings) for files in models.values()]
        selected = select_whole_pairs(plan.task, encoders, pairs)  # the same pairs for every model
        data = FineTuneData(plan.task_name, plan.task, selected, len(pairs) - len(selected))
        for name, files in models.items():
            log_progress(f"Fine-tuning: {name}")
            with lock_output_directory(directory := plan.output_directory / "finetuned" / name, "finetune"):
                tracker = self.tracker.create_child(f"{name}, fine-tuned")
                run_finetune_pipeline(files, data, plan.finetune_settings, self.executor, tracker, directory)
            finetuned[name] = replace(self._create_generator(directory), name=generators[name].name)
        return finetuned

    def _generate_summaries(
        self, generators: dict[str, GeneratorSpec], test_rows: Sequence[Pair], demonstrations: Sequence[Pair | None]
    ) -> SystemPredictions:
        builder, systems = self.plan.create_prompt_builder(generators.values()), {}
        for name, generator in generators.items():
            systems[name] = predict_summaries(
                generator, builder, test_rows, demonstrations, self.output_cache, self.executor
            )
            for split in self.plan.recipe.test_sets:
                rows = spool_records(row for row in systems[name] if row["split"] == split)
                write_pairs(rows, self.plan.output_directory / "summaries" / split / f"{name}.parquet")
        remote.upload_files(self.plan.output_directory / "summaries")
        return systems

    def _score_systems(self, systems: SystemPredictions) -> dict[str, Scores]:
        log_progress("Scoring")
        # `build_experiment_metrics` computes fragment_score with each system's tokenizer.
        scorer = replace(
            self.plan.scorer, metrics=[name for name in self.plan.scorer.metrics if name != "fragment_score"]
        )
        score = partial(scorer.score_systems, systems, self.executor)
        return self._run_cached("scores", [compute_systems_fingerprint(systems), scorer.get_version()], score)

    def _judge_systems(self, systems: SystemPredictions) -> dict[str, Scores]:
        if not (judge := self.plan.judge):
            return {}
        sampled = select_rows(systems, _sample_judged_indices(systems[BASE_SYSTEM], judge.sample))
        return judge_systems(judge.generator, sampled, self.output_cache, self.executor)

    def _write_results(self, metrics: ExperimentMetrics, results: ExperimentResults) -> None:
        directory, quote_examples = self.plan.output_directory, self.plan.recipe.quote_examples
        files = write_results(
            directory, metrics, render_experiment_report(metrics, results if quote_examples else None)
        )
        if quote_examples:
            (directory / REPORT_FILE).chmod(0o600)  # it quotes documents
        scores = {
            name: {split: split_metrics["scores"] for split, split_metrics in system["splits"].items()}
            for name, system in metrics["systems"].items()
        }
        self.tracker.log_result(scores, files)


def _get_files(generators: dict[str, GeneratorSpec]) -> dict[str, ModelFiles]:
    return {name: generator.files for name, generator in generators.items() if generator.files}


def _select_answered_rows(
    predictions: SystemPredictions, split_names: Iterable[str]
) -> tuple[SystemPredictions, dict[str, int]]:
    """Return the documents that every system answered, and each system's count of distinct unanswered documents."""
    systems, _ = exclude_unanswered(predictions)
    if empty_splits := set(split_names) - {row["split"] for row in systems[BASE_SYSTEM]}:
        raise VocabRayError(f"No document of the test set {min(empty_splits)} has a summary from every system.")
    return systems, {name: len(get_unique_indices([*filterfalse(has_result, predictions[name])])) for name in systems}


def _sample_judged_indices(rows: Sequence[Pair], sample: SampleSettings) -> list[int]:
    distinct = get_unique_indices(rows)
    return [distinct[index] for index in sample_indices(len(distinct), sample)]
