"""The label tokenizer of a read-only edit, and the check that its new tokens are never generated."""

import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import vocab_ray
from tests.support.text_samples import GLUE
from tests.support.tiny_models import FAMILIES
from vocab_ray.model.checks import count_selectable_ids
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer
from vocab_ray.vocabulary.writer import write_tokenizer


@pytest.fixture(scope="module")
def build_read_only_tokenizer(models, corpus, tmp_path_factory):
    @cache
    def build(family, method, slots="rare"):
        directory = tmp_path_factory.mktemp("read-only")
        vocab_ray.vocab(models[family], corpus, directory, method=method, budget=300, slots=slots, weights=False)
        base = ModelTokenizer.from_pretrained(ModelFiles.from_directory(models[family]))
        write_tokenizer(base, edit := replace(VocabularyEdit.load(directory), is_read_only=True), directory)
        adapted, labels = (AutoTokenizer.from_pretrained(directory, subfolder=name) for name in ("", "labels"))
        return directory, base, edit, adapted, labels

    return build


@pytest.mark.parametrize(
    ("family", "method"), [*((family, "phrases") for family in FAMILIES), ("llama", "words"), ("qwen2", "words")]
)
@settings(max_examples=60)
@given(data=st.data())
def test_label_tokenizer_gives_the_output_ids(build_read_only_tokenizer, documents, family, method, data):
    _, base, edit, adapted, labels = build_read_only_tokenizer(family, method)
    retired = [base.token_bytes[row.id].decode(errors="ignore") for row in edit.rows if row.retired]
    new = [base.token_to_bytes(row.token).decode(errors="ignore") for row in edit.rows]
    assert retired
    fragments = [retired, new, GLUE, documents[:20], ["<|end|>", f"<read-only {edit.ids[0]}>"]]
    text = "".join(data.draw(st.lists(st.one_of(st.text(max_size=6), *map(st.sampled_from, fragments)), max_size=8)))
    ids = labels.encode(text)
    assert ids == edit.to_output_ids(adapted.encode(text))
    assert set(ids).isdisjoint(edit.ids)
    assert labels.decode(ids) == adapted.decode(adapted.encode(text))


def test_verify_rejects_a_missing_or_wrong_label_tokenizer(build_read_only_tokenizer, models, tmp_path):
    directory = shutil.copytree(build_read_only_tokenizer("llama", "words", "dead")[0], tmp_path / "tokenizer")

    def list_failed_claims():
        return [
            check["claim"] for check in vocab_ray.verify(directory, models["llama"])["checks"] if not check["passed"]
        ]

    expected = ["The tokenizer in labels/ gives the ids that the model generates"]
    assert list_failed_claims() == []
    shutil.copyfile(directory / "tokenizer.json", directory / "labels" / "tokenizer.json")
    assert list_failed_claims() == expected
    shutil.rmtree(directory / "labels")
    assert list_failed_claims() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_only_a_row_outside_the_convex_hull_is_selectable(dtype, seed):
    torch.manual_seed(seed)
    layer, ids = torch.nn.Linear(256, 2000, dtype=dtype), [0, 500, 1999]
    layer.weight += torch.randn(256) / 10  # trained rows share a large component
    ordinary_row = layer.weight[0].clone()
    layer.weight[ids], layer.bias[ids] = layer.weight[1:65].float().mean(0).to(dtype), layer.bias.min()
    assert count_selectable_ids(layer, ids) == 0
    layer.bias[ids[:2]] = 1
    assert count_selectable_ids(layer, ids) == 2
    layer.weight[0], layer.bias[ids] = ordinary_row, layer.bias.min()
    assert count_selectable_ids(layer, ids) == 1
