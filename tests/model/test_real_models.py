"""Checks that need trained weights. They download GPT-2 and SmolLM2-135M."""

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import vocab_ray
from vocab_ray.model.loading import load_model_on_device
from vocab_ray.model.undertrained import UndertrainedTokenDetector
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.slots import ReusableIdFinder
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# Verified by Land and Bartolo, "Fishing for Magikarp" (2024).
GPT2_UNDER_TRAINED = {
    9364, 13150, 14827, 17629, 23090, 30208, 30212, 30897, 30898, 30899, 30905, 31573, 36173,
    37574, 39142, 39655, 39714, 39749, 39752, 40219, 40240, 40241, 42066, 42089, 45544,
}  # fmt: skip


def load_detector(name):
    tokenizer = ModelTokenizer.from_file(find_model(name, with_weights=True))
    return (
        tokenizer,
        UndertrainedTokenDetector(load_model_on_device(tokenizer.files.directory), tokenizer),
        np.zeros(len(tokenizer.tokens)),
    )


def test_detector_regression_on_gpt2s_known_tokens():
    """The threshold was tuned on these ids, so this detects regressions and does not estimate recall."""
    tokenizer, detector, token_counts = load_detector("openai-community/gpt2")
    finder = ReusableIdFinder(tokenizer, token_counts, detector)
    confirmed_ids = set(detector.confirm_candidates(finder.find_undertrained_candidates()))
    assert len(confirmed_ids & GPT2_UNDER_TRAINED) >= 23
    assert len(confirmed_ids) < 150
    assert finder.find_reusable_ids("dead", 1000) == []


def test_under_trained_tokens_are_retired_unless_the_corpus_uses_them():
    tokenizer, detector, token_counts = load_detector("HuggingFaceTB/SmolLM2-135M")
    token_counts[tokenizer.token_to_id["MetaInfoClass"]] = 1
    replaced_tokens = {
        tokenizer.tokens[row.id]
        for row in ReusableIdFinder(tokenizer, token_counts, detector).find_reusable_ids("dead", 1000)
    }
    assert "swigfaiss" in replaced_tokens
    assert "MetaInfoClass" not in replaced_tokens
    assert len(replaced_tokens) < 50
    assert all(
        left + right in replaced_tokens
        for left, right in tokenizer.spec["model"]["merges"]
        if {left, right} & replaced_tokens
    )


def test_short_demo_lowers_the_loss_and_writes_a_working_model_and_report(tmp_path, monkeypatch):
    monkeypatch.setattr("vocab_ray.commands.demo._TEST_DOCUMENT_COUNT", 2)
    metrics = vocab_ray.demo(tmp_path, budget=100, train_tokens=5120, eval_tokens=1000, acceptance_documents=2)
    curve = metrics["training"]["curve"]
    assert min(point["bits_per_byte"] for point in curve) < curve[0]["bits_per_byte"]
    assert metrics["acceptance"]["documents"] == 2
    assert metrics["bits_per_byte"]["domain"]["ratio"] < 1.1
    assert list(metrics["summarization"]["systems"]) == ["base", "adapted"]
    assert "Held-out sentences" in (tmp_path / "report.html").read_text()
    tokenizer, model = (
        auto_class.from_pretrained(tmp_path / "model") for auto_class in (AutoTokenizer, AutoModelForCausalLM)
    )
    output_ids = model.generate(**tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt"), max_new_tokens=3)
    assert "Thursday" in tokenizer.decode(output_ids[0])
