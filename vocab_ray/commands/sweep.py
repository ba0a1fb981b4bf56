"""`sweep`: train many settings concurrently, and recommend the one that saves most without losing quality."""

import time
from typing import Unpack

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import SweepKeywords
from vocab_ray.commands.options import RecipeOptions
from vocab_ray.experiments.recipe import load_recipe
from vocab_ray.experiments.search import SearchSettings
from vocab_ray.results import SweepEstimate, SweepResult
from vocab_ray.settings import StrPath, parse_options, parse_section
from vocab_ray.storage import remote
from vocab_ray.storage.files import compute_fingerprint
from vocab_ray.storage.output_directory import lock_output_directory
from vocab_ray.tracking import Tracker, preload_tracking


def sweep(recipe: StrPath, **options: Unpack[SweepKeywords]) -> SweepResult | SweepEstimate:
    """Train a recipe's trials, and write `report.html`, `sweep.png`, `metrics.json` and `recommended.yaml`.

    Args:
        recipe: The path of a YAML file.
        **options: See `vocab-ray sweep --help`, or docs/options.md.

    Returns:
        The content of `metrics.json`, `out` and `seconds`. With `dry_run`, an estimate for the first trial.

    Raises:
        VocabRayError: The recipe, an option or an input is invalid, or every trial diverges.
    """
    start_time = time.perf_counter()
    settings = parse_options(RecipeOptions, options)
    parsed_recipe = load_recipe(recipe, settings.overrides, settings.report)
    search = parse_section(SearchSettings, parsed_recipe.sweep, "sweep")
    if not parsed_recipe.dry_run:
        preload_tracking(parsed_recipe.tracking_uri)
    # These import torch, which overlaps with the preloading.
    from vocab_ray.experiments.sweep import build_trial_inputs, run_sweep
    from vocab_ray.pipeline.estimate import estimate_adapt_run

    with open_executor(settings.cluster) as executor:
        trial_inputs = build_trial_inputs(parsed_recipe, search)
        if parsed_recipe.dry_run:
            return {"dry_run": True, "trials": len(trial_inputs), "each": estimate_adapt_run(trial_inputs[0], executor)}
        with lock_output_directory(output_directory := trial_inputs[0].output_directory, "sweep"):
            tracker = Tracker(parsed_recipe.tracking_uri, output_directory)
            with tracker.start_run(compute_fingerprint(parsed_recipe.model_dump()), search.model_dump()):
                metrics = run_sweep(parsed_recipe, search, trial_inputs, executor, tracker)
    return {"out": remote.format_path(output_directory), **metrics, "seconds": time.perf_counter() - start_time}
