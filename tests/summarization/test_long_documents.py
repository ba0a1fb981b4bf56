"""No command loses text that exceeds a model's context."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vocab_ray
from tests.support.endpoint import serve_mock_endpoint
from vocab_ray import VocabRayError
from vocab_ray.cli import formatting
from vocab_ray.generation.engines.interface import GenerationOutput
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.model.encoder import Encoder
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.summarization.chunking import SummaryJob, complete_jobs, split_evenly, split_source
from vocab_ray.summarization.prompts import PromptBuilder
from vocab_ray.summarization.task import load_task


@pytest.fixture(scope="module")
def prompt_encoders(models):
    return [PromptEncoder(ModelFiles.from_directory(models[family])) for family in ("qwen2", "mistral")]


@settings(max_examples=25)
@given(
    parts=st.lists(
        st.tuples(st.sampled_from(["Fever. ", "患者", "x", "\n\n", "<|end|>", "🙂 "]), st.integers(1, 300)),
        min_size=1,
        max_size=5,
    ),
    max_characters=st.sampled_from([30, 4000]),
)
def test_split_source_covers_the_text_and_every_round_fits(prompt_encoders, task, parts, max_characters):
    pair = {"source": "A" + "".join(text * count for text, count in parts)}
    prompt_builder = PromptBuilder(load_task(str(task)), prompt_encoders, max_characters)
    assert "".join(split_source(prompt_builder, pair)) == pair["source"]

    def generate_longest_outputs(requests):
        requests = list(requests)
        assert all(prompt_encoders[1].fits_context(request.prompt, 1) for request in requests)
        return [GenerationOutput(("word " * 800)[: request.max_characters], "length", 1, 1) for request in requests]

    [job] = complete_jobs(prompt_builder, [SummaryJob(prompt_builder, pair, None, False)], generate_longest_outputs)
    assert len(job.output.text) == max_characters
    assert job.output.tokens >= job.chunk_count


def test_split_evenly_ends_chunks_at_sentence_boundaries():
    assert all(chunk.endswith(". ") for chunk in split_evenly("The appeal is allowed. " * 100, 7))


def test_summarize_reads_every_chunk_of_a_long_document(models, task, write_table, tmp_path):
    filler = "The value of the object is returned. " * 60
    table = write_table([{"source": f"FACT1. {filler} FACT2. {filler} FACT3."}, {"source": "FACT4."}])
    with serve_mock_endpoint(lambda prompt: " ".join(re.findall(r"FACT\d", prompt)) or "-") as (url, _):
        options = {"task": task, "endpoint": url, "max_characters": 60}
        result = vocab_ray.summarize("m", table, chunked := tmp_path / "a.jsonl", fit_also=models["llama"], **options)
        vocab_ray.summarize("m", table, whole := tmp_path / "b.jsonl", **options)
    rows = [json.loads(line) for line in chunked.read_text().splitlines()]
    assert [row["prediction"] for row in rows] == ["FACT1 FACT2 FACT3", "FACT4"]
    assert rows[0]["chunks"] > 4
    assert rows[1]["chunks"] == result["chunked"] == 1
    scores = vocab_ray.score([whole, chunked], metrics="novel_words")
    assert [(system["chunked"], system["different_input"]) for system in scores["systems"].values()] == [(0, 0), (1, 1)]
    assert "--fit-also" in formatting.format_score_result(scores)


def test_score_reports_documents_that_format_version_1_truncated(write_table):
    row = {"summary": "a", "prediction": "a", "finish": "stop", "shortened": "document cut"}
    assert vocab_ray.score(write_table([row, row | {"shortened": None}]), metrics="rouge_l")["truncated"] == 1


@pytest.mark.parametrize(
    ("task_name", "row", "message"),
    [
        ("label", {"source": "word " * 400, "query": "Why?"}, "cannot be combined from chunks"),
        ("ebm", {"source": "word", "query": "Why? " * 400}, "no room for a document in the context of 256 tokens"),
    ],
)
def test_summarize_rejects_a_document_that_cannot_be_chunked(models, write_table, tmp_path, task_name, row, message):
    with pytest.raises(VocabRayError, match=message):
        vocab_ray.summarize(models["llama"], write_table([row]), tmp_path / "out.jsonl", task=task_name)


def test_embed_texts_covers_the_end_of_a_long_text(encoder, documents):
    model = Encoder(ModelFiles.from_directory(encoder))
    texts = [" ".join(documents[:8]) + ending for ending in (" class" * 300, " object" * 300)]
    vectors = model.embed_texts([*texts, "class " * 20, "object " * 20])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (vectors[2:] @ vectors[:2].T).argmax(1).tolist() == [0, 1]
    assert model.embed_texts(texts[1:])[0] == pytest.approx(vectors[1], abs=1e-5)
