"""`compare`: equal work for both models, and what it reports."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import vocab_ray
from tests.support.tiny_models import build_model
from vocab_ray import VocabRayError
from vocab_ray.cli.formatting import format_compare_result
from vocab_ray.evaluation.speed import match_output_length
from vocab_ray.generation import timing
from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest, SamplingOptions
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.model.loading import load_hf_tokenizer
from vocab_ray.storage.files import read_json, write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.edit import EDIT_FILE


@pytest.fixture(scope="module")
def adapted(models, corpus, tmp_path_factory):
    """An untrained model with read-only phrase tokens."""
    directory = tmp_path_factory.mktemp("phrases") / "adapted"
    vocab_ray.vocab(models["llama"], corpus, directory, budget=100, method="phrases", weights=False)
    build_model("llama", load_hf_tokenizer(directory).backend, directory)
    write_json(directory / EDIT_FILE, read_json(directory / EDIT_FILE) | {"is_read_only": True})
    return directory


def test_compare_reports_speed_at_equal_output_lengths_and_quality(adapted, models, pairs, task, write_table):
    table = write_table([*pairs[:5], {"id": "long", "source": "word " * 500, "summary": "A name"}])
    result = vocab_ray.compare(adapted, models["llama"], table, task=task, metrics="rouge_l", hourly_price=3.6)
    base, speed = result["speed"].values()
    assert (result["documents"], result["skipped"]["too_long"]) == (5, 1)
    assert speed["output_tokens"] == base["output_tokens"] > 1
    assert speed["prompt_tokens"] < base["prompt_tokens"]
    # 2 layers, keys and values, 2 heads of 8 values, float32
    assert speed["cache_bytes"] == pytest.approx(256 * (speed["prompt_tokens"] + speed["output_tokens"]))
    assert result["speedup"] == pytest.approx(speed["documents_per_second"] / base["documents_per_second"])
    assert speed["cost_per_1000_documents"] == pytest.approx(1 / speed["documents_per_second"])
    assert "rouge_l" in result["quality"]["adapted"]["versus_first"]
    assert "Skipped: 1 that exceed the context" in format_compare_result(result)


def test_compare_reads_text_files_and_finds_a_model_equal_to_itself(models, pairs, task, tmp_path):
    for pair in pairs[:4]:
        (tmp_path / f"{pair['id']}.txt").write_text(pair["source"])
    result = vocab_ray.compare(models["gpt2"], models["gpt2"], tmp_path, task=task, documents=3)
    assert (result["documents"], result["agreement"]) == (3, 100)
    assert "rouge_l" not in result["quality"]["base"]


def test_compare_rejects_documents_that_all_exceed_the_context(models, task, write_table):
    with pytest.raises(VocabRayError, match="1 exceed the context of 256"):
        vocab_ray.compare(models["gpt2"], models["gpt2"], write_table([{"source": "word " * 500}]), task=task)


def test_a_model_that_writes_phrases_gets_fewer_tokens_for_the_same_text(adapted, models, monkeypatch):
    base_encoder, encoder = (PromptEncoder(ModelFiles.from_directory(path)) for path in (models["llama"], adapted))
    assert not encoder.split_tail(encoder.encode("An abnormality of")).tail_ids  # read-only models need no healing
    monkeypatch.setattr(encoder, "_edit", replace(encoder._edit, is_read_only=False))
    text = "An abnormality of the eye"
    output = GenerationOutput(text, "stop", len(base_encoder.encode_output(text)) + 1)
    request = match_output_length(GenerationRequest("a", 5, ("\n",)), output, base_encoder, encoder)
    expected_count = len(encoder.tokenizer.encode([text])[0]) + 1
    assert request == GenerationRequest("a", sampling=SamplingOptions(expected_count, ignore_eos=True))
    assert expected_count < output.tokens


def test_time_requests_measures_each_request_from_its_own_start(models, monkeypatch):
    engine = GeneratorSpec.from_model(models["gpt2"], EngineSettings(batch_size=2)).open_engine()
    engine.step = Mock(wraps=engine.step)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: engine.step.call_count))
    requests = [GenerationRequest("a", sampling=SamplingOptions(count, ignore_eos=True)) for count in (5, 2, 4)]
    run = timing.time_requests(engine, requests)
    assert (run.first_token_seconds, run.latency_seconds, run.total_seconds) == ([1, 1, 1], [5, 2, 4], 6)
