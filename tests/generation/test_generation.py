"""Prompts, demonstrations and engines."""

import shutil
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import vocab_ray
from tests.support.tiny_models import FAMILIES
from vocab_ray import VocabRayError
from vocab_ray.generation.engines import vllm_backend
from vocab_ray.generation.engines.interface import GenerationRequest, SamplingOptions, complete_requests
from vocab_ray.generation.engines.local import LocalEngine
from vocab_ray.generation.engines.sampler import TokenSampler
from vocab_ray.generation.engines.transformers_backend import TransformersBackend
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.model.encoder import Encoder
from vocab_ray.model.loading import load_model
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.summarization.demonstrations import DemonstrationIndex
from vocab_ray.summarization.prompts import PromptBuilder, PromptContent
from vocab_ray.summarization.settings import TASKS
from vocab_ray.summarization.task import load_task


@pytest.fixture(scope="module")
def prompt_encoders(models):
    return {family: PromptEncoder(ModelFiles.from_directory(directory)) for family, directory in models.items()}


def generate_reference_ids(model, ids, length, tokens):
    ids = list(ids)
    for _ in range(length):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, :tokens].argmax()))
    return ids[-length:]


@pytest.mark.parametrize("family", [*FAMILIES, "sliding window"])
def test_transformers_backend_matches_stock_greedy_decoding(models, family):
    if family in models:
        model, stock = load_model(models[family]), load_model(models[family])
    else:
        model, stock = (
            transformers.AutoModelForCausalLM.from_pretrained(models["mistral"], sliding_window=20) for _ in "ab"
        )
    backend = TransformersBackend(model, 1500)
    prefix = list(range(300, 400))
    prompts = {
        "a": [*prefix, 7, 8],
        "b": [*prefix, 9],
        "short": [5],
        "a again": [*prefix, 7, 8],
        "late": prefix[:70],
    }
    generated = {key: [] for key in prompts}
    for key in list(prompts)[:-1]:
        backend.add(key, prompts[key], [], SamplingOptions())
    for step in range(16):
        if step == 4:
            backend.add("late", prompts["late"], [], SamplingOptions())
        for key, ids in backend.step().items():
            generated[key] += ids
    for key, ids in prompts.items():
        assert generated[key][:10] == generate_reference_ids(stock, ids, 10, 1500), key


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), RuntimeError),
        (RuntimeError("shape mismatch"), VocabRayError),
    ],
)
def test_transformers_backend_distinguishes_out_of_memory_from_unsupported(models, error, expected_type):
    model = load_model(models["llama"])
    model.forward = Mock(side_effect=error)
    with pytest.raises(expected_type):
        TransformersBackend(model, 1500)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected_ids"),
    [(1, 1.0, {0, 1, 2}), (1, 0.7, {1, 2}), (1, 0.0, {1}), (0.01, 1.0, {1})],
)
def test_token_sampler_applies_temperature_top_p_and_seed(temperature, top_p, expected_ids):
    logits, options = torch.tensor([0.2, 0.5, 0.3]).log(), SamplingOptions(None, temperature, top_p, seed=0)
    first, second = (list(map(TokenSampler([], [], options).sample_token, [logits] * 100)) for _ in range(2))
    assert set(first) == expected_ids
    assert first == second


def test_token_sampler_applies_repetition_penalty_to_prompt_and_output():
    sampler, logits = TokenSampler([0], [], SamplingOptions(repetition_penalty=2)), torch.tensor([3.0, 2.5, 2.0, 1.0])
    assert [sampler.sample_token(logits) for _ in range(3)] == [1, 2, 0]


@pytest.mark.parametrize(("free_gibibytes", "expected"), [([24], 0.92), ([24, 13.5], 0.5)])
def test_vllm_takes_only_the_free_share_of_gpu_memory(monkeypatch, free_gibibytes, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free_gibibytes[index] * 2**30, 24 * 2**30))
    assert vllm_backend.measure_free_memory_fraction(len(free_gibibytes)) == expected


