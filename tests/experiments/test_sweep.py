"""`sweep` on real Ray Tune."""

import json
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import vocab_ray
from mlflow import MlflowClient
from tests.support.processes import COMMAND, kill_process_tree, run_background_process, wait_until
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.experiments.search import TrialCurve, select_best_trial


@pytest.fixture
def recipe(models, corpus, task, pairs, write_table, tmp_path):
    def write(adapt=None, **sweep):
        content = {"model": str(models["llama"]), "corpus": str(corpus), "out": "out", "task": str(task)}
        content |= {"pairs": str(write_table(pairs)), "score": {"metrics": ["rouge_l"]}}
        # One document gives no interval, so that no trial of a random model fails by chance.
        options = {"train_tokens": 20_000, "patience": 100, "acceptance_documents": 1} | (adapt or {})
        content |= {"adapt": TINY_RUN | options, "sweep": sweep}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return tmp_path / "recipe.yaml"

    return write


def test_sweep_resumes_prunes_and_recommends(recipe, tmp_path, capsys):
    space = {"budget": [50, 100], "learning_rate": [0.02, 1e-6]}
    # Only next-token training improves a random model.
    path = recipe({"training": "next-token"}, space=space, at_once=1, max_ratio=2)
    out = tmp_path / "out"
    with run_background_process([*COMMAND, "sweep", path], log := tmp_path / "log") as process:
        wait_until(lambda: "Trial 2" in log.read_text() or process.poll() is not None)
        kill_process_tree(process)
    assert log.read_text().count("Choosing tokens") == 1, log.read_text()
    metrics = vocab_ray.sweep(path)
    stderr = capsys.readouterr().err
    assert "Trial 1," not in stderr
    assert "Choosing tokens" not in stderr
    assert [trial["outcome"] for trial in metrics["trials"]] == ["complete", "given up"] * 2
    assert [bool(trial["acceptance"]) for trial in metrics["trials"]] == [True, False] * 2
    assert metrics["recommended"] == 3
    assert metrics["trials"][3]["tokens"] < metrics["trials"][2]["tokens"]
    assert len([*out.glob("stages/counts-*/")]) == 1
    assert (out / "sweep.png").stat().st_size
    assert json.loads((out / "metrics.json").read_text())["trials"] == metrics["trials"]
    estimate = vocab_ray.run(out / "recommended.yaml", dry_run=True)
    assert estimate["variants"]["recommended"]["budget"] == 100
    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert sorted("mlflow.parentRunId" in run.data.tags for run in runs) == [False, *[True] * 4]


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ({}, "space is missing"),
        ({"space": {"budgett": [1]}}, "did you mean budget"),
        ({"space": {"budget": []}}, "list of values"),
        ({"space": {"slots": ["dead", "composite"]}}, "need a unigram"),
        ({"space": {"method": ["words", "phrase"]}}, "method cannot be"),
    ],
)
def test_sweep_rejects_an_invalid_search_before_any_work(recipe, tmp_path, sweep, cause):
    with pytest.raises(VocabRayError, match=cause):
        vocab_ray.sweep(recipe(**sweep))
    assert not (tmp_path / "out").exists()


def test_trial_is_not_dominated_by_one_that_saves_less():
    words, phrases = TrialCurve(5, [0, 100], [1.1, 1.0]), TrialCurve(20, [0, 100], [1.4, 1.2])
    assert not phrases.is_dominated_by(words, 0.01)
    assert TrialCurve(5, [0, 50], [1.1, 1.08]).is_dominated_by(words, 0.01)


@pytest.mark.parametrize(
    ("verdicts", "max_ratio", "expected_index"),
    [
        (["passed", "passed", "passed"], None, 2),
        (["passed", "passed", "failed"], None, 1),
        (["passed", "passed", "passed"], 1.0, 1),
        (["failed", "passed", "passed"], 0.5, 1),
        (["failed", "failed", "inconclusive"], None, 2),
        (["not_checked"] * 3, None, 1),
        (["failed"] * 3, None, 0),
    ],
)
def test_best_trial_saves_most_among_those_that_pass(verdicts, max_ratio, expected_index):
    trials = [
        {"outcome": "complete", "ratio": ratio, "tokens_saved_percent": saved, "acceptance": {"verdict": verdict}}
        for ratio, saved, verdict in zip((0.9, 0.99, 1.1), (2, 5, 9), verdicts, strict=True)
    ]
    assert select_best_trial(trials, max_ratio) is trials[expected_index]


def test_sweep_recommends_a_trial_that_passes_over_one_that_saves_more(recipe, tmp_path):
    def run_trials_in_process(cluster, run_trial, indices, *args, **kwargs):
        for index in indices:
            previous_paths = set(tmp_path.rglob("best-*.safetensors"))
            run_trial(index, lambda: None)
        (weights_path,) = set(tmp_path.rglob("best-*.safetensors")) - previous_paths
        torch.manual_seed(0)  # damage the last trial's checkpoint
        save_file({name: torch.randn_like(value) for name, value in load_file(weights_path).items()}, weights_path)

    path = recipe({"train_tokens": 0, "acceptance_documents": 16}, space={"budget": [0, 100]})
    with mock.patch("vocab_ray.experiments.sweep.run_trials", run_trials_in_process):
        metrics = vocab_ray.sweep(path)
    assert [trial["acceptance"]["verdict"] for trial in metrics["trials"]] == ["passed", "failed"]
    assert metrics["recommended"] == 1
    assert "FAILED on" in (tmp_path / "out" / "report.html").read_text()
    assert not [*tmp_path.glob("out/stages/verdict-*/**/*.safetensors")]
