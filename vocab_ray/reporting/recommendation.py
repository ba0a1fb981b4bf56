"""The recommendation of `audit` as sentences and table rows."""

from vocab_ray.results import Recommendation

_HARDWARE = {"cpu": "this CPU with transformers", "cuda": "an H100 with vLLM, from its specifications"}


def _format_duration(seconds: float) -> str:
    return f"{seconds / 60:,.0f} minutes" if seconds < 3 * 3600 else f"{seconds / 3600:,.0f} hours"


def _format_figure(value: float) -> str:
    """Round to three significant digits, without an exponent for large values."""
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{float(f'{value:.3g}'):,.0f}"


def format_recommendation_verdict(recommendation: Recommendation) -> str:
    saved, speedup = recommendation["tokens_saved_percent"], recommendation["speedup"]
    if recommendation["verdict"] == "worthwhile":
        return (
            f"Adaptation is WORTH IT: {recommendation['budget']:,} new {recommendation['method']} save {saved:.1f}% of "
            f"the tokens, for {speedup:.2f} times the documents per second."
        )
    reason = {
        "small_corpus": f"{recommendation['train_tokens']:,} tokens of text are too few to train new tokens",
        "small_saving": f"it would save only {saved:.1f}% of the tokens",
        "small_speedup": f"it would save {saved:.1f}% of the tokens, but with {recommendation['output_tokens']:,} "
        f"output tokens per document that gives only {speedup:.2f} times the documents per second",
        "late_payback": "training would take longer than it saves on --expected-documents",
    }[recommendation["verdict"]]
    return f"Adaptation is NOT WORTH IT: {reason}."


def format_forecast_table(recommendation: Recommendation) -> list[list[str]]:
    base, adapted = recommendation["speed"]["base"], recommendation["speed"]["adapted"]
    figures = {
        "Prompt tokens per document": (base["prompt_tokens"], adapted["prompt_tokens"]),
        "Prefill, ms per document": (1000 * base["prefill_seconds"], 1000 * adapted["prefill_seconds"]),
        "Decode, ms per document": (1000 * base["decode_seconds"], 1000 * adapted["decode_seconds"]),
        "Documents per second": (base["documents_per_second"], adapted["documents_per_second"]),
    }
    return [["Forecast", "Base", "Adapted", "Change"]] + [
        [label, _format_figure(before), _format_figure(after), f"{after / before - 1:+z.1%}"]
        for label, (before, after) in figures.items()
        if before
    ]


def format_forecast_findings(recommendation: Recommendation) -> list[str]:
    in_context, payback = recommendation["in_context_percent"], recommendation["payback_documents"]
    context = f"The context holds {recommendation['context_gain_percent']:.0f}% more text"
    if in_context["base"] < 100:
        context += "; {adapted:.0f}% of the documents fit it, against {base:.0f}%".format(**in_context)
    return [
        f"This is for {recommendation['output_tokens']:,} output tokens per document and up to "
        f"{recommendation['batch_size']:,} concurrent requests, on {_HARDWARE[recommendation['device']]}.",
        f"Decoding takes as many steps as before, with {recommendation['budget']:,} more rows in the output layer and "
        "a smaller KV cache.",
        f"{context}.",
        f"Training on {recommendation['train_tokens']:,} tokens takes roughly "
        f"{_format_duration(recommendation['training_seconds'])}, and "
        + (f"pays back after about {_format_figure(payback)} documents." if payback else "never pays back."),
        "Quality is not forecast: training ends with an acceptance check against the base.",
    ]
