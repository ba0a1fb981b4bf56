"""`adapt` from end to end, with real MLflow. cli/test_main.py and cluster/test_workers.py run it on Ray."""

import html
import json
import shutil
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import vocab_ray
from mlflow import MlflowClient
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.cli import formatting
from vocab_ray.cli.main import run_cli
from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus
from vocab_ray.pipeline.adapt import run_adapt_pipeline
from vocab_ray.pipeline.config import resolve_adapt_config, resolve_adapt_inputs
from vocab_ray.storage.output_directory import lock_output_directory
from vocab_ray.storage.stage_cache import StageCache
from vocab_ray.tracking import Tracker
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.model import AdaptedModel
from vocab_ray.vocabulary.edit import VocabularyEdit

STOCK_TRANSFORMERS_SCRIPT = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
inputs = tokenizer(sys.argv[2], return_tensors="pt")
output_ids = model.generate(**inputs, min_new_tokens=3, max_new_tokens=3)
assert "vocab_ray" not in sys.modules
print(json.dumps([inputs.input_ids.shape[1], output_ids.shape[1]]))
"""


@pytest.fixture(scope="module")
def completed_run(models, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "my run? 100%"
    return out, vocab_ray.adapt(models["llama"], corpus, out, **TINY_RUN)


def rerun_and_get_cache_hits(model, corpus, output_directory, **options):
    inputs, cache = (
        resolve_adapt_inputs(model, corpus, output_directory, TINY_RUN | options),
        StageCache(output_directory),
    )
    run_adapt_pipeline(inputs, Executor(), Tracker(None, output_directory), cache)
    return set(cache.hits)


def test_export_runs_in_stock_transformers(completed_run, models, documents):
    out, metrics = completed_run
    text = documents[0][:300]
    process = subprocess.run(
        [sys.executable, "-c", STOCK_TRANSFORMERS_SCRIPT, out / "model", text], capture_output=True, check=True
    )
    length, total = json.loads(process.stdout)
    assert length < len(AutoTokenizer.from_pretrained(models["llama"]).encode(text))
    assert total == length + 3
    assert json.loads((out / "metrics.json").read_text()) | {"out": str(out)} == metrics
    assert metrics["training"]["tokens"] == TINY_RUN["train_tokens"]
    assert {check["promise"] for check in metrics["checks"]} == {1, 2, 3, 4}


def test_training_updates_only_the_changed_embedding_rows(completed_run, models):
    edit = VocabularyEdit.load(completed_run[0] / "model")
    old, new = (
        load_file(directory / "model.safetensors") for directory in (models["llama"], completed_run[0] / "model")
    )
    initial_rows = load_file(completed_run[0] / "stages" / "rows" / "row_starts.safetensors")
    unchanged_ids = [index for index in range(edit.base_rows) if index not in edit.ids]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert len(new[name]) == edit.total_rows
        assert torch.equal(new[name][unchanged_ids], old[name][unchanged_ids])
    (directory,) = completed_run[0].glob("stages/training-*/")
    trained_rows = load_file(TrainingState.load(directory).get_best_weights_path(directory))["input"]
    assert torch.equal(new["model.embed_tokens.weight"][edit.ids], trained_rows.to(new["lm_head.weight"]))
    assert torch.equal(new["lm_head.weight"][edit.ids], initial_rows["output/start"].to(new["lm_head.weight"]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("distill", "read", "phrases")),
        ({"method": "words", "new_tokens": "write"}, ("distill", "write", "words")),
        ({"training": "next-token"}, ("next-token", "write", "words")),
        ({"training": "paper"}, ("paper", "write", "words")),
        ({"budget": 0}, ("next-token", "write", "words")),
    ],
)
def test_defaults_follow_the_training_objective(completed_run, models, corpus, tmp_path, options, expected):
    inputs = resolve_adapt_inputs(models["llama"], corpus, tmp_path, options)
    settings = resolve_adapt_config(inputs, Corpus.open(completed_run[0] / "stages/corpus"), Executor()).to_settings()
    assert (settings["training"], settings["new_tokens"], settings["method"]) == expected


@pytest.mark.parametrize("options", [{"training": "distill", "budget": 0}, {"training": "paper", "new_tokens": "read"}])
def test_incompatible_objectives_are_rejected_before_any_work(models, corpus, tmp_path, options):
    with pytest.raises(VocabRayError, match="--training distill"):
        vocab_ray.adapt(models["llama"], corpus, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_tracking_records_settings_curves_and_report(completed_run):
    out, metrics = completed_run
    client = MlflowClient(f"sqlite:///{shutil.copy(out / 'mlflow.db', out.parent / 'copy.db')}")
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert (run.info.status, run.data.params["budget"]) == ("FINISHED", "100")
    curve = sorted(
        (point.step, point.value) for point in client.get_metric_history(run.info.run_id, "curve/bits_per_byte")
    )
    assert curve == [(point["tokens"], point["bits_per_byte"]) for point in metrics["training"]["curve"]]
    assert {artifact.path for artifact in client.list_artifacts(run.info.run_id)} == {"metrics.json", "report.html"}


def test_shared_outputs_contain_no_document_or_path(completed_run, documents, corpus, models):
    out = completed_run[0]
    shared_bytes = b"".join(
        p.read_bytes() for p in out.rglob("*") if p.is_file() and "stages" not in p.relative_to(out).parts
    )
    assert not [text for text in documents if text[20:70].encode() in shared_bytes]
    assert str(corpus.parent).encode() not in shared_bytes
    assert str(models["llama"]).encode() not in shared_bytes
    assert "Held-out sentences" not in (out / "report.html").read_text()


def test_cache_reruns_exactly_the_stages_that_depend_on_a_change(completed_run, models, corpus, tmp_path):
    out = shutil.copytree(completed_run[0], tmp_path / "run")
    get_hits = partial(rerun_and_get_cache_hits, models["llama"], output_directory=out)
    base_stages = {"corpus", "counts", "general", "baseline", "acceptance", "validation", "rehearsal", "answers"}
    before_training = base_stages | {"vocabulary", "text", "rows"}
    assert get_hits(corpus) == before_training | {"training", "model"}
    (out / "model" / "model.safetensors").write_bytes(b"half")
    assert get_hits(corpus) == before_training | {"training"}
    assert get_hits(corpus, learning_rate=0.01) == before_training
    assert get_hits(corpus, budget=50) == base_stages
    moved_corpus = shutil.copy(corpus, tmp_path)
    assert get_hits(moved_corpus, budget=50, train_more=[2048]) == before_training - {"corpus"} | {"training"}
    assert json.loads((out / "metrics.json").read_text())["training"]["tokens"] == TINY_RUN["train_tokens"] + 2048


def test_rerun_backs_up_a_modified_model_directory(completed_run, models, corpus, tmp_path):
    out = shutil.copytree(completed_run[0], tmp_path / "run")
    for name in ("mine.gguf", "README.md"):
        (out / "model" / name).write_text("mine")
    vocab_ray.adapt(models["llama"], corpus, out, **TINY_RUN)
    assert (out / "model" / "README.md").read_text() == "mine"
    vocab_ray.adapt(models["llama"], corpus, out, **TINY_RUN | {"budget": 50})
    assert [(out / "model-kept-1" / name).read_text() for name in ("mine.gguf", "README.md")] == ["mine", "mine"]
    assert len(VocabularyEdit.load(out / "model").rows) == 50


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"context": 128, "new_tokens": "write"}),
        ("gpt2", {"precision": "bfloat16"}),
        ("mistral", {"slots": "rare", "max_growth": 0, "training": "next-token"}),
        ("llama", {"method": "paper", "training": "paper", "learning_rate": 1e-3}),
        ("qwen2", {"budget": 0, "learning_rate": 0.01}),
    ],
)
def test_export_matches_training_for_each_family(models, corpus, tmp_path, family, options):
    metrics = vocab_ray.adapt(models[family], corpus, tmp_path, **TINY_RUN | options)
    curve = metrics["training"]["curve"]
    if metrics["settings"]["training"] == "distill":  # a random teacher has no skill to recover
        assert curve[-1]["bits_per_byte"] != curve[0]["bits_per_byte"]
    else:
        assert curve[-1]["bits_per_byte"] < curve[0]["bits_per_byte"]
    assert (metrics["vocabulary"]["tokens_saved_percent"] > 5) == (options.get("budget") != 0)
    assert ("chat" in metrics) == (family == "qwen2")
    assert vocab_ray.verify(tmp_path / "model", models[family], corpus)["passed"]
    base, new = (AutoModelForCausalLM.from_pretrained(directory) for directory in (models[family], tmp_path / "model"))
    assert new.config.tie_word_embeddings == (base.config.tie_word_embeddings and not metrics["is_read_only"])


def test_verify_detects_modified_weights(completed_run, models, tmp_path):
    directory = shutil.copytree(completed_run[0] / "model", tmp_path / "model")
    weights = load_file(directory / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"].roll(1, 0)}, directory / "model.safetensors")
    failed = [check["claim"] for check in vocab_ray.verify(directory, models["llama"])["checks"] if not check["passed"]]
    assert failed == ["No new token can be the greedy choice", "It gives the ids and probabilities that were trained"]


def test_report_escapes_quoted_markup(models, documents, write_corpus, tmp_path):
    source = write_corpus(
        [f"An abnormality of the <script>alert()</script> of the skin, <b>seen</b> early. {d}" for d in documents]
    )
    vocab_ray.adapt(models["gpt2"], source, tmp_path / "run", **TINY_RUN, method="phrases", quote_examples=True)
    report = (tmp_path / "run" / "report.html").read_text()
    assert "Held-out sentences" in report
    assert "&lt;" in report
    assert "<script" not in report
    assert "<b>seen" not in report


def test_failed_check_writes_everything_and_exits_with_status_3(
    models, documents, pairs, write_corpus, write_table, tmp_path, capsys
):
    corpus, out = write_corpus([*documents, *(pair["source"] for pair in pairs)]), tmp_path / "run"
    options = TINY_RUN | {"train_tokens": 0, "acceptance_documents": 16, "acceptance_pairs": write_table(pairs)}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with mock.patch("vocab_ray.acceptance.verdict.MAX_COPYING_RATIO", 0.1):  # a random model has no skill to lose
        assert run_cli(["adapt", f"--model={models['llama']}", f"--corpus={corpus}", f"--out={out}", *flags]) == 3
    verdict = capsys.readouterr().out.splitlines()[0]
    assert verdict.startswith("Acceptance check FAILED on copying")
    assert verdict in (out / "model" / "README.md").read_text()
    assert verdict in html.unescape((out / "report.html").read_text())
    metrics = json.loads((out / "metrics.json").read_text())
    assert "copying" in metrics["acceptance"]["failed"]
    assert metrics["acceptance"]["documents"] == metrics["acceptance"]["measures"]["pairs"]["cases"] == 16
    assert metrics["corpus"]["kept_out"] >= len(pairs)


def test_adapt_rejects_a_locked_output_directory(models, corpus, tmp_path):
    with lock_output_directory(tmp_path, "adapt"), pytest.raises(VocabRayError, match="Another run"):
        vocab_ray.adapt(models["llama"], corpus, tmp_path, **TINY_RUN)


def test_dry_run_estimates_from_the_model_shape_and_writes_nothing(models, corpus, documents, tmp_path):
    options = TINY_RUN | {"precision": "float32", "dry_run": True}
    estimate = vocab_ray.adapt(models["llama"], corpus, tmp_path / "run", **options)
    weights = load_file(models["llama"] / "model.safetensors")
    parameter_count = sum(weight.numel() for weight in weights.values())
    width_sum = sum(sum(weight.shape) for name, weight in weights.items() if name.endswith("_proj.weight"))
    trainable_bytes = 16 * TINY_RUN["lora_rank"] * width_sum + 44 * TINY_RUN["budget"] * 32
    checkpoint_bytes = sum(weight.nbytes for weight in weights.values())
    data_bytes = sum(len(text.encode()) for text in documents) + 4 * TINY_RUN["train_tokens"]
    assert estimate["disk_bytes"] == 2 * (checkpoint_bytes + trainable_bytes) + data_bytes
    assert "minutes" in formatting.format_adapt_result(estimate)

    def estimate_with(**changes):
        with mock.patch("vocab_ray.pipeline.estimate._measure_flops", return_value=10 * parameter_count):
            return vocab_ray.adapt(models["llama"], corpus, tmp_path / "run", **options, **changes)

    default, recomputing = estimate_with(), estimate_with(gradient_checkpointing=True)
    assert default["memory_bytes"] - estimate_with(four_bit=True)["memory_bytes"] == round(
        (4 - 0.5625) * sum(weight.numel() for name, weight in weights.items() if name.endswith("_proj.weight"))
    )
    assert recomputing["seconds"] > default["seconds"]
    estimate = estimate_with(train_more=[1000])
    assert default["seconds"] < estimate["seconds"] < default["seconds"] * 9192 / 8192
    assert "9,192 training tokens" in formatting.format_adapt_result(estimate)
    assert not (tmp_path / "run").exists()


def test_dry_run_and_metrics_report_the_same_settings(models, documents, write_corpus, tmp_path):
    # This corpus supports fewer tokens than the default budget, so the row count differs from it.
    options = {"train_tokens": 2304, "train_more": [256], "min_documents": 10, "eval_tokens": 200, "rehearsal": 0}
    arguments = (models["llama"], write_corpus(documents[:60]), tmp_path / "run")
    estimate, metrics = (vocab_ray.adapt(*arguments, **options, dry_run=dry_run) for dry_run in (True, False))
    assert metrics["vocabulary"]["rows"] < estimate["budget"]
    for name in ("budget", "train_tokens", "train_more", "workers", "device", "precision", "acceptance_documents"):
        assert estimate[name] == metrics["settings"][name], name


def test_out_of_memory_is_not_reported_as_an_unsupported_architecture(models, corpus, tmp_path):
    error = torch.OutOfMemoryError("CUDA out of memory")
    with mock.patch.object(AdaptedModel, "compute_token_nll", side_effect=error), pytest.raises(torch.OutOfMemoryError):
        vocab_ray.adapt(models["llama"], corpus, tmp_path, **TINY_RUN)
