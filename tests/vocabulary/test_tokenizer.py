import shutil
from typing import get_args

import orjson
import pytest
from tokenizers import Tokenizer

from tests.support.tiny_models import FAMILIES
from vocab_ray import VocabRayError
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.choosing import resolve_budget
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.selectors import SELECTORS
from vocab_ray.vocabulary.settings import Method, RuleSettings, VocabularySettings
from vocab_ray.vocabulary.tokenizer import ModelTokenizer, build_backend


@pytest.mark.parametrize("family", FAMILIES)
def test_build_backend_equals_the_library_loader(models, family):
    spec = ModelTokenizer.from_pretrained(ModelFiles.from_directory(models[family])).spec
    # The loader renumbers an added token that the model's vocabulary lacks.
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 99_999, "content": "<new>", "special": False})
    assert build_backend(spec).to_str() == Tokenizer.from_buffer(orjson.dumps(spec)).to_str()


def test_from_file_loads_auto_tokenizer_on_first_use(models):
    files = ModelFiles.from_directory(models["llama"])
    actual, expected = ModelTokenizer.from_file(files), ModelTokenizer.from_pretrained(files)
    assert actual.encode(["An abnormality"]) == expected.encode(["An abnormality"])
    assert "hf_tokenizer" not in vars(actual)
    assert actual.end_ids == expected.end_ids


@pytest.mark.parametrize("content", [b"{", b"{}", b'{"model": {"type": "BPE"}}'])
def test_from_file_reports_an_invalid_file(models, tmp_path, content):
    shutil.copy(models["llama"] / "tokenizer_config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(VocabRayError, match="does not load"):
        ModelTokenizer.from_file(ModelFiles.from_directory(tmp_path)).encode(["a"])


def test_resolve_budget_raises_only_the_default_to_fit_included_terms(models, tmp_path):
    base = ModelTokenizer.from_file(ModelFiles.from_directory(models["llama"]))
    rules = TokenRules(base, "words", RuleSettings())
    (terms := tmp_path / "terms.txt").write_text("xylophonist")
    assert resolve_budget(rules, VocabularySettings(), 1) == 1
    assert resolve_budget(rules, VocabularySettings(include=terms), 1) == len(base.encode([" xylophonist"])[0]) - 1
    assert resolve_budget(rules, VocabularySettings(include=terms, budget=0), 1) == 0


def test_selectors_cover_every_method():
    assert tuple(SELECTORS) == get_args(Method)