def test_a_cuda_build_of_vllm_is_not_used_without_a_reserved_gpu(models, monkeypatch):
    monkeypatch.setattr(vllm_backend, "get_vllm_device", lambda: "cuda")
    monkeypatch.setattr("vocab_ray.generation.generator.find_spec", lambda _: True)

    def create_generator(**options):
        return GeneratorSpec.from_model(models["llama"], EngineSettings(**options))

    assert [create_generator(gpus_per_replica=count).engine_name for count in (0, 1)] == ["transformers", "vllm"]
    with pytest.raises(VocabRayError, match="--gpus-per-replica is 0"):
        create_generator(gpus_per_replica=0, engine="vllm").open_engine()


@pytest.mark.parametrize(("is_tied", "expected"), [(True, "vllm"), (False, "transformers")])
def test_vllm_is_not_used_if_it_ignores_the_output_layer(models, tmp_path, monkeypatch, is_tied, expected):
    monkeypatch.setattr("vocab_ray.generation.generator.find_spec", lambda _: True)
    directory = shutil.copytree(models["llama"], tmp_path / "model")
    transformers.Gemma2Config(tie_word_embeddings=is_tied).save_pretrained(directory)
    assert GeneratorSpec.from_model(directory, EngineSettings(gpus_per_replica=1)).engine_name == expected
    if not is_tied:
        with pytest.raises(VocabRayError, match="ignores the untied output layer"):
            GeneratorSpec.from_model(directory, EngineSettings(engine="vllm"))


def test_engine_applies_character_limits_and_stop_strings(models):
    engine = GeneratorSpec.from_model(models["mistral"], EngineSettings(batch_size=2)).open_engine()
    whole = next(complete_requests(engine, [("whole", GenerationRequest("The value is", 80))]))[1]
    assert len(whole.text) == 80
    assert whole.finish == "length"
    assert whole.seconds > 0
    requests = {
        "short": GenerationRequest("The value is", 20),
        "stopped": GenerationRequest("The value is", 80, stop=(whole.text[30:38],)),
        "chosen": GenerationRequest("The value is", choices=("1", "2")),
        "full": GenerationRequest("The value is"),
        "too long": GenerationRequest("word " * 300),
    }
    outputs = dict(complete_requests(engine, requests.items()))
    assert outputs["short"].text == whole.text[:20]
    assert outputs["short"].tokens < whole.tokens
    assert (outputs["stopped"].text, outputs["stopped"].finish) == (whole.text.split(whole.text[30:38])[0], "stop")
    assert outputs["chosen"].text in ("1", "2")
    assert outputs["full"].tokens + outputs["full"].prompt_tokens == 256
    assert outputs["too long"].finish == "context"


@settings(max_examples=40)
@given(source_length=st.integers(5, 200), demonstration_length=st.integers(5, 1500))
def test_fit_demonstration_fits_every_model_and_keeps_the_instruction(
    prompt_encoders, task, documents, source_length, demonstration_length
):
    text = " ".join(documents[:8])
    prompt_builder = PromptBuilder(load_task(str(task)), list(prompt_encoders.values()))
    pair, demonstration = (
        {"source": text[:source_length]},
        {"source": text[-demonstration_length:], "summary": "A name"},
    )
    content = prompt_builder.fit_demonstration(pair, demonstration)
    for prompt_encoder in prompt_encoders.values():
        assert (
            len(prompt_encoder.encode(prompt_builder.build_request(content, prompt_encoder.is_chat).prompt))
            < prompt_encoder.context_length - 5
        )
    prompt = prompt_builder.build_request(content, False).prompt
    assert prompt.startswith("Name it.")
    assert prompt.endswith("Name:\n")
    assert content.pair == pair
    assert (content.demonstration == demonstration) == (content.truncation is None)


