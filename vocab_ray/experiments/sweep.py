"""Training the trials of a sweep concurrently, and recommending one."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import yaml

from vocab_ray.acceptance.verdict import build_unchecked_metrics
from vocab_ray.cluster.executor import Executor
from vocab_ray.cluster.tune import run_trials
from vocab_ray.data.pairs import Pair, collect_pair_texts
from vocab_ray.errors import VocabRayError
from vocab_ray.experiments.plan import SplitSection, build_variant_inputs, read_recipe_pairs
from vocab_ray.experiments.recipe import Recipe, resolve_paths
from vocab_ray.experiments.search import FINISHED_OUTCOMES, SearchSettings, TrialCurve, select_best_trial
from vocab_ray.model.loading import ModelLoader
from vocab_ray.pipeline.acceptance import get_passage_count, load_acceptance_pairs, run_base_acceptance
from vocab_ray.pipeline.adapt import read_corpora, select_vocabularies
from vocab_ray.pipeline.config import AdaptInputs, build_token_rules, resolve_adapt_config
from vocab_ray.pipeline.settings import AdaptOptions
from vocab_ray.pipeline.stages.acceptance import AcceptanceBaseline
from vocab_ray.pipeline.stages.base import StageRunner
from vocab_ray.pipeline.stages.export import TrialAcceptanceStage
from vocab_ray.pipeline.stages.training_round import TrainingStage
from vocab_ray.pipeline.training_inputs import prepare_training
from vocab_ray.progress import log_progress
from vocab_ray.reporting.acceptance import format_verdict_label
from vocab_ray.reporting.html import render_sweep_report
from vocab_ray.reporting.plots import plot_trade_off, render_inline_svg
from vocab_ray.results import SWEEP_METRICS_VERSION, AcceptanceMetrics, SweepMetrics, TrialMetrics, VocabularyMetrics
from vocab_ray.settings import parse_section
from vocab_ray.storage import remote
from vocab_ray.storage.files import write_text
from vocab_ray.storage.output_directory import write_results
from vocab_ray.storage.stage_cache import StageCache, StageOutput
from vocab_ray.summarization.settings import DEFAULT_TASK
from vocab_ray.summarization.splits import measure_pairs, select_test_indices
from vocab_ray.summarization.task import load_task
from vocab_ray.tracking import Tracker
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.job import TrainingJob
from vocab_ray.train.trainer import run_training_job
from vocab_ray.vocabulary.choosing import validate_vocabulary_settings
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

RECIPE_FILE, PLOT_FILE = "recommended.yaml", "sweep.png"
_SUMMARY_KEYS = ("ratio", "tokens_saved_percent", "parameters_added")


@dataclass
class _Trial:
    options: dict[str, Any]  # the sampled ones
    settings: dict[str, Any]
    vocabulary: VocabularyMetrics
    job: TrainingJob
    base_bits_per_byte: float
    state: TrainingState
    stage: TrainingStage
    output: StageOutput
    base: ModelLoader
    acceptance_baseline: AcceptanceBaseline | None

    def get_curve(self) -> TrialCurve:
        tokens = [point["tokens"] for point in self.state.curve]
        ratios = [point["bits_per_byte"] / self.base_bits_per_byte for point in self.state.curve]
        return TrialCurve(self.vocabulary["tokens_saved_percent"], tokens, ratios)

    def reload_state(self) -> None:
        self.state = TrainingState.load(self.job.output_directory)

    def check_acceptance(self, stages: StageRunner) -> AcceptanceMetrics | None:
        if self.state.outcome not in FINISHED_OUTCOMES:
            return None
        if self.acceptance_baseline is None:
            return build_unchecked_metrics()
        checkpoint = self.stage.load_checkpoint(self.output)
        stage = TrialAcceptanceStage(base=self.base, checkpoint=checkpoint, baseline=self.acceptance_baseline)
        return stages.run(stage).read_result()


def build_trial_inputs(recipe: Recipe, search: SearchSettings) -> list[AdaptInputs]:
    sampled_options = search.sample_trial_options()
    shared = build_variant_inputs(recipe, "sweep", sampled_options[0], recipe.out, command="sweep")
    training = shared.train_settings
    if (training.workers or 1) > 1 or training.zero_stage or training.train_more:
        raise VocabRayError("A trial is one round on one worker; remove workers, zero_stage and train_more.")
    if recipe.pairs:  # no setting may be selected on what `run` will test
        test_texts = collect_pair_texts(_select_test_pairs(recipe, shared.tokenizer))
        shared = replace(shared, decontamination_texts=shared.decontamination_texts + test_texts)
    parsed = [parse_section(AdaptOptions, recipe.adapt | each | {"workers": 1}, "sweep") for each in sampled_options]
    for options in {options.vocabulary_settings: options for options in parsed}.values():
        rules = build_token_rules(shared.tokenizer, options)
        validate_vocabulary_settings(shared.tokenizer, rules, options.vocabulary_settings)
    return [replace(shared, **vars(options)) for options in parsed]


def run_sweep(
    recipe: Recipe, search: SearchSettings, trial_inputs: list[AdaptInputs], executor: Executor, tracker: Tracker
) -> SweepMetrics:
    output_directory = trial_inputs[0].output_directory
    stages = StageRunner(StageCache(output_directory, is_shared=True), executor)
    results = _train_trials(_prepare_trials(search, trial_inputs, stages), search, stages, tracker)
    if not (best := select_best_trial(results, search.max_ratio)):
        raise VocabRayError("Every trial diverged; lower the learning rates.")
    metrics = SweepMetrics(
        format_version=SWEEP_METRICS_VERSION,
        model=trial_inputs[0].tokenizer.files.public_name,
        max_ratio=search.max_ratio,
        recommended=best["number"],
        trials=results,
    )
    figure = plot_trade_off(metrics)
    figure.savefig(output_directory / PLOT_FILE, dpi=160)
    write_text(output_directory / RECIPE_FILE, _format_recommended_recipe(recipe, best["choice"]))
    for name in (PLOT_FILE, RECIPE_FILE):
        remote.upload_files(output_directory / name)
    paths = write_results(output_directory, metrics, render_sweep_report(metrics, render_inline_svg(figure)))
    summary = {name: value for name, value in best.items() if name in _SUMMARY_KEYS}
    tracker.log_result(summary, [*paths, output_directory / PLOT_FILE])
    return metrics


def _select_test_pairs(recipe: Recipe, tokenizer: ModelTokenizer) -> Sequence[Pair]:
    section = parse_section(SplitSection, recipe.split, "split")
    pairs, given_test_count = read_recipe_pairs(recipe, load_task(recipe.task or DEFAULT_TASK), section.pairs)
    if given_test_count:
        return pairs[-given_test_count:]
    test_indices = select_test_indices(pairs, measure_pairs(tokenizer, pairs), section.split)
    return [pairs[index] for name in recipe.splits for index in test_indices[name]]


def _prepare_trials(search: SearchSettings, trial_inputs: list[AdaptInputs], stages: StageRunner) -> list[_Trial]:
    """Run the stages before training. Options that resolve to the same job give one trial."""
    shared_inputs, pairs = load_acceptance_pairs(trial_inputs[0])
    context = read_corpora(shared_inputs, stages)
    passage_count = get_passage_count(shared_inputs, context.config.training)
    # The test documents are left for the check of the recommended recipe.
    baseline = run_base_acceptance(context, "validation", passage_count, pairs)
    configs = [resolve_adapt_config(inputs, context.corpus, stages.executor) for inputs in trial_inputs]
    variants = list(dict.fromkeys(config.vocabulary for config in configs))
    vocabularies = dict(zip(variants, select_vocabularies(context, variants), strict=True))
    trials: dict[Path, _Trial] = {}
    for options, config in zip(search.sample_trial_options(), configs, strict=True):
        vocabulary = vocabularies[config.vocabulary]
        (stage,) = prepare_training(replace(context, config=config), vocabulary)
        output = stages.cache.get_keyed_output("trial", stage.serialize_inputs())
        if (directory := output.directory) not in trials:
            job, state = stage.build_job(directory), TrainingState.load(directory)
            metrics = vocabulary.read_result()
            trials[directory] = _Trial(
                options,
                config.to_settings(),
                metrics,
                job,
                cast(float, stage.base_bits_per_byte),
                state,
                stage,
                output,
                context.base,
                baseline,
            )
    return list(trials.values())


def _train_trials(
    trials: list[_Trial], search: SearchSettings, stages: StageRunner, tracker: Tracker
) -> list[TrialMetrics]:
    trackers, jobs = [tracker.create_child(f"trial {i + 1}") for i in range(len(trials))], [t.job for t in trials]

    def should_prune(trial: _Trial) -> bool:
        """Decide from the stored curves alone, so that a resumed sweep prunes the same trials."""
        curve = trial.get_curve()
        is_running = len(curve.tokens) > 1 and not trial.state.outcome
        return is_running and any(curve.is_dominated_by(other.get_curve(), search.margin) for other in trials)

    def handle_evaluation(index: int) -> bool:
        (trial := trials[index]).reload_state()
        trackers[index].log_curve(trial.state.curve)
        curve, is_pruned = trial.get_curve(), should_prune(trial)
        if curve.tokens:
            suffix = "; stopped, since another saves as much and does better" * is_pruned
            progress = f"after {curve.tokens[-1]:,} tokens: {curve.ratios[-1]:.3f} of the base"
            log_progress(f"Trial {index + 1}, {progress}{suffix}")
        return is_pruned

    pending = [index for index, trial in enumerate(trials) if not (trial.state.outcome or should_prune(trial))]
    log_progress(f"{len(pending)} of {len(trials)} trials to train")
    with ExitStack() as runs:
        for trial, child in zip(trials, trackers, strict=True):
            runs.enter_context(child.start_run(trial.job.output_directory.name, trial.settings))
        if pending:
            run_trials(
                stages.executor.cluster,
                lambda index, report: run_training_job(jobs[index], lambda _: report()),
                pending,
                handle_evaluation,
                max_concurrent_trials=search.at_once,
                use_gpu=jobs[0].config.device == "cuda",
                storage_directory=stages.cache.root / "tune",
            )
        return [_record_trial(index + 1, trial, stages, trackers[index]) for index, trial in enumerate(trials)]


def _record_trial(number: int, trial: _Trial, stages: StageRunner, tracker: Tracker) -> TrialMetrics:
    trial.reload_state()
    curve, acceptance = trial.state.curve, trial.check_acceptance(stages)
    log_progress(f"Trial {number}'s acceptance check: {format_verdict_label(acceptance)}")
    metrics = TrialMetrics(
        number=number,
        choice=trial.options,
        outcome=trial.state.outcome or "given up",
        rows=trial.vocabulary["rows"],
        parameters_added=trial.vocabulary["parameters_added"],
        tokens_saved_percent=trial.vocabulary["tokens_saved_percent"],
        ratio=min(trial.get_curve().ratios, default=None),
        acceptance=acceptance,
        tokens=curve[-1]["tokens"] if curve else 0,
        seconds=curve[-1]["seconds"] if curve else 0,
    )
    tracker.log_curve(curve)
    tracker.log_result({name: value for name, value in metrics.items() if name not in ("number", "choice")}, [])
    return metrics


def _format_recommended_recipe(recipe: Recipe, options: dict[str, Any]) -> str:
    content = recipe.model_dump(mode="json", exclude_unset=True, exclude={"sweep", "out", "dry_run", "tracking_uri"})
    content["variants"] = {"pretraining": {"budget": 0}, "recommended": options}
    # Absolute paths, so that it runs from any directory.
    content = resolve_paths({"format_version": recipe.format_version} | content, Path.cwd())
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
