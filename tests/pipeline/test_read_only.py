"""Fine-tuning, prompting and verifying a model that reads its new tokens but never generates them."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vocab_ray
from tests.support.training_jobs import TINY_RUN
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.summarization.judging import RATING_CHOICES
from vocab_ray.summarization.prompts import PromptBuilder
from vocab_ray.summarization.task import Task
from vocab_ray.train.job import load_sequences
from vocab_ray.train.packing import Batch
from vocab_ray.vocabulary.edit import VocabularyEdit

INPUT_MATRIX, OUTPUT_MATRIX = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def read_only_model(models, corpus, tmp_path_factory):
    """An export of a base with tied embeddings."""
    directory = tmp_path_factory.mktemp("read-only") / "run"
    options = TINY_RUN | {"train_tokens": 0, "method": "phrases", "training": "distill", "new_tokens": "read"}
    vocab_ray.adapt(models["qwen2"], corpus, directory, acceptance_documents=1, **options)
    return directory / "model"


def list_failed_claims(model, base):
    return [check["claim"] for check in vocab_ray.verify(model, base)["checks"] if not check["passed"]]


def test_finetune_keeps_the_model_read_only(read_only_model, models, pairs, task, write_table, tmp_path):
    table = write_table([pair | {"summary": "Abnormality of the bone"} for pair in pairs[:20]])
    metrics = vocab_ray.finetune(read_only_model, table, tmp_path / "run", task=task, epochs=1, batch_pairs=4)
    assert metrics["pairs"]["trained"]
    tuned_model, ids = tmp_path / "run" / "model", VocabularyEdit.load(read_only_model).ids
    tokenizer = PromptEncoder(ModelFiles.from_directory(tuned_model)).tokenizer
    assert np.isin(tokenizer.encode(["Abnormality of the bone"])[0], ids).any()
    batch = Batch.from_examples(load_sequences(tmp_path / "run" / "stages" / "pairs")[:])
    assert np.isin(batch.ids, ids).any()
    assert not np.isin(batch.targets, ids).any()

    before, after = (load_file(path / "model.safetensors") for path in (read_only_model, tuned_model))
    assert torch.equal(before[OUTPUT_MATRIX], after[OUTPUT_MATRIX])
    assert not torch.equal(before[INPUT_MATRIX][ids], after[INPUT_MATRIX][ids])
    assert list_failed_claims(tuned_model, models["qwen2"]) == []


def test_verify_rejects_a_new_token_that_can_be_generated(read_only_model, models, tmp_path):
    model = shutil.copytree(read_only_model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights[OUTPUT_MATRIX][VocabularyEdit.load(model).ids[-1]] = 2 * weights[OUTPUT_MATRIX][100]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert "No new token can be the greedy choice" in list_failed_claims(model, models["qwen2"])


def test_choices_and_answer_lengths_are_in_base_tokens(read_only_model, models):
    adapted, base = (PromptEncoder(ModelFiles.from_directory(path)) for path in (read_only_model, models["qwen2"]))
    choice_ids = [adapted.tokenizer.token_to_id[choice] for choice in RATING_CHOICES]
    assert choice_ids == [base.tokenizer.token_to_id[choice] for choice in RATING_CHOICES]
    text, builder = "Abnormality of the bone. " * 5, PromptBuilder(Task(template="{source}", max_characters=60), [base])
    assert len(adapted.tokenizer.encode([text])[0]) < len(base.tokenizer.encode([text])[0])
    assert builder._estimate_answer_tokens(adapted, text) == builder._estimate_answer_tokens(base, text)
