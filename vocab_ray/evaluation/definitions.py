"""Definition retrieval (Lanz and Pecina): how a model ranks each term's definition among all definitions."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.terms import Term
from vocab_ray.evaluation.embeddings import embed_in_batches
from vocab_ray.metrics.fragmentation import measure_text_fragmentation
from vocab_ray.metrics.retrieval import RANK_CUTOFFS, VectorFile, compute_ranks, compute_retrieval_metrics
from vocab_ray.metrics.significance import compute_paired_difference
from vocab_ray.model.encoder import is_decoder
from vocab_ray.progress import create_progress_bar, log_progress
from vocab_ray.results import DEFINITIONS_METRICS_VERSION, CorrelationMatrix, DefinitionModelMetrics, DefinitionsMetrics
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.output_directory import write_results
from vocab_ray.storage.stage_cache import StageCache, make_json_stage
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_CURVE_CUTOFFS = np.unique(np.geomspace(1, RANK_CUTOFFS[-1], 40).round().astype(int)).tolist()
_MIN_MODEL_COUNT = 3  # for a correlation


def write_definition_results(metrics: DefinitionsMetrics, output_directory: Path) -> list[Path]:
    from vocab_ray.reporting.html import render_definitions_report

    return write_results(output_directory, metrics, render_definitions_report(metrics))


def _rank_definitions(files: ModelFiles, terms: Sequence[Term], executor: Executor) -> list[int]:
    """Return the rank of each term's definition. Identical definitions are one candidate."""
    definitions = sorted({text for _, text in terms}, key=lambda text: (len(text), text))
    candidate_indices = {text: index for index, text in enumerate(definitions)}
    with tempfile.TemporaryDirectory(prefix="vocab-ray-") as directory:
        queries = VectorFile(Path(directory, "terms"), embed_in_batches(files, [term for term, _ in terms], executor))
        candidates = VectorFile(Path(directory, "definitions"), embed_in_batches(files, definitions, executor))
        blocks = compute_ranks(queries, candidates, np.array([candidate_indices[text] for _, text in terms]))
        return np.concatenate(list(create_progress_bar("Ranking", None, "block", iterable=blocks))).tolist()


def evaluate_definition_retrieval(
    models: Mapping[str, ModelFiles], terms: Sequence[Term], executor: Executor, stage_cache: StageCache | None
) -> DefinitionsMetrics:
    results: dict[str, DefinitionModelMetrics] = {}
    baseline = None
    for name, files in models.items():
        log_progress(f"Ranking definitions with {name}")
        compute = partial(_rank_definitions, files, terms, executor)
        ranks = np.array(
            stage_cache.run_stage("ranks", [files.get_version(), terms], make_json_stage(compute)).read_result()
            if stage_cache
            else compute()
        )
        tokenizer = ModelTokenizer.from_file(files)
        results[name] = {
            "kind": "decoder" if is_decoder(files) else "encoder",
            **compute_retrieval_metrics(ranks),
            "curves": compute_retrieval_metrics(ranks, _CURVE_CUTOFFS),
            "terms": measure_text_fragmentation(tokenizer, [term for term, _ in terms]),
            "definitions": measure_text_fragmentation(tokenizer, [text for _, text in terms]),
        }
        reciprocal_ranks = (100 * (ranks <= RANK_CUTOFFS[-1]) / ranks).tolist()
        if baseline:
            results[name]["mrr_versus_first"] = compute_paired_difference(reciprocal_ranks, baseline)
        baseline = baseline or reciprocal_ranks
    groups = {kind: [row for row in results.values() if row["kind"] == kind] for kind in ("encoder", "decoder")}
    if all(groups.values()):
        groups["all"] = list(results.values())
    matrices = {kind: _compute_correlations(rows) for kind, rows in groups.items() if len(rows) >= _MIN_MODEL_COUNT}
    return {
        "format_version": DEFINITIONS_METRICS_VERSION,
        "pairs": len(terms),
        "models": results,
        "correlations": matrices,
    }


def _compute_correlations(results: Sequence[Mapping[str, Any]]) -> CorrelationMatrix:
    """Return Pearson correlations across models, with None for a constant metric."""
    keys = [(metric, str(cutoff)) for metric in ("success", "mrr") for cutoff in RANK_CUTOFFS]
    keys += [(side, metric) for side in ("terms", "definitions") for metric in results[0][side]]
    table = np.array([[result[outer][inner] for result in results] for outer, inner in keys])
    varies = np.ptp(table, axis=1) > 0
    with np.errstate(invalid="ignore", divide="ignore"):
        matrix = np.where(np.outer(varies, varies), np.corrcoef(table), np.nan)
    rows = [[None if np.isnan(value) else value for value in row] for row in matrix.tolist()]
    return {"names": ["/".join(key) for key in keys], "matrix": rows}
