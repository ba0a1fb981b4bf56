"""The acceptance check's result as sentences and table rows."""

from vocab_ray import results

MEASURE_LABELS = {
    "copying": ("copying", "bits per byte"),
    "lookup": ("lookup", "% exact"),
    "agreement": ("agreement with the base's summaries", "ROUGE-L"),
    "instructions": ("instructions followed", "%"),
    "turns_ended": ("turns ended", "%"),
    "repetition": ("repetition", "% of 4-grams"),
    "pairs": ("summaries of the pairs", "ROUGE-L"),
}
_TABLE_HEADER = ["Measure", "Base", "Adapted", "Change", "95% interval", "Limit", "Cases", "Result"]


def format_verdict_label(acceptance: results.AcceptanceMetrics | None) -> str:
    if acceptance and acceptance["failed"]:
        return f"FAILED on {', '.join(MEASURE_LABELS[name][0] for name in acceptance['failed'])}"
    return acceptance["verdict"].replace("_", " ") if acceptance else "not checked"


def format_verdict(metrics: results.AdaptMetrics) -> str:
    if not (acceptance := metrics.get("acceptance")):
        return "Generation is NOT CHECKED: an earlier release wrote these results."
    verdict, documents = acceptance["verdict"], f"{acceptance['documents']:,} held-out document(s)"
    return {
        "passed": f"Acceptance check PASSED: on {documents}, no measure of generation is clearly worse than the base's "
        "by more than its limit.",
        "failed": f"Acceptance check {format_verdict_label(acceptance)}: on {documents}, "
        f"the model generates worse than its base. Try {_format_advice(metrics)}.",
        "inconclusive": f"Acceptance check INCONCLUSIVE: it had {documents} and needs {acceptance['min_documents']}. "
        + (
            "Raise --acceptance-documents."
            if metrics["settings"]["acceptance_documents"] < acceptance["min_documents"]
            else "Use a corpus with more documents."
        ),
        "not_checked": "Generation is NOT CHECKED: the acceptance check needs a causal model. Compare this model with "
        "its base after `finetune`.",
    }[verdict]


def _format_advice(metrics: results.AdaptMetrics) -> str:
    settings, training = metrics["settings"], metrics["training"]
    options = ["more --train-tokens"]
    if min(training["curve"], key=lambda point: point["bits_per_byte"]) is training["curve"][-1]:
        options[0] += f" (or add --train-more {max(2 * training['tokens'], 100_000)})"
    if settings["training"] in ("next-token", "paper"):
        options.append("--training distill")
    if metrics["vocabulary"]["rows"]:
        options.append("a smaller --budget")
        options += ["--method words"] * (settings["method"] != "words")
        options += ["--new-tokens read"] * (not metrics["is_read_only"])
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))


def format_measure_table(metrics: results.AdaptMetrics) -> list[list[str]]:
    """Return a header and a row for each measure, or no rows if nothing was measured."""
    measures = metrics["acceptance"]["measures"] if "acceptance" in metrics else {}
    rows = [_format_measure_row(name, measure) for name, measure in measures.items()]
    return [_TABLE_HEADER, *rows] if rows else []


def _format_measure_row(name: str, measure: results.AcceptanceMeasure) -> list[str]:
    label, unit = MEASURE_LABELS[name]
    if "ratio" in measure:
        digits, format_change, change, limit = 3, "{:.2f}×".format, measure["ratio"], measure["tolerance"]
    else:
        digits, format_change, change = 1, "{:+z.1f}".format, measure["difference"]
        limit = measure["tolerance"] if name in results.LOWER_IS_BETTER_MEASURES else -measure["tolerance"]
    return [
        f"{label[0].upper()}{label[1:]}, {unit}",
        f"{measure['base']:.{digits}f}",
        f"{measure['adapted']:.{digits}f}",
        format_change(change),
        " to ".join(map(format_change, measure["interval"] or [])) or "–",
        format_change(limit),
        f"{measure['cases']:,}",
        "FAILED" if measure["failed"] else "not failed",
    ]
