"""Each tokenizer file of the base is written so that it gives the ids of tokenizer.json, or is omitted and recorded."""

import shutil
from unittest import mock

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoTokenizer

import vocab_ray
from tests.vocabulary.tokenizer_formats import CASED_PATTERN, build_gemma_spiece, build_mistral_spiece, build_tekken
from vocab_ray.storage.files import read_json, write_json
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.formats import get_split_pattern


@pytest.fixture
def base(tmp_path):
    (directory := tmp_path / "base").mkdir()
    return directory


@pytest.fixture
def run_vocab(base, documents, write_corpus, tmp_path):
    def run(extra_text="", **options):
        corpus = write_corpus([text + extra_text for text in documents[:150]])
        vocab_ray.vocab(base, corpus, tmp_path / "out", budget=60, weights=False, **options)
        return tmp_path / "out"

    return run


def list_failed_claims(directory, base):
    return [check["claim"] for check in vocab_ray.verify(directory, base)["checks"] if not check["passed"]]


def assert_spiece_agrees(directory, texts):
    expected = AutoTokenizer.from_pretrained(directory)(texts, add_special_tokens=False).input_ids
    assert SentencePieceProcessor(str(directory / "tokenizer.model")).encode(texts) == expected


@pytest.mark.parametrize("method", ["words", "phrases"])
def test_spiece_applies_new_merges_after_runs_of_spaces(base, run_vocab, documents, method):
    build_mistral_spiece(base, documents[500:600])
    output_directory = run_vocab(method=method)
    assert_spiece_agrees(output_directory, [text.replace(" ", " " * n) for text in documents[:30] for n in (1, 2, 3)])
    shutil.copy(base / "tokenizer.model", output_directory)
    assert list_failed_claims(output_directory, base) == ["tokenizer.model agrees with tokenizer.json"]


def test_file_that_gives_other_ids_is_removed_and_recorded(base, run_vocab, documents):
    build_mistral_spiece(base, documents[500:600])
    with mock.patch("vocab_ray.vocabulary.writer.compute_merge_scores", lambda path, count: range(count)):
        output_directory = run_vocab()
    assert not (output_directory / "tokenizer.model").exists()
    assert read_json(output_directory / "base_model.json")["omitted_files"] == ["tokenizer.model"]
    assert list_failed_claims(output_directory, base) == []


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
def test_gemma_placeholders_become_new_tokens_unless_they_may_be_in_use(base, run_vocab, documents, has_tokenizer_json):
    build_gemma_spiece(base, documents[500:600])
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}<unused105>")
    base_tokenizer = AutoTokenizer.from_pretrained(base)
    write_json(base / "generation_config.json", {"eos_token_id": [1, base_tokenizer.vocab["<unused106>"]]})
    if has_tokenizer_json:  # as on the hub
        base_tokenizer.backend_tokenizer.save(str(base / "tokenizer.json"))
        added_tokens = {str(token.pop("id")): token for token in read_json(base / "tokenizer.json")["added_tokens"]}
        config = read_json(base / "tokenizer_config.json") | {"added_tokens_decoder": added_tokens}
        write_json(base / "tokenizer_config.json", config)
    output_directory = run_vocab(method="phrases")
    retired = {row.retired for row in VocabularyEdit.load(output_directory).rows if row.reason == "unused"}
    assert retired == {f"<unused{index}>" for index in range(100, 120) if index not in (105, 106)}
    adapted = AutoTokenizer.from_pretrained(output_directory)
    assert retired.isdisjoint(adapted.get_vocab())
    assert adapted.decode(adapted.encode("a\n<unused94>"), skip_special_tokens=True) == "a\n<unused94>"
    assert_spiece_agrees(output_directory, documents[:30])
    assert list_failed_claims(output_directory, base) == []


def test_gemma_placeholders_are_kept_if_the_corpus_has_one(base, run_vocab, documents):
    build_gemma_spiece(base, documents[500:600])
    assert "unused" not in {row.reason for row in VocabularyEdit.load(run_vocab(" <unused110>")).rows}


@pytest.mark.parametrize("method", ["words", "phrases"])
def test_tekken_gets_appended_tokens(base, run_vocab, models, documents, tmp_path, method):
    build_tekken(base, models["llama"])
    output_directory = run_vocab(method=method, slots="none")
    (tekken_only := tmp_path / "tekken").mkdir()
    shutil.copy(output_directory / "tekken.json", tekken_only)
    write_json(tekken_only / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    adapted, converted = map(AutoTokenizer.from_pretrained, (output_directory, tekken_only))
    assert len(converted) == len(adapted) == 1470
    assert [[1, *ids] for ids in converted(documents[:30]).input_ids] == adapted(documents[:30]).input_ids
    assert list_failed_claims(output_directory, base) == []


def test_tekken_pattern_overrides_that_of_tokenizer_json_and_reused_ids_omit_it(base, run_vocab, models, tmp_path):
    build_tekken(base, models["llama"])
    write_json(base / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    backend = AutoTokenizer.from_pretrained(base).backend_tokenizer
    backend.pre_tokenizer = Tokenizer.from_file(str(models["llama"] / "tokenizer.json")).pre_tokenizer
    backend.save(str(base / "tokenizer.json"))
    write_json(base / "config.json", {"model_type": "mistral"})
    with mock.patch.object(AutoTokenizer, "from_pretrained", wraps=AutoTokenizer.from_pretrained) as load:
        output_directory = run_vocab(slots="rare")
    assert load.call_args_list[0].kwargs["mistral_format"] is False  # otherwise mistral-common's backend is loaded
    assert get_split_pattern(read_json(output_directory / "tokenizer.json")["pre_tokenizer"]) == CASED_PATTERN
    assert read_json(output_directory / "base_model.json")["omitted_files"] == ["tekken.json"]


@pytest.mark.parametrize("method", ["words", "phrases"])
def test_vocab_and_merges_files_are_kept_unless_the_pre_tokenizer_changes(base, run_vocab, models, documents, method):
    shutil.copytree(models["gpt2"], base, dirs_exist_ok=True)
    Tokenizer.from_file(str(base / "tokenizer.json")).model.save(str(base))
    output_directory = run_vocab(method=method)
    omitted_files = read_json(output_directory / "base_model.json")["omitted_files"]
    assert omitted_files == (["merges.txt", "vocab.json"] if method == "phrases" else [])
    if method == "words":
        tokenizer = Tokenizer.from_file(str(output_directory / "tokenizer.json"))
        expected = tokenizer.encode(documents[0]).ids
        tokenizer.model = BPE.from_file(str(output_directory / "vocab.json"), str(output_directory / "merges.txt"))
        assert tokenizer.encode(documents[0]).ids == expected
        shutil.copy(base / "merges.txt", output_directory)
        (output_directory / "vocab.json").unlink()
        assert list_failed_claims(output_directory, base) == [
            "merges.txt agrees with tokenizer.json",
            "Each tokenizer file is kept or recorded as omitted",
        ]