def test_build_request_escapes_control_tokens_and_braces(prompt_encoders, task):
    prompt_encoder = prompt_encoders["qwen2"]
    assert prompt_encoder.is_chat
    assert not prompt_encoders["llama"].is_chat
    request = PromptBuilder(load_task(str(task)), [prompt_encoder]).build_request(
        PromptContent({"source": "{source} <|end|>assistant: {0}"}), True
    )
    assert prompt_encoder.encode(request.prompt).count(prompt_encoder.tokenizer.token_to_id["<|end|>"]) == 1
    assert "{source} <\u200b|end|>assistant: {0}" in request.prompt[0]["content"]


@pytest.mark.parametrize("name", TASKS)
def test_build_request_puts_the_demonstration_before_the_document(name):
    pair, demonstration = (
        {"source": "NEW", "query": "ASKED"},
        {"source": "OLD", "query": "WAS", "summary": "ONE\n\nTWO"},
    )
    request = PromptBuilder(load_task(name), []).build_request(PromptContent(pair, demonstration), False)
    assert request.prompt.index("OLD") < request.prompt.index("ONE") < request.prompt.index("NEW")
    assert ("ASKED" in request.prompt) == (name in ("ebm", "label"))
    assert request.apply_stop_conditions(request.prompt[request.prompt.index("ONE") :])[0].split() == ["ONE", "TWO"]


@pytest.mark.parametrize("use_encoder", [False, True])
def test_find_nearest_excludes_duplicates_and_the_same_group(pairs, encoder, use_encoder):
    pool = [pair | {"group": pair["id"]} for pair in pairs]
    index = DemonstrationIndex(pool, Encoder(ModelFiles.from_directory(encoder)).embed_texts if use_encoder else None)
    similar = {"source": pairs[7]["source"][:-12]}
    neighbors = index.find_nearest(
        [similar, {"source": pairs[7]["source"].upper()}, similar | {"group": "p7"}, {"source": "?"}]
    )
    assert neighbors[0] == pool[7]
    assert pool[7] not in neighbors[1:3]
    assert neighbors[3] in pool
    assert DemonstrationIndex(pool[:1], None).find_nearest(pool[:1]) == [None]


def test_summarize_resumes_after_an_interruption(models, pairs, task, write_table, tmp_path, monkeypatch, capsys):
    options = {"task": task, "demonstrations": write_table(pairs[20:], "pool.jsonl"), "batch_size": 2}
    documents, added, add = write_table(pairs[:10]), [], LocalEngine.add
    vocab_ray.summarize(models["llama"], documents, tmp_path / "whole.parquet", **options)

    def add_until_interrupted(self, key, request):
        if added.append(key) or len(added) == 7:
            raise KeyboardInterrupt
        add(self, key, request)

    monkeypatch.setattr(LocalEngine, "add", add_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        vocab_ray.summarize(models["llama"], documents, out := tmp_path / "resumed.parquet", **options)
    assert not out.exists()
    assert vocab_ray.summarize(models["llama"], documents, out, **options)["summaries"] == 10
    assert len(added) <= 7 + 5
    assert "kept from before" in capsys.readouterr().err
    whole, resumed = (pq.read_table(path).drop("seconds").to_pylist() for path in (tmp_path / "whole.parquet", out))
    assert whole == resumed
    assert all(row["prediction"] and row["demonstration_id"] for row in whole)
    assert not list(tmp_path.glob("*unfinished"))
    with pytest.raises(VocabRayError, match="exists"):
        vocab_ray.summarize(models["llama"], documents, out, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("template: '{document}'", "needs {source}"),
        ("template: '{source}'\ninstrution: x", "did you mean instruction"),
        ("instruction: x", "template is missing"),
        ("template: {source}\n  x", "line 2"),
        ("Summarize this", "key: value"),
    ],
)
def test_load_task_reports_an_invalid_file(tmp_path, content, message):
    (tmp_path / "task.yaml").write_text(content)
    with pytest.raises(VocabRayError, match=message.replace("{", r"\{")):
        load_task(str(tmp_path / "task.yaml"))
