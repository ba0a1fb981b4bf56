"""What the terminal, the report and the model card claim about a run."""

import json
import os
from pathlib import Path

import pytest

from vocab_ray.acceptance.verdict import compare_scores
from vocab_ray.background import submit_background_call
from vocab_ray.cli.formatting import format_adapt_result
from vocab_ray.pipeline.stages.training import build_training_metrics
from vocab_ray.reporting.html import render_adapt_report, render_model_card
from vocab_ray.reporting.messages import format_adapt_summary
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.vocabulary.edit import VocabularyEdit


def build_metrics(rounds, interval=(1.01, 1.03), verdict="failed"):
    """Return the metrics of a run with one evaluation each 100 tokens; `rounds` holds each round's bits per byte."""
    states = []
    for values in rounds:
        curve = [
            {"step": step, "tokens": 100 * step, "bytes": 0, "seconds": 0, "bits_per_byte": value}
            for step, value in enumerate(values)
        ]
        states.append(TrainingState(curve=curve, best_step=values.index(min(values))))
    metrics = json.loads((Path(__file__).parents[1] / "stored/v1/metrics.json").read_text())
    metrics["bits_per_byte"]["domain"] |= {"ratio": 1.02, "interval": interval}
    is_failed = verdict == "failed"
    measures = {"lookup": compare_scores("lookup", [100] * 20, [0 if is_failed else 100] * 20, range(20))}
    acceptance = {"verdict": verdict, "failed": ["lookup"] * is_failed, "documents": 20, "min_documents": 16}
    metrics |= {"acceptance": acceptance | {"measures": measures}, "is_read_only": False}
    metrics["settings"] |= {"acceptance_documents": 20, "method": "phrases"}
    return metrics | {"training": build_training_metrics(states, 2048, 1.0)}


def test_the_card_of_an_untrained_checkpoint_claims_no_training():
    card = render_model_card(build_metrics([[2, 3, 4], [2, 3]]), is_from_hub=False)
    assert "UNTRAINED" in card and "LoRA" not in card and "were trained" not in card and "--train-more" not in card


def test_the_card_counts_neither_calibration_nor_discarded_steps():
    card = render_model_card(build_metrics([[3, 2, 4, 4], [2, 1]]), is_from_hub=False)
    assert "had 200 tokens of training" in card and "--train-more" in card


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((1.01, 1.03), "worse than"),
        ((0.99, 1.03), "no significant difference"),
        ((0.97, 0.99), "better than"),
        ((1.02, 1.02), "too few passages"),
    ],
)
def test_the_diagnostic_follows_the_interval(interval, expected):
    text = " ".join(format_adapt_summary(build_metrics([[3, 2]], interval)))
    assert expected in text


@pytest.mark.parametrize("verdict", ["passed", "failed", "inconclusive", "not_checked"])
def test_the_verdict_leads_and_only_a_pass_is_worded_as_one(verdict):
    metrics = build_metrics([[3, 2]], verdict=verdict)
    first_line = format_adapt_result(metrics | {"out": ""}).splitlines()[0]
    assert verdict.replace("_", " ").upper() in first_line
    assert ("pass" in first_line.lower()) == (verdict == "passed")
    assert f"vocabulary\n\n**{first_line}**\n\n| Measure |" in render_model_card(metrics, is_from_hub=False)


def test_a_failure_names_the_measure_and_only_options_that_would_change_the_run():
    metrics = build_metrics([[3, 2]])
    card = render_model_card(metrics, is_from_hub=False)
    assert "FAILED on lookup" in card and "--method words" in card and "--new-tokens read" in card
    assert 'subfolder="labels"' not in card
    metrics["settings"]["method"] = "words"
    card = render_model_card(metrics | {"is_read_only": True}, is_from_hub=False)
    assert "smaller --budget" in card and "--method words" not in card and "--new-tokens read" not in card
    assert "read only" in card and 'subfolder="labels"' in card


def test_report_is_rendered_when_the_helper_process_exits_while_plotting(monkeypatch, capsys):
    monkeypatch.setattr(
        "vocab_ray.reporting.html.submit_background_call", lambda *_: submit_background_call(os._exit, 9)
    )
    report = render_adapt_report(build_metrics([[2, 1]]), None, VocabularyEdit(1, (), ()), [])
    assert "Acceptance check FAILED" in report and "could not be plotted" in report
    assert "exited with status 9" in capsys.readouterr().err
