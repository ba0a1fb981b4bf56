"""Formatting each command's result as text for the terminal."""

from collections.abc import Mapping
from typing import Any

from vocab_ray import results
from vocab_ray.generation.engines.interface import NO_RESULT_FINISH_REASONS
from vocab_ray.reporting.acceptance import format_measure_table, format_verdict
from vocab_ray.reporting.messages import (
    format_adapt_summary,
    format_experiment_summary,
    format_finetune_summary,
    format_generation_warnings,
    format_row_summary,
    format_sweep_summary,
    format_token_savings,
    format_truncation_summary,
)
from vocab_ray.reporting.recommendation import (
    format_forecast_findings,
    format_forecast_table,
    format_recommendation_verdict,
)

_BAR_WIDTH = 40
_ROW_COUNT_TEXTS = {
    "excluded": "are excluded from the means of every system",
    "unanswered": "got no summary from the endpoint, and are not scored",
    "in_training_data": "are in the model's training data, and are scored only with --include-training-data",
    "chunked": "were summarized in chunks",
    "truncated": "were truncated before they were summarized; run `summarize` again",
    "different_input": "had other chunks or demonstrations than in the first system; --fit-also makes them equal",
}


def _format_table(rows: list[list[str]]) -> str:
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths)]) for row in rows)


def _format_tokenizer_comparison(result: results.TokenizerComparisonResult) -> str:
    rows: dict[str, Any] = result["models"] | ({"mean": result["mean"]} if len(result["models"]) > 1 else {})
    tables = []
    for metric, title in ("tokens_per_word", "Tokens per word"), ("oov_words_percent", "Words split, %"):
        body = [[name, *(f"{cell[metric]:.2f}" for cell in row.values())] for name, row in rows.items()]
        tables.append(_format_table([[title, *result["mean"]], *body]))
    if words := list(next(iter(result["pieces"].values()))):
        body = [[name, *("|".join(row[word]).strip() for word in words)] for name, row in result["pieces"].items()]
        tables.append(_format_table([["Pieces", *words], *body]))
    return "\n\n".join(tables)


def format_audit_result(result: results.AuditResult | results.TokenizerComparisonResult) -> str:
    if "models" in result:
        return _format_tokenizer_comparison(result)
    lines = [
        f"{result['documents']:,} documents, {result['words']:,} words, {result['tokens']:,} tokens",
        f"{result['tokens_per_word']:.2f} tokens per word; {result['oov_words_percent']:.1f}% of words are split",
    ]
    if duplicate_percent := result.get("duplicate_percent"):
        lines.append(f"{duplicate_percent:.1f}% of the documents are near-duplicates of others")
    if pieces := result.get("pieces"):
        lines.append(
            "Of {vocabulary:,} pieces, {replaceable:,} can be replaced: {composite:,} composite ones among the "
            "{in_script:,} with letters of the script, and {numerals_and_symbols:,} runs of numerals or symbols".format(
                **pieces
            )
        )
    if result["worst_words"]:
        lines += ["", "Words that cost the most extra tokens"]
        lines += [f"  {word['count']:>9,} × {'|'.join(word['pieces']).strip()}" for word in result["worst_words"][:10]]
    all_points = [point for points in result["savings"].values() for point in points]
    max_saved_percent = max((point["tokens_saved_percent"] for point in all_points), default=0)
    if result["savings"]:
        lines += ["", "Tokens saved on held-out documents, by method and budget"]
    for method, points in result["savings"].items():
        lines.append(f"  {method}" + ("" if points else ": no new token occurs in enough documents"))
        for point in points:
            saved = point["tokens_saved_percent"]
            rows = f" ({point['rows']:,} rows)" if point["rows"] != point["budget"] else ""
            bar = "#" * round(_BAR_WIDTH * saved / (max_saved_percent or 1))
            lines.append(f"  {point['budget']:>9,} {saved:5.1f}% {bar}{rows}")
    recommendation = result["recommendation"]
    return "\n".join([*lines, *result["notes"], *(_format_recommendation(recommendation) if recommendation else [])])


def _format_recommendation(recommendation: results.Recommendation) -> list[str]:
    verdict = ["", format_recommendation_verdict(recommendation)]
    if not (command := recommendation["command"]):
        return verdict
    label = "Next" if recommendation["verdict"] == "worthwhile" else "To adapt anyway"
    table = _format_table(format_forecast_table(recommendation))
    return ["", table, *format_forecast_findings(recommendation), *verdict, f"{label}: {command}"]


