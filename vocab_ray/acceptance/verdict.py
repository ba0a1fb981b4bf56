"""The rule of the acceptance check. Its constants were fixed before any model was measured: do not tune them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from vocab_ray.acceptance.cases import AcceptanceCases
from vocab_ray.acceptance.outputs import ModelOutputs
from vocab_ray.metrics.bits_per_byte import compute_bits_per_byte
from vocab_ray.metrics.novelty import compute_repetition_percent
from vocab_ray.metrics.significance import compute_bootstrap_means, compute_confidence_interval
from vocab_ray.results import LOWER_IS_BETTER_MEASURES, AcceptanceMeasure, AcceptanceMetrics

MIN_DOCUMENTS = 16
MAX_COPYING_RATIO = 1.25
# In points. A measure fails if it is worse than the base by more than this, and its interval excludes zero.
TOLERANCES = {"lookup": 1.0, "agreement": 0.0, "instructions": 0.0, "turns_ended": 0.0, "repetition": 2.0, "pairs": 0.5}
_MIN_NATS = 1e-9  # keeps a ratio finite

type _Scores = Sequence[float]


def compare_outputs(cases: AcceptanceCases, base: ModelOutputs, adapted: ModelOutputs) -> AcceptanceMetrics:
    """Return each measure that has cases, and the verdict. `base` must have been computed with `is_base`."""
    from vocab_ray.metrics.rouge import RougeScorer  # nltk is slow to import

    compute_rouge, references = RougeScorer(), [pair.reference for pair in cases.pairs]
    documents = [passage.document_index for passage in cases.passages]
    lookup_documents = [passage.document_index for passage in cases.passages for _ in passage.lookups]

    def compute_scores(outputs: ModelOutputs, summaries: Sequence[str]) -> dict[str, _Scores]:
        return {
            "lookup": [100 * is_correct for results in outputs["lookups"] for is_correct in results],
            "agreement": compute_rouge(summaries, base["summaries"]),
            "instructions": [100 * is_followed for is_followed in outputs["followed"]],
            "turns_ended": [100 * has_ended for has_ended in outputs["ended"]],
            "repetition": [compute_repetition_percent(summary) for summary in outputs["summaries"]],
            "pairs": compute_rouge(outputs["pair_summaries"], references),
        }

    # Greedy text diverges after any perturbation, so the base's agreement is that under a reworded instruction.
    base_scores = compute_scores(base, base["control_summaries"])
    clusters = {"lookup": lookup_documents, "agreement": documents, "repetition": documents}
    measures = {"copying": _compare_copying(cases, base, adapted)} if cases.passages else {}
    for name, scores in compute_scores(adapted, adapted["summaries"]).items():
        if scores:
            measures[name] = compare_scores(name, base_scores[name], scores, clusters.get(name, range(len(scores))))
    failed = [name for name, measure in measures.items() if measure["failed"]]
    verdict: Literal["passed", "inconclusive"] = "passed" if cases.document_count >= MIN_DOCUMENTS else "inconclusive"
    return {
        "verdict": "failed" if failed else verdict,
        "failed": failed,
        "documents": cases.document_count,
        "min_documents": MIN_DOCUMENTS,
        "measures": measures,
    }


def build_unchecked_metrics() -> AcceptanceMetrics:
    """Return the result for an encoder-decoder, which follows no prompt before it is fine-tuned."""
    return {"verdict": "not_checked", "failed": [], "documents": 0, "min_documents": MIN_DOCUMENTS, "measures": {}}


def compare_scores(name: str, base: _Scores, adapted: _Scores, documents: Sequence[int]) -> AcceptanceMeasure:
    """Compare the scores of each case, where `documents` has the index of the document that each case is from."""
    differences = np.subtract(adapted, base)
    difference = float(differences.mean())
    interval = _compute_ratio_interval(differences, np.ones(len(differences)), documents)
    sign = -1 if name in LOWER_IS_BETTER_MEASURES else 1
    is_clearly_worse = interval is not None and all(sign * bound < 0 for bound in interval)
    return {
        "base": float(np.mean(base)),
        "adapted": float(np.mean(adapted)),
        "difference": difference,
        "interval": interval,
        "tolerance": TOLERANCES[name],
        "cases": len(differences),
        "failed": is_clearly_worse and -sign * difference > TOLERANCES[name],
    }


def _compare_copying(cases: AcceptanceCases, base: ModelOutputs, adapted: ModelOutputs) -> AcceptanceMeasure:
    byte_count = sum(len(passage.copying.target.encode()) for passage in cases.passages)
    base_nats, adapted_nats = (np.maximum(outputs["copying_nats"], _MIN_NATS) for outputs in (base, adapted))
    ratio = float(adapted_nats.sum() / base_nats.sum())
    return {
        "base": compute_bits_per_byte(float(base_nats.sum()), byte_count),
        "adapted": compute_bits_per_byte(float(adapted_nats.sum()), byte_count),
        "ratio": ratio,
        "interval": _compute_ratio_interval(adapted_nats, base_nats, [p.document_index for p in cases.passages]),
        "tolerance": MAX_COPYING_RATIO,
        "cases": len(cases.passages),
        "failed": not ratio <= MAX_COPYING_RATIO,  # NaN fails too
    }


def _compute_ratio_interval(
    numerators: np.ndarray, denominators: np.ndarray, documents: Sequence[int]
) -> list[float] | None:
    """Return the 95% interval of the ratio of the sums, resampling whole documents, or None for one document."""
    document_indices = np.unique(documents, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(document_indices, values) for values in (numerators, denominators)])
    if len(sums) < 2:
        return None
    numerator_means, denominator_means = compute_bootstrap_means(sums).T
    return compute_confidence_interval(numerator_means / denominator_means)
