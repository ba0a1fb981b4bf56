"""`run` from end to end."""

import json
import re

import pyarrow.parquet as pq
import pytest
import yaml

import vocab_ray
from mlflow import MlflowClient
from tests.support.endpoint import serve_mock_endpoint
from tests.support.processes import ROOT
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.cli import formatting
from vocab_ray.data.corpus import read_shard
from vocab_ray.evaluation.leakage import find_leaked_pairs
from vocab_ray.experiments.plan import plan_experiment
from vocab_ray.experiments.recipe import load_recipe
from vocab_ray.experiments.search import SearchSettings
from vocab_ray.pipeline.settings import AdaptOptions, OverrideSettings, ReportSettings
from vocab_ray.settings import parse_section
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.summarization.settings import TASKS
from vocab_ray.summarization.splits import remove_test_overlap

SHIPPED_RECIPES = [path for path in sorted(ROOT.glob("jobs/*.yaml")) if "model:" in path.read_text()]
MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def recipe(models, encoder, task, pairs, documents, write_table, write_corpus, tmp_path):
    write_table([pair | {"source": f"{pair['source']} {MARKUP}"} for pair in pairs])
    write_corpus([*documents, *(f"{pair['source']} {MARKUP}" for pair in pairs)])

    def write_recipe(**changes):
        content = {
            "model": str(models["llama"]),
            "corpus": "corpus.jsonl",
            "pairs": "pairs.jsonl",
            "out": "run",
            "task": str(task),
            "adapt": TINY_RUN,
            "variants": {"pretraining": {"budget": 0}, "words": {"method": "words"}, "phrases": None},
            "summarize": {"retriever": str(encoder)},
            "score": {"encoder": str(encoder)},
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(content | changes, sort_keys=False))
        return tmp_path / "recipe.yaml"

    return write_recipe


def test_run_compares_all_systems_and_caches_every_stage(recipe, pairs, tmp_path, capsys):
    with serve_mock_endpoint(lambda prompt: "4" if "grading" in prompt else MARKUP) as (url, requests):
        path = recipe(
            others={"closed": {"model": "big", "endpoint": url}}, judge={"model": "j", "endpoint": url, "documents": 3}
        )
        metrics = vocab_ray.run(path)
        stderr, out = capsys.readouterr().err, tmp_path / "run"
        request_count, private_report = len(requests), (out / "report.html").read_text()
        rerun_metrics = vocab_ray.run(path, quote_examples=True)
    assert list(metrics["systems"]) == ["base", "pretraining", "words", "phrases", "closed"]
    assert stderr.count("Read 1,") == stderr.count("base model on domain") == stderr.count("Embedding") == 1
    assert rerun_metrics == metrics
    assert len(requests) == request_count + 2
    assert "Training on" not in capsys.readouterr().err
    assert json.loads((out / "metrics.json").read_text()) | {"out": str(out)} == metrics

    base, phrases = (metrics["systems"][name]["splits"]["all"] for name in ("base", "phrases"))
    assert set(phrases["versus"]) == {"base", "pretraining"}
    assert len(phrases["versus"]["base"]["bertscore"]["interval"]) == 2
    assert phrases["generation"]["prompt_tokens_per_summary"] < base["generation"]["prompt_tokens_per_summary"]
    assert phrases["fragment_score"]["source"] < base["fragment_score"]["source"]
    assert metrics["systems"]["words"]["judge"]["means"]["coherence"] == 4
    assert metrics["systems"]["words"]["adaptation"]["acceptance"]["documents"] == 2
    assert "Acceptance check of words" in formatting.format_run_result(metrics)
    assert "against pretraining" in formatting.format_run_result(metrics)

    tested = [row for path in out.glob("summaries/*/words.parquet") for row in pq.read_table(path).to_pylist()]
    trained = {text for path in out.glob("stages/corpus-*/*.arrow") for text in read_shard(path)["text"].to_pylist()}
    assert base["generation"]["summaries"] == len({row["id"] for row in tested}) < len(tested)
    assert not trained & {row["source"] for row in tested}
    assert any(MARKUP in text for text in trained)
    for row in tested:
        assert row["demonstration_id"] not in {other["id"] for other in tested if other["split"] == row["split"]}

    variant = ModelFiles.from_directory(out / "variants" / "words" / "model")
    assert find_leaked_pairs(variant, [tested[0], {"source": min(trained)}]) == [False, True]

    report = (out / "report.html").read_text()
    assert (out / "report.html").stat().st_mode & 0o077 == 0
    assert "alert(1)" not in private_report
    assert "&lt;script&gt;" in report
    assert MARKUP not in report
    assert str(tmp_path.parent) not in report + (out / "metrics.json").read_text()
    assert not re.search(r'(src|href)="http', report)

    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert {run.info.run_name for run in runs if "mlflow.parentRunId" in run.data.tags} == {
        "pretraining",
        "words",
        "phrases",
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"varaints": {}}, "did you mean variants"),
        ({"variants": {"a": {"methd": "words"}}}, "a: There is no option methd; did you mean method"),
        ({"variants": {"../a": {}}}, "must be letters"),
        ({"variants": {"base": {}}}, "not base"),
        ({"summarize": {"max_characters": 0}}, "summarize: max_characters cannot be 0"),
        ({"judge": {"documents": 3}}, "judge: model is missing"),
        ({"judge": {"model": "./absent"}}, "neither a directory"),
        ({"score": {"encoder": "./absent"}}, "BERTScore needs it"),
        ({"pairs": "absent.csv"}, "does not exist"),
        ({"task": "ebm"}, "no column 'query'"),
        ({"summarize": {"gpus_per_replica": 99, "retriever": "bm25"}}, "has room for"),
        ({"score": {"metrics": 5}}, "metrics cannot be"),
        ({"format_version": 2}, "format_version"),
    ],
)
def test_run_rejects_an_invalid_recipe_before_writing(recipe, tmp_path, change, message):
    with pytest.raises(VocabRayError, match=message):
        vocab_ray.run(recipe(**change))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", SHIPPED_RECIPES, ids=lambda path: path.stem)
