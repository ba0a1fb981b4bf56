"""HTML reports and the model card. They quote a document only if given examples, and import matplotlib lazily."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jinja2

from vocab_ray.background import submit_background_call
from vocab_ray.errors import VocabRayError, get_first_line
from vocab_ray.progress import log_progress
from vocab_ray.reporting.acceptance import format_measure_table, format_verdict, format_verdict_label
from vocab_ray.reporting.messages import (
    classify_change,
    format_adapt_summary,
    format_finetune_summary,
    format_sweep_summary,
)
from vocab_ray.reporting.recommendation import (
    format_forecast_findings,
    format_forecast_table,
    format_recommendation_verdict,
)
from vocab_ray.results import (
    AdaptMetrics,
    AuditResult,
    DefinitionsMetrics,
    FineTuneMetrics,
    SavingsPoint,
    SweepMetrics,
    TrainingMetrics,
)
from vocab_ray.storage.model_files import LABELS_DIRECTORY, ModelFiles
from vocab_ray.vocabulary.edit import VocabularyEdit, escape_token
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MAX_EXAMPLE_COUNT = 4
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?。])\s+|\n")

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("vocab_ray.reporting"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.filters["number"] = lambda value: "?" if value is None else f"{value:,}"
TEMPLATES.filters["fixed"] = lambda value, digits=1: "–" if value is None else f"{value:,.{digits}f}"
TEMPLATES.filters["verdict"] = format_verdict_label
TEMPLATES.filters["change"] = lambda ratio: f"{100 * (ratio - 1):+.1f}%"


def select_example_sentences(
    base: ModelTokenizer, adapted: ModelTokenizer, edit: VocabularyEdit, documents: Sequence[str]
) -> list[dict[str, list[tuple[str, bool]]]]:
    """Return the first held-out sentences of 60 to 200 characters that the edit shortens, at most one per document."""
    changed_ids = set(edit.ids)
    examples = []
    for document in documents:
        sentences = [sentence for sentence in _SENTENCE_BOUNDARY.split(document) if 60 <= len(sentence) <= 200]
        for before, after in zip(base.encode(sentences), adapted.encode(sentences), strict=True):
            if len(before) - len(after) >= 2:
                old = [(escape_token(base.token_bytes[index]), False) for index in before]
                new = [(escape_token(adapted.token_bytes[index]), index in changed_ids) for index in after]
                examples.append({"before": old, "after": new})
                break
        if len(examples) == _MAX_EXAMPLE_COUNT:
            break
    return examples


def select_example_tokens(base: ModelTokenizer, edit: VocabularyEdit) -> list[dict[str, list[tuple[str, bool]]]]:
    """Return long and frequent new tokens, in the form of `select_example_sentences`. They quote no document."""
    rows = sorted(edit.rows, key=lambda row: -row.count * (len(row.pieces) - 1) ** 3)
    return [
        {
            "before": [(escape_token(base.token_bytes[piece]), False) for piece in row.pieces],
            "after": [(escape_token(base.token_to_bytes(row.token)), True)],
        }
        for row in rows[:_MAX_EXAMPLE_COUNT]
    ]


def render_audit_report(result: AuditResult, model: str, examples: Sequence[Any], *, has_quotes: bool) -> str:
    return TEMPLATES.get_template("audit.html").render(
        m=result,
        model=model,
        examples=examples,
        has_quotes=has_quotes,
        format_verdict=format_recommendation_verdict,
        format_table=format_forecast_table,
        format_findings=format_forecast_findings,
        savings_plot=result["savings"] and _try_render_plot(_render_savings_plot, result["savings"]),
    )


def _render_savings_plot(savings: dict[str, list[SavingsPoint]]) -> str:
    from vocab_ray.reporting.plots import plot_savings, render_inline_svg

    return render_inline_svg(plot_savings(savings))


def render_adapt_report(
    metrics: AdaptMetrics, base: ModelTokenizer, edit: VocabularyEdit, examples: Sequence[Any]
) -> str:
    rows = [
        {
            "token": escape_token(base.token_to_bytes(row.token)),
            "pieces": [escape_token(base.token_bytes[piece]) for piece in row.pieces],
            "count": row.count,
            "reason": row.reason,
            "retired": row.retired and escape_token(base.token_bytes[row.id]),
        }
        for row in sorted(edit.rows, key=lambda row: -row.count * (len(row.pieces) - 1))
    ]
    return TEMPLATES.get_template("report.html").render(
        _build_adapt_context(metrics),
        classify_change=classify_change,
        rows=rows,
        examples=examples,
        learning_plot=_try_render_plot(_render_learning_plot, metrics["training"]),
    )


def _build_adapt_context(metrics: AdaptMetrics) -> dict[str, Any]:
    """Return the template variables that the report and the card share."""
    return {
        "m": metrics,
        "verdict": format_verdict(metrics),
        "measures": format_measure_table(metrics),
        "findings": format_adapt_summary(metrics),
    }


def _try_render_plot(render: Callable[[Any], str], values: Any) -> str:
    """Return the SVG from the helper process, or '' if that fails, so that the results are still written."""
    try:
        return submit_background_call(render, values).result()
    except (VocabRayError, OSError) as error:
        log_progress(f"The report omits a plot: {get_first_line(error)}")
        return ""


def _render_learning_plot(training: TrainingMetrics) -> str:
    from vocab_ray.reporting.plots import plot_learning_curve, render_inline_svg

    return render_inline_svg(plot_learning_curve(training["curve"], training["base_bits_per_byte"]))


def preload_plotting() -> None:
    """Start loading matplotlib and its fonts in the helper process, where the report of `adapt` is plotted."""
    submit_background_call(_render_learning_plot, {"curve": [], "base_bits_per_byte": 1})


def render_model_card(metrics: AdaptMetrics, *, is_from_hub: bool) -> str:
    return TEMPLATES.get_template("model_card.md").render(_build_adapt_context(metrics), is_from_hub=is_from_hub)


def render_finetune_card(metrics: FineTuneMetrics, base: ModelFiles) -> str:
    return TEMPLATES.get_template("finetune_card.md").render(
        m=metrics,
        sentences=format_finetune_summary(metrics),
        is_trained=bool(metrics["pairs"]["trained"]),
        is_from_hub=base.is_from_hub,
        is_read_only=(base.directory / LABELS_DIRECTORY).exists(),
        is_encoder_decoder=base.is_encoder_decoder,
    )


def render_sweep_report(metrics: SweepMetrics, plot_svg: str) -> str:
    template = TEMPLATES.get_template("sweep.html")
    return template.render(m=metrics, plot=plot_svg, findings=format_sweep_summary(metrics))


def render_definitions_report(metrics: DefinitionsMetrics) -> str:
    from vocab_ray.reporting.plots import plot_correlation_matrix, plot_retrieval_curves, render_inline_svg

    matrices = {
        kind: render_inline_svg(plot_correlation_matrix(matrix)) for kind, matrix in metrics["correlations"].items()
    }
    template = TEMPLATES.get_template("definitions.html")
    return template.render(probe=metrics, curves=render_inline_svg(plot_retrieval_curves(metrics)), matrices=matrices)