def _format_unenforced_checks(checks: list[results.CheckResult]) -> list[str]:
    return [
        f"Not enforced with these settings: “{check['claim']}” has {check['exceptions']:,} exceptions."
        for check in checks
        if check["exceptions"]
    ]


def format_vocab_result(result: results.VocabResult) -> str:
    lines = [format_token_savings(result), format_row_summary(result), *_format_unenforced_checks(result["checks"])]
    if not result["used_weights"]:
        lines.append("The weights were not read, so no under-trained token was reused.")
    return "\n".join([*lines, f"Tokenizer: {result['out']} (a model can use it only after `vocab-ray adapt`)"])


def format_adapt_result(result: results.AdaptResult | results.DemoResult | results.AdaptEstimate) -> str:
    if "dry_run" in result:
        total_tokens = result["train_tokens"] + sum(result["train_more"])
        return (
            f"{result['documents']:,} documents; up to {result['budget']:,} rows; {total_tokens:,} training "
            f"tokens on {result['workers']} {result['device']} worker(s) in {result['precision']}.\n"
            f"Roughly {result['seconds'] / 60:,.0f} minutes, {result['memory_bytes'] / 1e9:,.1f} GB of memory a worker "
            f"and {result['disk_bytes'] / 1e9:,.1f} GB of disk ({result['free_disk_bytes'] / 1e9:,.0f} GB are free)."
        )
    paths = [f"Model:  {result['out']}/model", f"Report: {result['out']}/report.html"]
    table = format_measure_table(result)
    verdict = [format_verdict(result), *(["", _format_table(table), ""] if table else [])]
    return "\n".join([*verdict, *format_adapt_summary(result), *_format_unenforced_checks(result["checks"]), *paths])


def format_demo_result(result: results.DemoResult | results.AdaptEstimate) -> str:
    if "dry_run" in result:
        return format_adapt_result(result)
    summarization = format_run_result(result["summarization"])
    return f"{format_adapt_result(result)}\n\nSummarizing unseen definitions in a few words:\n{summarization}"


def format_finetune_result(result: results.FineTuneResult) -> str:
    return "\n".join([*format_finetune_summary(result), f"Model: {result['out']}/model"])


def format_definitions_result(result: results.DefinitionsResult) -> str:
    models: dict[str, Any] = result["models"]
    cutoffs, tables = list(next(iter(models.values()))["success"]), []
    for metric, title in ("success", "Success@k"), ("mrr", "MRR@k"):
        body = [[name, *(f"{value:.1f}" for value in model[metric].values())] for name, model in models.items()]
        tables.append(_format_table([[title, *cutoffs], *body]))
    footer = f"Report: {result['out']}/report.html" if "out" in result else "--out adds curves and correlations."
    return "\n\n".join([*tables, f"{result['pairs']:,} terms. {footer}"])


def format_verify_result(result: results.VerifyResult) -> str:
    lines = [
        f"{'FAIL' if not check['passed'] else 'note' if check['exceptions'] else 'ok':<4}  {check['promise']}. "
        + check["claim"]
        + (f": {check['exceptions']:,} exceptions in {check['out_of']:,}" if check["exceptions"] else "")
        for check in result["checks"]
    ]
    return "\n".join([*lines, "All invariants hold." if result["passed"] else "An invariant is violated."])


def format_split_result(result: results.SplitResult) -> str:
    lines = [f"{'':8}{'train':>8}{'test':>7}  tokens (source, summary)  OOV % (source, summary)"]
    lines += [
        f"{name:8}{row['train']:>8,}{row['test']:>7,}{row['source_tokens']:>17,.0f}{row['summary_tokens']:>9,.0f}"
        f"{row['source_oov']:>16.1f}{row['summary_oov']:>9.1f}"
        for name, row in result["splits"].items()
    ]
    return "\n".join([*lines, f"Splits: {result['out']}"])


def format_summarize_result(result: results.SummarizeResult) -> str:
    finishes = result["finish"]
    unanswered_count = sum(finishes.get(finish, 0) for finish in NO_RESULT_FINISH_REASONS)
    lines = [
        f"{result['summaries'] - unanswered_count:,} summaries, of {result['characters_per_summary']:,.0f} characters "
        f"and {result['seconds_per_summary']:.2f} seconds on average; "
        f"{finishes.get('length', 0):,} were truncated at the length limit.",
        format_truncation_summary(result),
        *format_generation_warnings(result),
        *_format_row_counts({"unanswered": unanswered_count, "in_training_data": result["in_training_data"]}),
    ]
    return "\n".join([*lines, f"Summaries: {result['out']}"])


