"""What a released version wrote must still open. Never regenerate `stored/`; add a directory for each new version."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from starlette.testclient import TestClient
from transformers import pipeline

import vocab_ray
from vocab_ray import VocabRayError
from vocab_ray.cluster.executor import Executor
from vocab_ray.experiments.recipe import load_recipe
from vocab_ray.generation.output_cache import OutputCache
from vocab_ray.model.checks import ReferenceOutput
from vocab_ray.pipeline.adapt import run_adapt_pipeline
from vocab_ray.pipeline.config import resolve_adapt_inputs
from vocab_ray.pipeline.serve import Service
from vocab_ray.pipeline.settings import OverrideSettings, ReportSettings, ServeOptions
from vocab_ray.reporting.html import render_model_card
from vocab_ray.serving.batching import Batcher
from vocab_ray.settings import parse_options
from vocab_ray.storage.output_directory import validate_output_directory
from vocab_ray.storage.stage_cache import StageCache
from vocab_ray.summarization.task import load_task
from vocab_ray.tracking import Tracker
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.vocabulary.edit import VocabularyEdit

V1 = Path(__file__).parents[1] / "stored" / "v1"
# The options with which v1-run.tar.xz was written. It also had train_more=[512].
V1_OPTIONS = {
    "budget": 12, "train_tokens": 3072, "batch_tokens": 256, "context": 64, "eval_tokens": 400, "lora_rank": 2,
    "rehearsal": 0,
}  # fmt: skip


@pytest.fixture
def stored_run(tmp_path):
    """The base model, corpus and output directory of an `adapt` run in format version 1."""
    with tarfile.open(V1.with_name("v1-run.tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "base", tmp_path / "corpus.jsonl", tmp_path / "run"


def test_train_more_continues_a_version_1_run(stored_run):
    base, corpus, output_directory = stored_run
    assert vocab_ray.verify(output_directory / "model", base, corpus)["passed"]
    names = ["stages/corpus/held_out.json", "model/tokenizer.json"]
    expected_edit = VocabularyEdit.load(output_directory / "model")
    expected_files = [(output_directory / name).read_bytes() for name in names]
    curve = json.loads((output_directory / "metrics.json").read_text())["training"]["curve"]
    for rounds in ([512, 256], [512, 256, 256]):
        training_directories = set(output_directory.glob("stages/training-*/"))
        metrics = vocab_ray.adapt(*stored_run, **V1_OPTIONS, train_more=rounds)
        (new_directory,) = set(output_directory.glob("stages/training-*/")) - training_directories
        initial_bits = TrainingState.load(new_directory).curve[0]["bits_per_byte"]
        assert initial_bits == pytest.approx(min(point["bits_per_byte"] for point in curve), abs=1e-5)
        assert metrics["training"]["curve"][:-1] == curve
        curve = metrics["training"]["curve"]
    assert [(output_directory / name).read_bytes() for name in names] == expected_files
    assert VocabularyEdit.load(output_directory / "model") == expected_edit
    assert metrics["settings"]["training"] == "next-token"


def test_a_version_1_model_is_served_as_stock_transformers_generates(stored_run, task):
    model_directory, prompt = stored_run[2] / "model", "Abnormality of the"
    service = Service.from_options(model_directory, parse_options(ServeOptions, {"task": task}))
    app = service.build_asgi_app(None, [Batcher(each.load_local_engine) for each in service.generators.values()])
    client = TestClient(app, "http://127.0.0.1", client=("127.0.0.1", 1))
    response = client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 4, "temperature": 0}).json()
    expected = pipeline("text-generation", str(model_directory))(prompt, max_new_tokens=4, do_sample=False)
    assert prompt + response["choices"][0]["text"] == expected[0]["generated_text"]


def test_train_more_rejects_other_inputs_for_a_version_1_run(stored_run):
    with pytest.raises(VocabRayError, match="--lora-rank 2, not 4"):
        vocab_ray.adapt(*stored_run, **V1_OPTIONS | {"lora_rank": 4}, train_more=[512, 256])
    with pytest.raises(VocabRayError, match=r"start with .*\[512\]"):
        vocab_ray.adapt(*stored_run, **V1_OPTIONS, train_more=[256])
    stored_run[1].write_text("".join(stored_run[1].read_text().splitlines(keepends=True)[:100]))
    with pytest.raises(VocabRayError, match="--corpus has"):
        vocab_ray.adapt(*stored_run, **V1_OPTIONS, train_more=[512, 256])


def test_rerun_rebuilds_a_version_1_run_and_keeps_its_model(stored_run):
    expected = load_file(stored_run[2] / "model" / "model.safetensors")
    cache = StageCache(stored_run[2])
    run_adapt_pipeline(resolve_adapt_inputs(*stored_run, V1_OPTIONS), Executor(), Tracker(None, stored_run[2]), cache)
    assert cache.hits == []
    torch.testing.assert_close(
        load_file(stored_run[2] / "model-kept-1" / "model.safetensors"), expected, rtol=0, atol=0
    )


def test_loaders_read_version_1_run_files(tmp_path):
    edit, reference_output, state = VocabularyEdit.load(V1), ReferenceOutput.load(V1), TrainingState.load(V1)
    assert [row.token for row in edit.rows] == [left + right for left, right in edit.merges]
    assert (edit.rows[0].retired, edit.added_rows, edit.pre_tokenizer["type"]) == ("12345", 3, "Sequence")
    assert len(reference_output.ids) == len(reference_output.nats) + 1
    assert state.outcome == "complete"
    assert "4 rows hold new tokens" in render_model_card(
        json.loads((V1 / "metrics.json").read_text()), is_from_hub=False
    )
    assert validate_output_directory(V1, "adapt", tmp_path) == V1.resolve()


def test_loaders_read_version_1_recipes_outputs_and_keys(tmp_path):
    recipe = load_recipe(V1 / "recipe.yaml", OverrideSettings(), ReportSettings())
    assert recipe.variants == {"words": {"method": "words"}}
    assert load_task(recipe.task).columns == ["source", "query"]
    assert [(output.text, output.tokens) for output in dict(OutputCache(V1).read_outputs()).values()] == [
        ("Short stature", 3)
    ]
    (sheet := tmp_path / "rated.csv").write_text("item,fluency,coherence,relevance,faithfulness\ns5f6a7b8c9d,1,2,3,4")
    assert vocab_ray.ratings(sheet, V1 / "rating.key.json")["systems"]["adapted"]["relevance"] == 3


def test_loader_rejects_a_newer_version(tmp_path):
    path = Path(shutil.copy(V1 / "vocabulary_edit.json", tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(VocabRayError, match="newer vocab-ray"):
        VocabularyEdit.load(tmp_path)
