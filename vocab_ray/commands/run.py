"""`run`: from a corpus and pairs to a comparison of the base model and its variants on summarization."""

from typing import Unpack

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import RunKeywords
from vocab_ray.commands.options import RecipeOptions
from vocab_ray.experiments.recipe import load_recipe
from vocab_ray.experiments.runner import run_recipe
from vocab_ray.results import RunResult
from vocab_ray.settings import StrPath, parse_options


def run(recipe: StrPath, **options: Unpack[RunKeywords]) -> RunResult:
    """Run a recipe: write its splits, variants, summaries, `report.html` and `metrics.json`.

    Args:
        recipe: The path of a YAML file.
        **options: See `vocab-ray run --help`, or docs/options.md.

    Returns:
        The content of `metrics.json`, and `out`; for a recipe without pairs, that of `definitions`. With `dry_run`, an
        estimate for each variant.

    Raises:
        VocabRayError: The recipe, an option or an input is invalid, or a stage fails.
    """
    settings = parse_options(RecipeOptions, options)
    with open_executor(settings.cluster) as executor:
        return run_recipe(load_recipe(recipe, settings.overrides, settings.report), executor)
