"""Which pairs `finetune` uses, and what it records about its export."""

import json

import pytest
import torch
from safetensors.torch import load_file

import vocab_ray
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.cli import formatting
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.storage.model_files import ModelFiles


def test_finetune_reports_long_pairs_and_an_untrained_export(models, pairs, task, write_table, tmp_path, capsys):
    long_pairs = [{"source": "word " * 400, "summary": "a"}, {"source": "a", "summary": "word " * 400}]
    table, options = write_table([*pairs[:30], *long_pairs]), {"task": task, "chat": False, "context": 200}
    # At this learning rate no step changes the loss, so the checkpoint of step 0 stays the best.
    metrics = vocab_ray.finetune(models["qwen2"], table, tmp_path / "run", epochs=1, learning_rate=1e-20, **options)
    log = capsys.readouterr().err
    assert log.index("2 of 32 pairs exceed the context of 200 tokens") < log.index("Training on")
    assert metrics["pairs"] == {"trained": 0, "held_out": 2, "too_long": 2}

    model_directory = tmp_path / "run" / "model"
    base, exported = (load_file(path / "model.safetensors") for path in (models["qwen2"], model_directory))
    assert all(torch.equal(base[name], exported[name]) for name in base)
    for text in formatting.format_finetune_result(metrics), (model_directory / "README.md").read_text():
        assert "Trained on" not in text
        assert "weights are the base model's" in text
    encoder = PromptEncoder(ModelFiles.from_directory(model_directory))
    assert (encoder.is_chat, encoder.context_length) == (False, 200)


def test_finetune_rejects_pairs_that_mostly_exceed_the_context(models, pairs, task, write_table, tmp_path):
    table = write_table([pair | {"summary": "word " * 400} for pair in pairs[:30]])
    with pytest.raises(VocabRayError, match="30 of 30 pairs exceed the context of 256 tokens"):
        vocab_ray.finetune(models["llama"], table, tmp_path / "run", task=task)
    assert not (tmp_path / "run").exists()


def test_finetune_rejects_unknown_characters(t5s, write_table, tmp_path):
    table = write_table([{"source": "a", "summary": summary} for summary in ("x = 1", "x ∈ y", "ж")])
    with pytest.raises(VocabRayError, match=r"2 of 3 pairs, first number 2,.*\(2 distinct, such as ∈\)"):
        vocab_ray.finetune(t5s["t5"], table, tmp_path / "run", task="code")
    assert not (tmp_path / "run").exists()


def test_score_excludes_documents_of_the_training_corpus(
    models, documents, pairs, task, write_corpus, write_table, tmp_path
):
    corpus = write_corpus([*documents[:200], pairs[0]["source"].upper()])
    vocab_ray.adapt(
        models["llama"], corpus, tmp_path / "run", **TINY_RUN | {"budget": 0, "train_tokens": 512, "rehearsal": 0}
    )
    vocab_ray.finetune(tmp_path / "run" / "model", write_table(pairs[10:30]), tmp_path / "tuned", task=task, epochs=1)
    table = write_table(pairs[:3], "test.jsonl")
    for name in ("run", "tuned"):
        vocab_ray.summarize(tmp_path / name / "model", table, out := tmp_path / f"{name}.jsonl", task=task)
        assert [json.loads(line)["in_training_data"] for line in out.read_text().splitlines()] == [True, False, False]
    base = write_table([pair | {"prediction": "a"} for pair in pairs[:3]], "base.jsonl")
    systems = vocab_ray.score([base, out], metrics="rouge_l")["systems"]
    assert [(system["summaries"], system["in_training_data"]) for system in systems.values()] == [(2, 0), (2, 1)]
    assert vocab_ray.score(out, metrics="rouge_l", include_training_data=True)["summaries"] == 3

    recipe = {"model": "tuned/model", "pairs": "pairs.jsonl", "test_pairs": "test.jsonl", "out": "comparison"}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"score": {"metrics": "rouge_l"}}))
    with pytest.raises(VocabRayError, match="base was trained on some of the test pairs"):
        vocab_ray.run(tmp_path / "recipe.yaml")
