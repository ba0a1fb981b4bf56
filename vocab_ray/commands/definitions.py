"""`definitions`: definition retrieval with a model's hidden states (Lanz and Pecina)"""

from contextlib import nullcontext
from typing import Unpack

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import DefinitionsKeywords
from vocab_ray.commands.options import DefinitionsOptions
from vocab_ray.data.terms import read_terms
from vocab_ray.evaluation.definitions import evaluate_definition_retrieval, write_definition_results
from vocab_ray.results import DefinitionsResult
from vocab_ray.settings import parse_options
from vocab_ray.storage import remote
from vocab_ray.storage.files import SourceNames
from vocab_ray.storage.model_files import find_models
from vocab_ray.storage.output_directory import lock_output_directory, validate_output_directory
from vocab_ray.storage.stage_cache import StageCache


def definitions(model: SourceNames, pairs: SourceNames, **options: Unpack[DefinitionsKeywords]) -> DefinitionsResult:
    """Evaluate how well each model's hidden states retrieve a term's definition.

    Args:
        model: One or more hub names or directories. Those after the first are compared with it.
        pairs: Tables of terms and definitions, .obo files, or WordNet or UMLS directories.
        **options: See `vocab-ray definitions --help`, or docs/options.md.

    Returns:
        Each model's Success@k and MRR@k.

    Raises:
        VocabRayError: An option or input is invalid.
    """
    settings = parse_options(DefinitionsOptions, options)
    terms, models = read_terms(pairs, settings.terms), find_models(model)
    directories = [
        settings.output.out and validate_output_directory(settings.output.out, "definitions", files.directory)
        for files in models.values()
    ]
    models, output_directory = {name: files.download(weights="any") for name, files in models.items()}, directories[0]
    with (
        open_executor(settings.cluster) as executor,
        lock_output_directory(output_directory, "definitions") if output_directory else nullcontext(),
    ):
        metrics = evaluate_definition_retrieval(
            models, terms, executor, StageCache(output_directory, is_shared=True) if output_directory else None
        )
        if output_directory:
            write_definition_results(metrics, output_directory)
    return {**metrics, "out": remote.format_path(output_directory)} if output_directory else {**metrics}
