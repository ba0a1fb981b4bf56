"""Scripts with combining marks, on tokenizers whose pattern splits a word at each vowel sign."""

import json
import random
import shutil
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, pre_tokenizers, trainers
from tokenizers.models import BPE

import vocab_ray
from tests.support.text_samples import GLUE
from vocab_ray import VocabRayError
from vocab_ray.vocabulary.edit import VocabularyEdit

LETTERS, MARKS = "कखचतरलशसமதரவ", "ािृं्ு்"
CHAIN, TREATMENT = "श्रृंखला", "चिकित्सा"


def generate_words(seed, word_count):
    rng = random.Random(seed)
    syllables = [letter + "".join(rng.choices(MARKS, k=rng.choice([0, 1, 1, 2]))) for letter in LETTERS * 4]
    return ["".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(word_count)]


@pytest.fixture(scope="module")
def marks_corpus(tmp_path_factory):
    rng, words = random.Random(0), [CHAIN, TREATMENT, *generate_words(0, 40)]
    texts = [" ".join(rng.choices(words, k=40)) for _ in range(80)]
    path = tmp_path_factory.mktemp("marks") / "corpus.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


@pytest.fixture(scope="module")
def build_base(models, tmp_path_factory):
    @cache
    def build(has_crossing_tokens):
        """With `has_crossing_tokens`, the merges were learned under another pattern, as Qwen's Thai ones were."""
        directory, [source] = tmp_path_factory.mktemp("base"), load_backends(models["llama"])
        tokenizer = Tokenizer(BPE(ignore_merges=True))
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = byte_level if has_crossing_tokens else source.pre_tokenizer
        trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=byte_level.alphabet(), show_progress=False)
        tokenizer.train_from_iterator([*generate_words(1, 100), *["कंख"] * 50], trainer)
        tokenizer.pre_tokenizer, tokenizer.decoder = source.pre_tokenizer, source.decoder
        tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
        tokenizer.save(str(directory / "tokenizer.json"))
        shutil.copy(models["llama"] / "tokenizer_config.json", directory)
        return directory

    return build


def load_backends(*directories):
    return [Tokenizer.from_file(str(directory / "tokenizer.json")) for directory in directories]


@pytest.mark.parametrize("method", ["words", "phrases"])
@pytest.mark.parametrize("has_crossing_tokens", [False, True])
def test_new_tokens_expand_to_the_base_ids(build_base, marks_corpus, tmp_path, method, has_crossing_tokens):
    base_directory = build_base(has_crossing_tokens)
    result = vocab_ray.vocab(base_directory, marks_corpus, tmp_path, method=method, budget=300, slots="none")
    (base, adapted), edit = load_backends(base_directory, tmp_path), VocabularyEdit.load(tmp_path)
    assert result["tokens_saved_percent"] > 20
    assert (edit.pre_tokenizer is None) == (method == "words")

    @settings(max_examples=100)
    @given(st.lists(st.sampled_from([*LETTERS, *MARKS, CHAIN, *generate_words(0, 40), *GLUE]), max_size=12))
    def assert_same_pieces(parts):
        assert edit.expand_ids(adapted.encode(text := "".join(parts)).ids) == base.encode(text).ids

    assert_same_pieces()


@pytest.mark.parametrize("method", ["words", "phrases"])
def test_included_term_with_vowel_signs_becomes_one_token(build_base, marks_corpus, tmp_path, method):
    (terms := tmp_path / "terms.txt").write_text(TREATMENT)
    vocab_ray.vocab(build_base(False), marks_corpus, tmp_path / "out", method=method, budget=50, include=terms)
    base, adapted = load_backends(build_base(False), tmp_path / "out")
    assert len(base.pre_tokenizer.pre_tokenize_str(f" {TREATMENT}")) == 5
    assert len(adapted.encode(f" {TREATMENT}").ids) == 1


def test_included_term_that_a_base_token_would_cross_is_rejected_with_that_cause(build_base, marks_corpus, tmp_path):
    (terms := tmp_path / "terms.txt").write_text(CHAIN)
    with pytest.raises(VocabRayError, match="beside a combining mark"):
        vocab_ray.vocab(build_base(False), marks_corpus, tmp_path / "out", include=terms)
