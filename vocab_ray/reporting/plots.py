"""Figures for `audit` and the reports. They need no display."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from vocab_ray import results
from vocab_ray.reporting.messages import METRIC_LABELS

COLORS = ["#1f6feb", "#d1600a", "#57606a", "#a5aeb8"]
SPLIT_LABELS = {
    "random": "Random",
    "oov_sd": "Hard documents",
    "oov_rs": "Hard summaries",
    "given": "Given",
    "all": "All",
}
_SYSTEM_COLORS = ["#8c959f", "#424a53", "#1f6feb", "#d1600a", "#1a7f37", "#8250df", "#bf3989", "#9a6700"]
_SCORE_COLORS = ["#b3261e", "#eaa39b", "#d0d7de", "#9ec5fe", "#1f6feb"]
_ABBREVIATIONS = {"success/": "S@", "mrr/": "MRR@", "/tokens_per_word": ": tokens/word", "/oov_words_percent": ": OOV"}


def _style_axes(axes: Axes, x_label: str, y_label: str = "") -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def plot_savings(savings: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for (method, points), color in zip(savings.items(), COLORS, strict=False):
        budgets, percentages = ([0, *(point[key] for point in points)] for key in ("budget", "tokens_saved_percent"))
        axes.plot(budgets, percentages, "o-", color=color, label=method, markersize=4)
    _style_axes(axes, "Budget", "Tokens saved on held-out documents")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter(decimals=0))
    if savings:
        axes.legend(frameon=False)
    return figure


def plot_learning_curve(curve: Sequence[Mapping[str, Any]], base_bits_per_byte: float) -> Figure:
    figure = Figure((9, 3.2), layout="constrained")
    ratios = [point["bits_per_byte"] / base_bits_per_byte for point in curve]
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, key in ((left, "seconds"), (right, "bytes")):
        axes.axhline(1, color=COLORS[2], linestyle="--", linewidth=1, label="base model")
        axes.plot([point[key] for point in curve], ratios, "o-", color=COLORS[0], markersize=4, label="adapted")
    _style_axes(left, "Seconds of training", "Bits per byte ÷ base")
    _style_axes(right, "Bytes of text read")
    right.legend(frameon=False)
    return figure


def render_inline_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]


def plot_score_differences(metrics: results.ExperimentMetrics) -> Figure | None:
    pooled = {name: system["splits"]["all"]["versus"] for name, system in metrics["systems"].items()}
    rows = [
        (f"{name} − {other}", versus[other])
        for other in metrics["baselines"]
        for name, versus in pooled.items()
        if other in versus
    ]
    metric_names = [metric for metric in METRIC_LABELS if rows and rows[0][1].get(metric)]
    if not metric_names:
        return None
    figure = Figure((9, 0.9 + 0.32 * len(rows)), layout="constrained")
    for axes, metric in zip(
        figure.subplots(1, len(metric_names), sharey=True, squeeze=False)[0], metric_names, strict=True
    ):
        axes.axvline(0, color=COLORS[2], linewidth=1)
        for index, (_, comparisons) in enumerate(rows):
            if not (comparison := comparisons[metric]):
                continue
            color = (
                (COLORS[0] if comparison["difference"] > 0 else _SCORE_COLORS[0])
                if comparison["is_clear"]
                else "#8c959f"
            )
            axes.plot(comparison["interval"], [index, index], color=color, linewidth=2)
            axes.plot(comparison["difference"], index, "o", color=color)
        axes.set_yticks(range(len(rows)), [label for label, _ in rows])
        axes.set(xlabel=f"Difference in {METRIC_LABELS[metric]}", ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    return figure


def plot_novelty(metrics: results.ExperimentMetrics) -> Figure | None:
    systems, splits = metrics["systems"], list(metrics["splits"])
    if "novel_words" not in systems[metrics["baselines"][0]]["splits"]["all"]["medians"]:
        return None
    figure = Figure((9, 2.8), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(systems)
    for index, (name, system) in enumerate(systems.items()):
        medians = [system["splits"][split]["medians"]["novel_words"] for split in splits]
        color = _SYSTEM_COLORS[index % len(_SYSTEM_COLORS)]
        bars = axes.bar(np.arange(len(splits)) - 0.4 + (index + 0.5) * width, medians, width, label=name, color=color)
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(splits)), [SPLIT_LABELS[split] for split in splits])
    axes.set_ylabel("Words not in the document")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def plot_ratings(metrics: results.ExperimentMetrics) -> Figure | None:
    counts = {name: system["judge"]["counts"] for name, system in metrics["systems"].items() if "judge" in system}
    if not counts:
        return None
    figure = Figure((9, 1.1 + 0.32 * len(counts)), layout="constrained")
    criteria = list(next(iter(counts.values())))
    for axes, criterion in zip(figure.subplots(1, len(criteria), sharey=True), criteria, strict=True):
        table = np.array([system_counts[criterion] for system_counts in counts.values()])
        percentages = 100 * table / np.maximum(table.sum(1, keepdims=True), 1)
        for score, color in enumerate(_SCORE_COLORS):
            axes.barh(
                list(counts),
                percentages[:, score],
                left=percentages[:, :score].sum(1),
                color=color,
                label=str(score + 1),
            )
        axes.set(title=criterion.capitalize(), xlim=(0, 100), ylim=(len(counts) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter())
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, ncols=5, loc="outside lower center")
    return figure


def plot_trade_off(metrics: results.SweepMetrics) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    trials = [trial for trial in metrics["trials"] if trial["ratio"] and trial["outcome"] != "diverged"]
    left, right = figure.subplots(1, 2, sharex=True)
    for axes, label in (left, "Bits per byte ÷ base"), (right, "Parameters added"):
        for trial in trials:
            point = (
                trial["tokens_saved_percent"],
                (trial["ratio"] if axes is left else trial["parameters_added"]) or 0,
            )
            color = COLORS[1] if trial["number"] == metrics["recommended"] else COLORS[0]
            marker = "X" if trial["acceptance"] and trial["acceptance"]["failed"] else "o"
            axes.plot(*point, marker, color=color, fillstyle="none" if trial["outcome"] == "given up" else "full")
            axes.annotate(str(trial["number"]), point, xytext=(6, -3), textcoords="offset points", fontsize=9)
        axes.set(xlabel="Tokens saved", ylabel=label)
        axes.margins(0.12)
        axes.xaxis.set_major_formatter(PercentFormatter(decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    left.axhline(metrics["max_ratio"] or 1, color=COLORS[2], linestyle="--", linewidth=1)
    right.yaxis.set_major_formatter(EngFormatter(sep=""))
    caption = "Orange is recommended; crosses failed the acceptance check; hollow trials were given up early."
    figure.supxlabel(caption, fontsize=9, color=COLORS[2])
    return figure


def plot_retrieval_curves(metrics: results.DefinitionsMetrics) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    labels: dict[Literal["success", "mrr"], str] = {"success": "Success@k", "mrr": "MRR@k"}
    for axes, (metric, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, model in metrics["models"].items():
            curve, style = model["curves"][metric], "--" if model["kind"] == "decoder" else "-"
            axes.plot([*map(int, curve)], [*curve.values()], style, label=name.replace("$", r"\$"))
        axes.set(xscale="log", xlabel="k", ylabel=label, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, ncols=3, loc="outside lower center")
    return figure


def plot_correlation_matrix(correlations: results.CorrelationMatrix) -> Figure:
    figure, values, names = (
        Figure((9, 6.5), layout="constrained"),
        np.array(correlations["matrix"], float),
        correlations["names"],
    )
    for full_text, abbreviation in _ABBREVIATIONS.items():
        names = [name.replace(full_text, abbreviation) for name in names]
    (axes := figure.subplots()).imshow(values, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    for (row, column), value in np.ndenumerate(values):
        color = "white" if abs(value) > 0.6 else "black"
        axes.text(
            column, row, "–" if np.isnan(value) else f"{value:.2f}", ha="center", va="center", color=color, size=8
        )
    return figure
