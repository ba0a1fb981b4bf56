"""An export keeps the keys that transformers 4 reads, although version 5 writes it."""

import json
import shutil
import stat

import pytest
from transformers import AutoConfig, AutoTokenizer

from vocab_ray.model.export import export_model
from vocab_ray.storage.files import read_json, write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer
from vocab_ray.vocabulary.writer import write_tokenizer

ROPE = {"rope_theta": 123456.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}


@pytest.mark.parametrize(("family", "has_phrases"), [("llama", False), ("qwen2", False), ("qwen2", True)])
def test_an_export_keeps_the_version_4_keys_of_its_base(models, tmp_path, family, has_phrases):
    base, export = shutil.copytree(models[family], tmp_path / "base"), tmp_path / "export"
    config = read_json(base / "config.json")
    del config["rope_parameters"]
    write_json(base / "config.json", config | ROPE)
    special_tokens = {"additional_special_tokens": ["<|start|>"]}
    write_json(base / "tokenizer_config.json", read_json(base / "tokenizer_config.json") | special_tokens)
    tokenizer = ModelTokenizer.from_pretrained(ModelFiles.from_directory(base))
    pre_tokenizer = tokenizer.spec["pre_tokenizer"] if has_phrases else None
    edit = VocabularyEdit(tokenizer.embedding_rows, (), (), pre_tokenizer=pre_tokenizer)

    export.mkdir()
    export_model(tokenizer.files, edit, {}, [], 1.0, export)
    write_tokenizer(tokenizer, edit, export)

    assert {key: read_json(export / "config.json")[key] for key in ROPE} == ROPE
    assert AutoConfig.from_pretrained(export).rope_parameters == AutoConfig.from_pretrained(base).rope_parameters
    tokenizer_config = json.loads((export / "tokenizer_config.json").read_text())
    assert tokenizer_config.items() >= special_tokens.items()
    assert "extra_special_tokens" not in tokenizer_config
    assert tokenizer_config["tokenizer_class"] != "TokenizersBackend"
    assert AutoTokenizer.from_pretrained(export).all_special_ids == tokenizer.hf_tokenizer.all_special_ids
    assert (export / "generation_config.json").read_bytes() == (base / "generation_config.json").read_bytes()
    (reference := tmp_path / "reference").touch()
    assert stat.S_IMODE((export / "model.safetensors").stat().st_mode) == stat.S_IMODE(reference.stat().st_mode)
