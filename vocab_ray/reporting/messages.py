"""Results as sentences, for the terminal, the reports and the model cards."""

import math
from typing import Literal

from vocab_ray import results
from vocab_ray.reporting.acceptance import format_verdict_label

METRIC_LABELS = {
    "rouge_l": "ROUGE-L",
    "bertscore": "BERTScore",
    "exact_match": "Exact match",
    "bleu": "BLEU",
    "character_f1": "Character F1",
    "pearson": "Pearson",
    "spearman": "Spearman",
}


def format_token_savings(vocabulary: results.VocabularyMetrics) -> str:
    return (
        f"Held-out text takes {vocabulary['tokens_saved_percent']:.1f}% fewer tokens "
        f"({vocabulary['tokens_before']:,} → {vocabulary['tokens_after']:,})."
    )


def format_row_summary(vocabulary: results.VocabularyMetrics) -> str:
    if not vocabulary["rows"]:
        return "The vocabulary is unchanged."
    sources = ", ".join(f"{count:,} {source}" for source, count in vocabulary["rows_by_source"].items())
    parameters = vocabulary["parameters_added"]
    growth = "" if parameters is None else f"; {parameters:,} parameters added"
    return f"{vocabulary['rows']:,} rows hold new tokens ({sources}){growth}."


def classify_change(scores: results.BitsPerByteMetrics) -> Literal["worse", "better", "inconclusive", "no interval"]:
    """Compare the 95% interval of the bits-per-byte ratio with 1. A single passage gives an interval of zero width."""
    low, high = scores["interval"]
    if math.isclose(low, high):
        return "no interval"
    return "worse" if low > 1 else "better" if high < 1 else "inconclusive"


def format_training(training: results.TrainingMetrics) -> str:
    """Describe the training that the exported checkpoint received."""
    exported_tokens, run_tokens = training["best_tokens"], training["curve"][-1]["tokens"]
    if exported_tokens:
        return (
            f"The exported checkpoint had {exported_tokens:,} tokens of training with LoRA, "
            f"merged into the weights (the run trained on {run_tokens:,})."
        )
    reason = f"{run_tokens:,} training tokens did not improve on it" if run_tokens else "no training step ran"
    return f"The exported checkpoint is UNTRAINED, with any new rows as initialized: {reason}."


def _format_domain_diagnostic(scores: results.BitsPerByteMetrics) -> str:
    low, high = (100 * (ratio - 1) for ratio in scores["interval"])
    interval = f"95% interval {low:+.1f}% to {high:+.1f}%"
    comparison = {
        "worse": f"worse than the base; {interval}",
        "better": f"better than the base; {interval}",
        "inconclusive": f"no significant difference; {interval}",
        "no interval": "too few passages for an interval",
    }[classify_change(scores)]
    return f"As a diagnostic, on held-out domain text: {_format_change(scores)} ({comparison})."


def _format_change(scores: results.BitsPerByteMetrics) -> str:
    return f"{scores['base']:.3f} → {scores['adapted']:.3f} bits per byte, {100 * (scores['ratio'] - 1):+.1f}%"


def format_adapt_summary(metrics: results.AdaptMetrics) -> list[str]:
    """Return the findings that follow the acceptance check's verdict."""
    general = metrics["bits_per_byte"].get("general")
    lines = [format_token_savings(metrics["vocabulary"]), format_row_summary(metrics["vocabulary"])]
    if metrics.get("is_read_only") and metrics["vocabulary"]["rows"]:
        lines.append("The new tokens are read only: they shorten prompts, and the model generates base tokens.")
    lines += [format_training(metrics["training"]), _format_domain_diagnostic(metrics["bits_per_byte"]["domain"])]
    if general:
        source = "text sampled from the base model" if general["is_sampled"] else "general text"
        lines.append(f"On {source}: {_format_change(general)}.")
    if duplicate_percent := metrics["corpus"].get("duplicate_percent"):
        lines.append(f"{duplicate_percent:.1f}% of the documents are near-duplicates of others.")
    return lines


