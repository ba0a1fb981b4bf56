"""`adapt`: a model and a corpus in, an adapted checkpoint and its report out."""

from typing import Any, Literal, Unpack, overload

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import AdaptKeywords
from vocab_ray.reporting.html import preload_plotting
from vocab_ray.results import AdaptEstimate, AdaptResult
from vocab_ray.settings import StrPath
from vocab_ray.storage.files import SourceNames
from vocab_ray.storage.output_directory import lock_output_directory
from vocab_ray.storage.remote import format_path
from vocab_ray.tracking import Tracker, preload_tracking


@overload
def adapt(
    model: StrPath,
    corpus: SourceNames,
    out: StrPath,
    *,
    dry_run: Literal[False] = ...,
    **options: Unpack[AdaptKeywords],
) -> AdaptResult: ...
@overload
def adapt(
    model: StrPath, corpus: SourceNames, out: StrPath, *, dry_run: Literal[True], **options: Unpack[AdaptKeywords]
) -> AdaptEstimate: ...
def adapt(model: StrPath, corpus: SourceNames, out: StrPath, **options: Any) -> AdaptResult | AdaptEstimate:
    """Adapt a model's vocabulary, train it, and write `model/`, `report.html` and `metrics.json` to `out`.

    Args:
        model: A hub name or a directory.
        corpus: Files, directories, globs, URIs or a `datasets` name.
        out: The output directory: new, empty, or an earlier run's.
        **options: See `vocab-ray adapt --help`, or docs/options.md.

    Returns:
        The content of `metrics.json`, and `out`. A model that fails its acceptance check is returned too: read
        `result["acceptance"]["verdict"]`. With `dry_run`, an estimate of time, memory and disk.

    Raises:
        VocabRayError: An option or input is invalid, training diverges, or the export violates an invariant.
    """
    if not options.get("dry_run"):
        preload_tracking(options.get("tracking_uri"))
        preload_plotting()
    # These import torch, which overlaps with the preloading.
    from vocab_ray.pipeline.adapt import run_adapt_pipeline
    from vocab_ray.pipeline.config import resolve_adapt_inputs
    from vocab_ray.pipeline.estimate import estimate_adapt_run

    inputs = resolve_adapt_inputs(model, corpus, out, options)
    with open_executor(inputs.cluster_settings) as executor:
        if inputs.run_settings.dry_run:
            return estimate_adapt_run(inputs, executor)
        with lock_output_directory(inputs.output_directory, "adapt"):
            tracker = Tracker(inputs.run_settings.tracking_uri, inputs.output_directory)
            metrics = run_adapt_pipeline(inputs, executor, tracker)
    return {"out": format_path(inputs.output_directory), **metrics}