def _format_row_counts(counts: Mapping[str, Any]) -> list[str]:
    return [f"{counts[key]:,} documents {text}." for key, text in _ROW_COUNT_TEXTS.items() if counts.get(key)]


def format_score_result(result: results.ScoreResult | results.RatingsResult) -> str:
    """Format each system's scores or ratings, with their differences from the first system's."""
    lines: list[str] = []
    systems: Mapping[str, Mapping[str, Any]] = result.get("systems") or {"": result}
    for name, system in systems.items():
        lines += filter(None, [name])
        for metric, value in system.items():
            if isinstance(value, dict) or metric in _ROW_COUNT_TEXTS:
                continue
            value_text = "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
            difference = system.get("versus_first", {}).get(metric)
            lines.append(f"{'  ' * bool(name)}{metric:20}{value_text:>8}")
            if difference:
                lines[-1] += "  {:+.2f} (95%: {:+.2f} to {:+.2f})".format(
                    difference["difference"], *difference["interval"]
                )
        lines += ["  " * bool(name) + sentence for sentence in _format_row_counts(system)]
    return "\n".join(lines)


format_judge_result = format_ratings_result = format_score_result


def format_sheet_result(result: results.SheetResult) -> str:
    return f"{result['items']:,} summaries to rate: {result['out']}\nKeep the key from the raters: {result['key']}"


def format_run_result(result: results.RunResult) -> str:
    if "dry_run" in result:
        lines = [f"{name}: {format_adapt_result(estimate)}" for name, estimate in result["variants"].items()]
        return "\n".join([*lines, "The recipe is valid. The estimates exclude summarizing and judging."])
    if "systems" not in result:
        return format_definitions_result(result)
    return "\n".join([*format_experiment_summary(result), f"Report: {result['out']}/report.html"])


def format_sweep_result(result: results.SweepResult | results.SweepEstimate) -> str:
    if "dry_run" in result:
        return f"{result['trials']} trials, of which the first: {format_adapt_result(result['each'])}"
    paths = [f"Report: {result['out']}/report.html", f"Recipe: {result['out']}/recommended.yaml"]
    return "\n".join([*format_sweep_summary(result), *paths])


def _list_speed_figures(speed: results.SpeedMetrics) -> dict[str, float | None]:
    times: dict[str, Any] = {"Time to first token": speed["first_token_seconds"], "Latency": speed["latency_seconds"]}
    return {
        "Documents per second": speed["documents_per_second"],
        **{f"{label}, {name} (s)": value for label, values in times.items() for name, value in values.items()},
        "Prompt tokens per document": speed["prompt_tokens"],
        "Output tokens per document": speed["output_tokens"],
        "KV cache per document (MB)": speed["cache_bytes"] and speed["cache_bytes"] / 1e6,
        "Cost per 1,000 documents": speed["cost_per_1000_documents"],
    }


def format_compare_result(result: results.CompareResult) -> str:
    base, adapted = map(_list_speed_figures, result["speed"].values())
    rows = [["", "base", "adapted", "ratio"]]
    for label, base_value in base.items():
        if base_value and (value := adapted[label]):
            cells = (f"{each:,.0f}" if each >= 100 else f"{each:.3g}" for each in (base_value, value))
            rows.append([label, *cells, f"{value / base_value:.2f}"])
    skip_reasons = {
        "in_training_data": "are in the model's training data",
        "too_long_for_base": "fit only the adapted model's context",
        "too_long": "exceed the context",
    }
    return "\n".join(
        [
            f"{result['documents']:,} documents, {result['concurrency']:,} at a time, with {result['engine']} in "
            f"{result['precision']}, at equal output lengths:",
            _format_table(rows),
            *(f"Skipped: {count:,} that {skip_reasons[name]}." for name, count in result["skipped"].items() if count),
            "\nQuality of each model's own summaries:",
            format_score_result({"systems": result["quality"]}),
            f"Agreement between them: ROUGE-L {result['agreement']:.1f}",
        ]
    )


def format_serve_result(result: results.ServeResult) -> str:
    return f"Stopped serving at {result['url']}."


def format_publish_result(result: results.PublishResult) -> str:
    lines = [f"Published {len(result['files'])} files: {', '.join(result['files'])}"]
    if result["verdict"] != "passed":
        lines.append(f"Acceptance check: {result['verdict'].replace('_', ' ').upper()}.")
    if agreement := result.get("tokenizer"):
        lines.append(
            "With llama.cpp's {pre_tokenizer} pre-tokenizer, {mismatch_percent:.2f}% of {tokens:,} token ids "
            "differ.".format(**agreement)
        )
    return "\n".join([*lines, f"Model: {result['location']}"])
