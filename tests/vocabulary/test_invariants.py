"""The invariants, for each family and method, on any text, through AutoTokenizer."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import vocab_ray
from tests.support.text_samples import GLUE
from tests.support.tiny_models import FAMILIES, LOOKUP_ONLY
from vocab_ray.vocabulary.edit import VocabularyEdit

METHODS = ("words", "phrases", "paper", "paper-unfiltered")
STRICT = ("words", "phrases")


@pytest.fixture(scope="module")
def adapted(models, corpus, tmp_path_factory):
    @cache
    def build(family, method):
        out = tmp_path_factory.mktemp("vocab")
        result = vocab_ray.vocab(models[family], corpus, out, method=method, budget=400, weights=False)
        return AutoTokenizer.from_pretrained(models[family]), AutoTokenizer.from_pretrained(out), out, result

    return build


def encode_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def find_token_boundaries(tokenizer, text):
    ends, position = set(), 0
    for token in tokenizer.convert_ids_to_tokens(encode_text(tokenizer, text)):
        ends.add(position := position + len(token))
    return ends


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=150)
@given(data=st.data())
def test_edit_preserves_decoding_and_only_merges_base_tokens(adapted, documents, family, method, data):
    base, new, _, _ = adapted(family, method)
    excerpts = st.builds(
        lambda text, start, n: text[start : start + n], st.sampled_from(documents[:40]), *[st.integers(0, 90)] * 2
    )
    text = "".join(data.draw(st.lists(st.text(max_size=6) | st.sampled_from(GLUE) | excerpts, max_size=10)))
    assert new.decode(new.encode(text)) == base.decode(base.encode(text))
    if method in STRICT:
        assert find_token_boundaries(new, text) <= find_token_boundaries(base, text)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_edit_keeps_ids_and_special_tokens_and_saves_tokens(adapted, models, documents, family, method):
    base, new, out, result = adapted(family, method)
    edit = VocabularyEdit.load(out)
    retired = {row.retired for row in edit.rows}
    assert {
        token: i for token, i in base.get_vocab().items() if token not in retired
    }.items() <= new.get_vocab().items()
    assert (new.bos_token_id, new.eos_token_id, new.chat_template) == (
        base.bos_token_id,
        base.eos_token_id,
        base.chat_template,
    )
    assert new.added_tokens_decoder == base.added_tokens_decoder
    assert len(edit.rows) == result["rows"]
    assert len(edit.rows) == 400 if method in STRICT else len(edit.rows) > 400
    before, after = (sum(len(encode_text(tokenizer, text)) for text in documents[:100]) for tokenizer in (base, new))
    assert after < 0.9 * before
    assert vocab_ray.verify(out, models[family])["passed"]


@pytest.mark.parametrize("method", STRICT)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lookup", [False, True])
def test_new_tokens_round_trip(adapted, family, method, lookup):
    out = adapted(family, method)[2]
    model = AutoTokenizer.from_pretrained(out).backend_tokenizer.model
    model.ignore_merges = lookup
    for row in VocabularyEdit.load(out).rows:
        assert [token.id for token in model.tokenize(row.token)] == [row.id]


@pytest.mark.parametrize("family", FAMILIES)
def test_phrases_span_words_but_not_digits_or_line_ends(adapted, family):
    _, new, out, result = adapted(family, "phrases")
    texts = [new.decode([new.convert_tokens_to_ids("a"), row.id])[1:] for row in VocabularyEdit.load(out).rows]
    assert " of the" in texts
    assert not [text for text in texts if re.search(r"[\d\n\r]", text)]
    assert result["tokens_saved_percent"] > adapted(family, "words")[3]["tokens_saved_percent"]


def test_phrases_keep_lookup_only_tokens_whole(adapted):
    new = adapted("llama", "phrases")[1]
    assert LOOKUP_ONLY in new.tokenize("This is an abnormality of the eye")


def test_phrase_chunks_are_bounded_on_text_without_punctuation(adapted):
    split = adapted("llama", "phrases")[1].backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert max(len(chunk) for chunk, _ in split(" of the" * 20_000)) < 1000