def test_plan_experiment_accepts_each_unmodified_shipped_recipe(path):
    """Validate every section's schema, which `plan_experiment` does before it resolves the model."""
    recipe = load_recipe(path, OverrideSettings(model="./absent"), ReportSettings())
    options = [recipe.adapt | variant for variant in recipe.variants.values()]
    if recipe.sweep:
        trials = parse_section(SearchSettings, recipe.sweep, "sweep").sample_trial_options()
        options += [recipe.adapt | trial for trial in trials]
    for variant in options:
        parse_section(AdaptOptions, variant, path)
    assert recipe.task in (None, *TASKS)
    with pytest.raises(
        VocabRayError, match=r"The model \./absent" if recipe.pairs or recipe.terms else "nothing to test"
    ):
        plan_experiment(recipe)


@pytest.mark.parametrize("path", SHIPPED_RECIPES, ids=lambda path: path.stem)
def test_dry_run_plans_each_shipped_recipe_with_tiny_inputs(path, recipe, models, t5s, task, tmp_path):
    content = yaml.safe_load(re.sub(r"word_list: [^,}]*", f"word_list: {task}.words", path.read_text()))
    task.with_name(f"{task.name}.words").write_text("xylophone")
    tiny = yaml.safe_load(recipe().read_text())
    for section in (content.get("adapt", {}), content.get("summarize", {}), content.get("judge", {})):
        for name in section.keys() & {"context", "device", "gpus_per_replica", "general_corpus", "text_column"}:
            del section[name]
    for name in ("summarize", "score"):
        content[name] = content.get(name, {}) | tiny[name]
    if "judge" in content:
        content["judge"]["model"] = str(models["qwen2"])
    overrides = {name: tiny[name] for name in ("model", "corpus", "pairs", "task")}
    if "t5" in content["model"]:
        overrides["model"] = str(t5s["t5"])
    for name in ("split", "test_pairs", "terms"):
        content.pop(name, None)
    (copy := tmp_path / path.name).write_text(yaml.safe_dump(content | overrides))
    if "sweep" in content:
        assert vocab_ray.sweep(copy, dry_run=True)["trials"] == 4
    assert vocab_ray.run(copy, dry_run=True)["variants"].keys() == content.get("variants", {}).keys()


def test_run_rejects_one_api_key_for_two_endpoints(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("VOCAB_RAY_ENDPOINT_KEY", "key")
    with (
        serve_mock_endpoint(str) as (first_url, first_requests),
        serve_mock_endpoint(str) as (second_url, second_requests),
    ):
        others = {"first": {"model": "m", "endpoint": first_url}, "second": {"model": "m", "endpoint": second_url}}
        with pytest.raises(VocabRayError, match="would get the same key"):
            vocab_ray.run(recipe(others=others))
    assert first_requests == second_requests == []
    assert not (tmp_path / "run").exists()


def test_run_validates_endpoints_before_training(recipe, tmp_path):
    with (
        serve_mock_endpoint(lambda _: 400) as (url, requests),
        pytest.raises(VocabRayError, match="refused every request"),
    ):
        vocab_ray.run(recipe(judge={"model": "j", "endpoint": url}))
    assert len(requests) == 1
    assert not (tmp_path / "run").exists()


def test_run_chunks_long_documents_and_excludes_refused_ones_for_all(recipe, pairs, write_table, tmp_path):
    long_pair = {"id": "long", "source": "The value of the object is returned. " * 60, "summary": "Value"}
    write_table([*pairs[:4], long_pair], "test.jsonl")
    options = {"variants": {}, "test_pairs": "test.jsonl", "demonstrations": False, "score": {"metrics": "rouge_l"}}
    with serve_mock_endpoint(lambda prompt: 400 if pairs[0]["source"] in prompt else "Value") as (url, _):
        metrics = vocab_ray.run(recipe(others={"closed": {"model": "big", "endpoint": url}}, **options))
    for system in metrics["systems"].values():
        generation = system["splits"]["all"]["generation"]
        assert (generation["summaries"], generation["chunked"]) == (4, 1)
    for text in formatting.format_run_result(metrics), (tmp_path / "run" / "report.html").read_text():
        assert "closed gave no summary for 1 documents" in text


def test_remove_test_overlap_drops_duplicates_and_group_members(pairs):
    test, other = pairs[0] | {"group": "a"}, pairs[2] | {"group": "c"}
    different_query = pairs[0] | {"group": "d", "query": "Why?"}
    overlapping = [test | {"source": f"{test['source']} ".upper(), "group": "b"}, pairs[1] | {"group": "a"}]
    assert list(remove_test_overlap([test], [*overlapping, other, different_query])) == [other, different_query]


def test_run_resolves_data_paths_against_the_data_option(recipe, tmp_path):
    path = recipe(corpus="data/corpus.jsonl", pairs="data/pairs.jsonl")
    assert vocab_ray.run(path, data=tmp_path, dry_run=True)["variants"]["words"]["documents"] == 1060