def format_finetune_summary(metrics: results.FineTuneMetrics) -> list[str]:
    pairs, training = metrics["pairs"], metrics["training"]
    curve = [point["bits_per_byte"] for point in training["curve"]]
    if training["best_tokens"]:
        sentences = [
            f"Trained on {pairs['trained']:,} pairs with LoRA; the exported checkpoint is the one after "
            f"{training['best_tokens']:,} of {training['tokens']:,} tokens.",
            f"On {pairs['held_out']:,} held-out pairs, answers cost {curve[0]:.2f} → {min(curve):.2f} bits per byte.",
        ]
    else:
        sentences = [
            f"The exported weights are the base model's: no checkpoint improved on its {curve[0]:.2f} bits per byte "
            f"on {pairs['held_out']:,} held-out pairs. Try a lower --learning-rate or more pairs."
        ]
    if pairs["too_long"]:
        sentences.append(f"{pairs['too_long']:,} pairs exceed {metrics['context']:,} tokens and were excluded.")
    return sentences


def format_comparison(comparison: results.PairedDifference | None) -> str:
    if not comparison:
        return "too few documents to compare"
    low, high = comparison["interval"]
    verdict = ("better" if low > 0 else "WORSE") if comparison["is_clear"] else "within noise"
    return f"{comparison['difference']:+.1f} ({low:+.1f} to {high:+.1f}), {verdict}"


def format_truncation_summary(generation: results.GenerationMetrics) -> str:
    counts = ", ".join(f"{count:,} × {method}" for method, count in generation["shortened"].items())
    sentences = [f"To fit the context, prompts were shortened: {counts}."] if counts else []
    if chunked_count := generation.get("chunked"):
        sentences.append(f"{chunked_count:,} documents exceed the context, and were summarized in chunks.")
    return " ".join(sentences) or "No prompt had to be shortened."


def format_generation_warnings(generation: results.GenerationMetrics) -> list[str]:
    count = generation["finish"].get("context")
    return [f"{count:,} of the summaries ran out of context."] if count else []


def format_exclusions(metrics: results.ExperimentMetrics) -> list[str]:
    return [
        f"{name} gave no summary for {system['unanswered']:,} documents, which are excluded for every system."
        for name, system in metrics["systems"].items()
        if system.get("unanswered")
    ]


def format_experiment_summary(metrics: results.ExperimentMetrics) -> list[str]:
    pooled = {name: system["splits"]["all"] for name, system in metrics["systems"].items()}
    base = next(iter(pooled.values()))
    lines = [f"{base['generation']['summaries']:,} test documents; differences come with paired 95% intervals."]
    for name, split in pooled.items():
        parts = []
        for metric in [metric for metric in METRIC_LABELS if metric in split["scores"]][:1]:
            parts.append(f"{METRIC_LABELS[metric]} {split['scores'][metric]:.1f}")
            parts += [
                f"against {other} {format_comparison(comparisons.get(metric))}"
                for other, comparisons in split["versus"].items()
            ]
        generation = split["generation"]
        if generation["prompt_tokens_per_summary"] and generation["tokens_per_summary"]:
            parts.append(
                f"{generation['prompt_tokens_per_summary']:,.0f} + {generation['tokens_per_summary']:,.0f} tokens"
            )
        parts.append(f"{generation['seconds_per_summary']:.2f} s a summary")
        lines.append(" ".join([f"{name}: {'; '.join(parts)}.", *format_generation_warnings(generation)]))
    lines += [
        f"Acceptance check of {name}: {format_verdict_label(system['adaptation']['acceptance'])}."
        for name, system in metrics["systems"].items()
        if "adaptation" in system
    ]
    return [*lines, *format_exclusions(metrics), format_truncation_summary(base["generation"])]


def format_sweep_summary(metrics: results.SweepMetrics) -> list[str]:
    best = metrics["trials"][metrics["recommended"] - 1]
    choice = ", ".join(f"{name} {value}" for name, value in best["choice"].items())
    line = (
        f"Recommended: trial {best['number']} ({choice}). With {best['rows']:,} rows, it saves "
        f"{best['tokens_saved_percent']:.1f}% of tokens at {best['ratio']:.3f} of the base model's bits per byte. "
        f"Acceptance check: {format_verdict_label(best['acceptance'])}."
    )
    warnings, verdict = [], best["acceptance"] and best["acceptance"]["verdict"]
    if verdict == "failed":
        warnings.append("NO trial passed the acceptance check; train for longer or try smaller budgets.")
    elif verdict == "inconclusive":
        warnings.append("NO trial passed the acceptance check, which had too few documents; see acceptance_documents.")
    if metrics["max_ratio"] and (best["ratio"] or 0) > metrics["max_ratio"]:
        warnings.append(f"The recommended trial is ABOVE max_ratio, {metrics['max_ratio']}.")
    return [*warnings, line]
