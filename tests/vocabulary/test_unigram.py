"""Replacing the pieces of a SentencePiece unigram model."""

import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import vocab_ray
from vocab_ray import VocabRayError
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.piece_slots import is_numeral_or_symbol

NO_GROWTH = {"budget": 200, "max_growth": 0}


@pytest.fixture(scope="module")
def edited(t5s, corpus, tmp_path_factory):
    outputs = {}
    for slots, options in ("rare", NO_GROWTH), ("composite", NO_GROWTH), ("none", {"budget": 200}):
        out = tmp_path_factory.mktemp(slots)
        outputs[slots] = (out, vocab_ray.vocab(t5s["t5"], corpus, out, slots=slots, **options))
    return outputs


@pytest.mark.parametrize("slots", ["rare", "composite", "none"])
def test_unigram_edit_updates_both_files_and_keeps_ids(edited, t5s, documents, slots):
    out, result = edited[slots]
    base, new = (AutoTokenizer.from_pretrained(directory) for directory in (t5s["t5"], out))
    assert result["tokens_saved_percent"] > 15
    assert result["rows_added"] == (192 if slots == "none" else 0)
    assert all(base.get_vocab().get(piece, index) == index for piece, index in new.get_vocab().items())
    assert new.encode("a <extra_id_0>")[-2:] == base.encode("a <extra_id_0>")[-2:] == [1519, 1]
    native = sentencepiece.SentencePieceProcessor(str(out / "spiece.model"))
    texts = [text.partition("\nGive")[0] for text in documents[:200]]
    assert native.encode(texts) == new(texts, add_special_tokens=False).input_ids
    assert vocab_ray.verify(out, t5s["t5"])["passed"]

    @given(st.lists(st.sampled_from(sorted(base.get_vocab())) | st.text(max_size=3), max_size=8))
    def assert_same_decoding(parts):
        text = "".join(parts).replace("▁", " ")
        assert new.decode(new.encode(text)) == base.decode(base.encode(text))

    assert_same_decoding()


def test_composite_policy_keeps_both_halves(edited):
    kept = AutoTokenizer.from_pretrained(edited["composite"][0]).get_vocab()
    retired = [row.retired for row in VocabularyEdit.load(edited["composite"][0]).rows if row.retired]
    assert len(retired) == 192
    assert any(map(is_numeral_or_symbol, retired))
    for piece in retired:
        assert is_numeral_or_symbol(piece) or any({piece[:n], piece[n:]} <= kept.keys() for n in range(len(piece)))


def test_inherited_scores_equal_the_retired_scores_and_save_less(edited, t5s, corpus, tmp_path):
    result = vocab_ray.vocab(t5s["t5"], corpus, tmp_path, slots="rare", scores="inherit", script="Latin", **NO_GROWTH)
    native = sentencepiece.SentencePieceProcessor(str(t5s["t5"] / "spiece.model"))
    rows = [row for row in VocabularyEdit.load(tmp_path).rows if row.retired]
    assert [row.score for row in rows] == pytest.approx([native.get_score(row.id) for row in rows])
    assert list(result["retired_by_script"]) == ["Latin"]
    assert result["tokens_saved_percent"] < edited["rare"][1]["tokens_saved_percent"]


def test_word_list_applies_to_a_model_without_configuration(t5s, corpus, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(t5s["t5"] / "spiece.model", bare)
    (words := tmp_path / "words.txt").write_text("\ufeffabnormality\t-3.5\r\nqqzz\r\nthe\r\n発熱\r\n")
    vocab_ray.vocab(bare, corpus, tmp_path / "out", word_list=words, slots="rare", max_growth=0)
    assert [row.token for row in VocabularyEdit.load(tmp_path / "out").rows] == ["▁abnormality", "qqzz", "発熱"]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 1500


def test_unigram_edit_omits_a_rare_name_and_adds_included_terms(t5s, documents, write_corpus, tmp_path):
    (terms := tmp_path / "terms.txt").write_text("xylophonist\nโรคหัวใจ")
    source = write_corpus([*documents, "Zwyqxjovich " * 999])
    vocab_ray.vocab(t5s["t5"], source, tmp_path / "out", budget=100, include=terms)
    pieces = [row.token for row in VocabularyEdit.load(tmp_path / "out").rows]
    assert {"▁xylophonist", "โรคหัวใจ"} <= set(pieces)
    assert not [piece for piece in pieces if "qxj" in piece]


def test_audit_counts_tokens_and_replaceable_pieces(t5s, documents, write_corpus):
    texts = [text.partition("\nGive")[0] + " \n\n It ends." for text in documents[:300]]
    result, tokenizer = vocab_ray.audit(t5s["t5"], write_corpus(texts)), AutoTokenizer.from_pretrained(t5s["t5"])
    assert result["tokens"] == sum(len(tokenizer.tokenize(text)) for text in texts)
    split = [len(tokenizer.tokenize(word)) > 1 for text in texts for word in text.split()]
    assert result["oov_words_percent"] == pytest.approx(100 * sum(split) / len(split))
    pieces = result["pieces"]
    assert 0 < pieces["composite"] < pieces["in_script"] < pieces["vocabulary"] == 1520
    assert result["savings"]["words"][0]["tokens_saved_percent"] > 10


def test_vocab_rejects_options_of_another_tokenizer_family(t5s, models, corpus, tmp_path):
    for model, options, cause in [
        (t5s["t5"], {"method": "phrases"}, "needs a BPE"),
        (t5s["t5"], {"script": "Klingon"}, "Unicode script"),
        (models["gpt2"], {"slots": "composite"}, "need a unigram"),
    ]:
        with pytest.raises(VocabRayError, match=cause):
            vocab_ray.vocab(model, corpus, tmp_path, **options)
