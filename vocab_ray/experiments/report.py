"""An experiment's HTML report. It quotes documents only if `quoted_results` is given."""

from typing import Any

from vocab_ray.experiments.comparison import ExperimentResults, get_unique_indices
from vocab_ray.experiments.recipe import BASE_SYSTEM
from vocab_ray.reporting import plots
from vocab_ray.reporting.html import TEMPLATES
from vocab_ray.reporting.messages import (
    METRIC_LABELS,
    format_exclusions,
    format_generation_warnings,
    format_truncation_summary,
)
from vocab_ray.reporting.plots import render_inline_svg
from vocab_ray.results import ExperimentMetrics

_EXAMPLE_COUNT = 6


def _select_examples(results: ExperimentResults) -> list[dict[str, Any]]:
    """Select evenly spaced test documents, independently of their scores."""
    indices = get_unique_indices(rows := results.systems[BASE_SYSTEM])
    return [
        {
            "pair": rows[index],
            "written": {
                name: (
                    predictions[index]["prediction"],
                    {metric: values[index] for metric, values in results.scores[name].items()},
                )
                for name, predictions in results.systems.items()
            },
        }
        for index in indices[:: -(-len(indices) // _EXAMPLE_COUNT)]
    ]


def render_experiment_report(metrics: ExperimentMetrics, quoted_results: ExperimentResults | None) -> str:
    base = metrics["systems"][BASE_SYSTEM]["splits"]["all"]
    figures = {
        "differences": plots.plot_score_differences(metrics),
        "novelty": plots.plot_novelty(metrics),
        "ratings": plots.plot_ratings(metrics),
    }
    return TEMPLATES.get_template("experiment.html").render(
        m=metrics,
        base=base,
        headlines={metric: label for metric, label in METRIC_LABELS.items() if metric in base["scores"]},
        split_names=plots.SPLIT_LABELS,
        figures={name: figure and render_inline_svg(figure) for name, figure in figures.items()},
        shortening=format_truncation_summary(base["generation"]),
        exclusions=format_exclusions(metrics),
        troubles=format_generation_warnings,
        examples=_select_examples(quoted_results) if quoted_results else [],
    )
