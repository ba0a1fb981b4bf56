"""The export keeps every tensor and file of its base, and the four guarantees hold for each model family."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import vocab_ray
from tests.model.reference_merge import export_random_update
from tests.support.architectures import build_architecture
from tests.support.text_samples import GLUE
from tests.vocabulary.tokenizer_formats import build_gemma_spiece, build_mistral_spiece, build_tekken
from vocab_ray import VocabRayError
from vocab_ray.model.export import validate_exportable
from vocab_ray.model.export_config import can_export_phrases
from vocab_ray.model.loading import load_config, load_hf_tokenizer, load_model
from vocab_ray.storage.files import read_json, write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.edit import ChangedRow, VocabularyEdit
from vocab_ray.vocabulary.writer import write_tokenizer

# Each model type's tokenizer, and how many more embedding rows than token ids it has.
FAMILIES = {
    "llama": ("llama", 0), "mistral": ("spiece", 0), "mistral3": ("tekken", 0), "qwen2": ("qwen2", 8),
    "qwen3": ("qwen2", 8), "qwen3_moe": ("qwen2", 8), "qwen3_next": ("qwen2", 8), "qwen3_5": ("qwen2", 8),
    "gemma2": ("gemma", 0), "gemma3_text": ("gemma", -1), "gemma3": ("gemma", 8), "gemma4_text": ("gemma", 0),
    "gemma4": ("gemma", 0), "gpt_oss": ("tekken", 8), "granite": ("gpt2", 0), "phi": ("gpt2", 8), "phi3": ("llama", 8),
    "olmo": ("gpt2", 8), "olmo3": ("llama", 8),
}  # fmt: skip


@pytest.fixture(scope="module")
def tokenizers(models, documents, tmp_path_factory):
    directories = {name: tmp_path_factory.mktemp(name) for name in ("spiece", "gemma", "tekken")}
    build_mistral_spiece(directories["spiece"], documents[500:600])
    build_gemma_spiece(directories["gemma"], documents[500:600])
    build_tekken(directories["tekken"], models["llama"])
    return directories | models


def build_edit(directory, *, is_read_only=True):
    """Two added tokens, which no tiny tokenizer has."""
    tokenizer = load_hf_tokenizer(directory)
    size, pieces = tokenizer.embedding_rows, [tokenizer.token_to_id[letter] for letter in "qzx"]
    rows = [
        ChangedRow(size, "qz", tuple(pieces[:2]), 1, None, "added"),
        ChangedRow(size + 1, "qzx", tuple(pieces), 1, None, "added"),
    ]
    return VocabularyEdit(size, tuple(rows), (("q", "z"), ("qz", "x")), is_read_only=is_read_only)


def export_with_tokenizer(base, edit, output_directory, seed=0):
    model = export_random_update(base, edit, output_directory, seed)
    write_tokenizer(load_hf_tokenizer(base), edit, output_directory)
    return model


def list_failed_claims(directory, base):
    return [check["claim"] for check in vocab_ray.verify(directory, base)["checks"] if not check["passed"]]


@pytest.mark.parametrize(("seed", "model_type"), list(enumerate(FAMILIES)))
def test_guarantees_hold_for_each_family(tokenizers, documents, write_corpus, tmp_path, seed, model_type):
    rng, (kind, padding), base, export = (
        random.Random(seed),
        FAMILIES[model_type],
        tmp_path / "base",
        tmp_path / "export",
    )
    shutil.copytree(tokenizers[kind], base)
    if padding < 0:
        (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens(["<image_soft_token>"], special_tokens=True)
        tokenizer.backend_tokenizer.save(str(base / "tokenizer.json"))
    build_architecture(model_type, len(load_hf_tokenizer(base).tokens) + padding, base)
    method = "phrases" if can_export_phrases(load_config(base, model_type)) else "words"
    corpus = write_corpus(sample := rng.sample(documents, 100))
    vocab_ray.vocab(base, corpus, tmp_path / "vocab", method=method, budget=rng.randrange(40, 80), weights=False)
    edit = replace(VocabularyEdit.load(tmp_path / "vocab"), is_read_only=seed % 3 > 0)
    trained_model = export_with_tokenizer(base, edit, export, seed)

    assert list_failed_claims(export, base) == []
    old, new = load_hf_tokenizer(base), AutoTokenizer.from_pretrained(export)
    fragments = [*GLUE, *(old.token_to_bytes(row.token).decode(errors="ignore") for row in edit.rows)]
    texts = [*sample[:10], *("".join(rng.choices(fragments, k=8)) for _ in range(100))]
    for old_ids, new_ids in zip(old.hf_tokenizer(texts).input_ids, new(texts).input_ids, strict=True):
        assert edit.expand_ids(new_ids) == old_ids
        assert new.decode(new_ids) == old.hf_tokenizer.decode(old_ids)
    ids = torch.tensor([[*new.encode(sample[0])[:30], *edit.ids[-5:]]])
    torch.testing.assert_close(load_model(export)(ids).logits, trained_model(ids).logits, atol=1e-4, rtol=1e-4)


def test_per_layer_embeddings_get_the_mean_of_the_pieces(tmp_path):
    build_architecture("gemma4", 500, tmp_path / "base")
    rows = [ChangedRow(index, "", (10, 11, 12), 1, None, "added") for index in (7, 500)]
    export_random_update(tmp_path / "base", VocabularyEdit(500, tuple(rows), ()), tmp_path / "export")
    table = load_model(tmp_path / "export").get_per_layer_input_embeddings().weight
    torch.testing.assert_close(table[[7, 500]], table[10:13].mean(0).expand(2, -1))
    assert read_json(tmp_path / "export/config.json")["text_config"]["vocab_size_per_layer_input"] == 501


def test_adapters_merge_into_a_stored_tensor_that_loads_as_several(tmp_path):
    build_architecture("sarvam_moe", 500, tmp_path / "base")
    edit = VocabularyEdit(500, (ChangedRow(500, "", (10, 11), 1, None, "added"),), ())
    expected = export_random_update(tmp_path / "base", edit, tmp_path / "export")
    assert any("query_key_value" in key for key in load_file(tmp_path / "export/model.safetensors"))
    torch.testing.assert_close(load_model(tmp_path / "export").state_dict(), expected.state_dict())


@pytest.fixture
def sharded_base(models, tmp_path):
    """A tied bfloat16 model in several shards, with tensors that transformers does not load, beside a user's files."""
    base = shutil.copytree(models["qwen2"], tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    (model := load_model(models["qwen2"], torch.bfloat16)).save_pretrained(base, max_shard_size="20KB")
    unloaded = {
        "mtp.head.weight": torch.randn(model.config.vocab_size, 4),
        "mtp.scale": torch.ones(3, dtype=torch.int8),
    }
    save_file(unloaded, base / "mtp.safetensors")
    # Transformers 5.19 refuses to save these settings.
    write_json(base / "generation_config.json", {"temperature": 0.9, "top_p": 0.6})
    write_json(base / "preprocessor_config.json", {"size": 28})
    write_json(base / "chat_template.json", {"chat_template": "{{ messages }}"})
    (base / "additional_chat_templates").mkdir()
    for name in "LICENSE.txt", "NOTICE", "additional_chat_templates/tools.jinja":
        (base / name).write_text(name)
    for name in "notes.json", "vocab.csv", "NOTICE_OF_APPEAL.txt", "license_holders.txt", "embeddings.safetensors":
        (base / name).write_text("private")
    return base


def test_export_keeps_every_tensor_and_model_file_and_no_other_file(sharded_base, tmp_path):
    base, export, edit = sharded_base, tmp_path / "export", build_edit(sharded_base)
    expected = export_with_tokenizer(base, edit, export)
    torch.testing.assert_close(load_model(export).state_dict(), expected.state_dict())
    base_files, files = ({p.relative_to(d) for p in d.rglob("*") if p.is_file()} for d in (base, export))
    assert base_files - files == {name for name in base_files if (base / name).read_bytes() == b"private"}
    assert (export / "generation_config.json").read_bytes() == (base / "generation_config.json").read_bytes()
    for name in ModelFiles.from_directory(base).list_shard_names():
        old, new = load_file(base / name), load_file(export / name)
        assert {key: new[key].dtype for key in old} == {key: tensor.dtype for key, tensor in old.items()}
    old_head, head = (load_file(directory / "mtp.safetensors")["mtp.head.weight"] for directory in (base, export))
    torch.testing.assert_close(head, torch.cat([old_head, *(old_head[[*r.pieces]].mean(0)[None] for r in edit.rows)]))
    assert list_failed_claims(export, base) == []

    (export / "NOTICE").unlink()
    save_file({"mtp.head.weight": old_head}, export / "mtp.safetensors")
    assert list_failed_claims(export, base) == [
        "Every stored vocabulary size is updated",
        "The base's settings, template and licence files are unchanged",
        "Every tensor of the base is kept",
    ]


def test_untied_export_of_a_checkpoint_without_the_model_prefix_has_it(models, tmp_path):
    base = shutil.copytree(models["gpt2"], tmp_path / "base")
    weights = {key.removeprefix("transformer."): value for key, value in load_file(base / "model.safetensors").items()}
    save_file(weights, base / "model.safetensors")
    expected = export_with_tokenizer(base, build_edit(base), tmp_path / "export")
    assert load_file(tmp_path / "export/model.safetensors").keys() == expected.state_dict().keys()
    assert list_failed_claims(tmp_path / "export", base) == []


@pytest.mark.parametrize(
    ("key", "replacement", "cause"),
    [
        ("lm_head.weight", None, "no tensor for the input or the output embeddings"),
        ("lm_head.weight", torch.zeros(3, 32), r"lm_head.weight has shape \(3, 32\)"),
        ("model.layers.0.mlp.up_proj.weight", None, "no tensor for the layer layers.0.mlp.up_proj"),
        ("model.layers.0.mlp.up_proj.weight", torch.zeros(64, 32, dtype=torch.int8), "dtype I8"),
    ],
)
def test_validate_exportable_names_the_tensor_that_it_cannot_edit(models, tmp_path, key, replacement, cause):
    base = shutil.copytree(models["llama"], tmp_path / "base")
    weights = load_file(base / "model.safetensors") | {key: replacement}
    save_file({name: value for name, value in weights.items() if value is not None}, base / "model.safetensors")
    with pytest.raises(VocabRayError, match=cause):
        validate_exportable(ModelFiles.from_directory(base), build_edit(base), ["layers.0.mlp.up_proj"])


def test_index_with_a_shard_outside_the_model_directory_is_rejected(tmp_path):
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"weight": "../other.safetensors"}})
    with pytest.raises(VocabRayError, match="outside its directory"):
        ModelFiles.from_directory(tmp_path).list_shard_names()
