"""T5 and mT5: span corruption, export, fine-tuning and generation."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import vocab_ray
from tests.support.training_jobs import TINY_RUN
from vocab_ray.cli import formatting
from vocab_ray.generation.engines.interface import GenerationRequest, SamplingOptions, complete_requests
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.metrics.bits_per_byte import encode_passages, split_passages
from vocab_ray.model.loading import has_tied_embeddings, load_model
from vocab_ray.model.span_corruption import SpanCorruption
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.train.model import AdaptedModel
from vocab_ray.vocabulary.tokenizer import ModelTokenizer


def load_tokenizer(directory):
    return ModelTokenizer.from_pretrained(ModelFiles.from_directory(directory))


def test_a_corrupted_text_and_its_target_spell_the_original(t5s):
    corruption = SpanCorruption(load_tokenizer(t5s["t5"]))

    @given(st.lists(st.integers(3, 1400), min_size=2, max_size=600), st.integers(0, 99))
    def check(ids, seed):
        source, target = corruption.build_example(
            [[i] for i in ids], corruption.sample_spans(len(ids), np.random.default_rng(seed))
        )
        spans = {}
        for index in target[:-1]:
            span = spans.setdefault(index, []) if index >= 1500 else span  # noqa: F821
            span += [index] * (index < 1500)
        assert [part for index in source[:-1] for part in spans.get(index, [index])] == ids
        assert sum(map(len, spans.values())) == max(round(0.15 * len(ids)), 1)

    check()


@pytest.mark.parametrize("family", ["t5", "mt5"])
def test_padded_examples_cost_what_stock_transformers_says(t5s, family):
    examples, stock = [([5, 6, 7, 8, 1], [9, 1]), ([20, 1], [30, 31, 32, 1]), ([40], [1])], load_model(t5s[family])
    nats = AdaptedModel(load_model(t5s[family])).compute_token_nll(
        [a + b for a, b in examples], [len(a) for a, _ in examples]
    )
    for (source, target), example_nats in zip(examples, nats, strict=True):
        assert float(example_nats.mean()) == pytest.approx(
            float(stock(torch.tensor([source]), labels=torch.tensor([target])).loss), 1e-4
        )


@pytest.mark.parametrize(("family", "options"), [("t5", {"slots": "composite", "max_growth": 0}), ("mt5", {})])
def test_adapt_exports_what_it_trained(t5s, corpus, documents, tmp_path, family, options):
    metrics = vocab_ray.adapt(t5s[family], corpus, tmp_path, **TINY_RUN | options)
    curve = metrics["training"]["curve"]
    assert curve[-1]["bits_per_byte"] < curve[0]["bits_per_byte"]
    assert metrics["acceptance"]["verdict"] == "not_checked"
    assert "fewer tokens" in formatting.format_adapt_result({"out": "", **metrics})
    assert vocab_ray.verify(tmp_path / "model", t5s[family], corpus)["passed"]
    base, new = (AutoModelForSeq2SeqLM.from_pretrained(directory) for directory in (t5s[family], tmp_path / "model"))
    assert has_tied_embeddings(new) == (family == "t5")
    assert len(new.shared.weight) == len(new.lm_head.weight)
    assert (len(new.shared.weight) == len(base.shared.weight)) == bool(options)
    assert torch.equal(new.lm_head.weight[1500:1520], base.lm_head.weight[1500:1520])
    old, adapted = load_tokenizer(t5s[family]), load_tokenizer(tmp_path / "model")
    passages = split_passages(old, documents[:9], 200, 2000)
    before, after = (
        [own.hf_tokenizer.decode(ids) for ids in encode_passages(own, passages).documents] for own in (old, adapted)
    )
    assert before == after


def test_texts_of_any_length_are_written_as_generate_does(t5s):
    tokenizer, stock = AutoTokenizer.from_pretrained(t5s["mt5"]), load_model(t5s["mt5"])
    prompts = {"a": 9, "the object of a class": 3, "if it is": 6, "x y": 4}
    requests = [(text, GenerationRequest(text, sampling=SamplingOptions(length))) for text, length in prompts.items()]
    with closing(GeneratorSpec.from_model(t5s["mt5"], EngineSettings(batch_size=3)).open_engine()) as engine:
        outputs = dict(complete_requests(engine, requests))
    for text, length in prompts.items():
        inputs = tokenizer(text, return_tensors="pt")
        ids = stock.generate(**inputs, max_new_tokens=length, suppress_tokens=[*range(1520, 1528)])[0]
        assert outputs[text].text.strip() == tokenizer.decode(ids, skip_special_tokens=True).strip() != ""


@pytest.fixture
def labelled(pairs):
    return [
        {"source": f"{pair['summary']} {n}", "query": mark, "summary": label}
        for pair in pairs
        for n, (mark, label) in enumerate([("if if if", "class"), ("for for for", "object")])
    ]


def test_a_causal_model_learns_a_task_from_pairs(models, labelled, write_table, tmp_path):
    options = {"pairs": write_table(labelled), "task": "label"}
    (shutil.copytree(models["gpt2"], tmp_path / "base") / "notes.txt").write_text("Private.")
    metrics = vocab_ray.finetune(tmp_path / "base", out=tmp_path / "run", epochs=8, learning_rate=0.02, **options)
    assert not (tmp_path / "run" / "model" / "notes.txt").exists()
    curve = metrics["training"]["curve"]
    assert curve[-1]["bits_per_byte"] < 0.7 * curve[0]["bits_per_byte"]
    assert metrics["pairs"]["held_out"] == 6
    assert vocab_ray.verify(tmp_path / "run" / "model", models["gpt2"])["passed"]
    assert "Trained on" in formatting.format_finetune_result(metrics)
    model_directory = tmp_path / "run" / "model"
    assert "Trained on 114 pairs" in (model_directory / "README.md").read_text()

    # Without --task, every later command uses the task of training.
    new_pair = {"source": "Unseen", "query": "if if if", "summary": "class"}
    test_pairs = write_table([*labelled, new_pair], "test.jsonl")
    out = tmp_path / "out.jsonl"
    assert vocab_ray.summarize(model_directory, test_pairs, out)["in_training_data"] >= 114
    assert json.loads(json.loads(out.read_text().splitlines()[0])["task_definition"])["template"].startswith("Q:")
    result = vocab_ray.score(out)
    assert "exact_match" in result
    assert "rouge_l" not in result
    assert 1 <= result["summaries"] <= 7
    with pytest.raises(vocab_ray.VocabRayError, match="fine-tuned on the task label"):
        vocab_ray.summarize(model_directory, test_pairs, tmp_path / "other.jsonl", task="clinical")
    with pytest.raises(vocab_ray.VocabRayError, match="fine-tuned with --no-chat"):
        vocab_ray.serve(model_directory, chat=True)
    (model_directory / "finetune_task.json").unlink()  # as in an export of format version 1
    with pytest.raises(vocab_ray.VocabRayError, match="give the --task"):
        vocab_ray.summarize(model_directory, test_pairs, tmp_path / "other.jsonl")


def test_a_recipe_fine_tunes_each_model_and_tests_on_given_pairs(t5s, corpus, labelled, write_table, tmp_path):
    recipe = {"model": str(t5s["mt5"]), "corpus": str(corpus), "out": "run", "task": "label", "adapt": TINY_RUN}
    recipe |= {"pairs": str(write_table(labelled)), "test_pairs": str(write_table(labelled[:20], "test.jsonl"))}
    recipe |= {
        "variants": {"rare": {"slots": "rare", "max_growth": 0}},
        "finetune": {"epochs": 12, "learning_rate": 0.01},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    metrics = vocab_ray.run(tmp_path / "recipe.yaml")
    assert (metrics["splits"]["given"]["train"], metrics["splits"]["given"]["test"]) == (100, 20)
    for system in metrics["systems"].values():
        assert system["splits"]["given"]["scores"]["exact_match"] >= 90
    assert "wilcoxon_p" in metrics["systems"]["rare"]["splits"]["all"]["versus"]["base"]["exact_match"]
