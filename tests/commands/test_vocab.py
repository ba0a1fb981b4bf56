"""Row reuse, privacy rules and input validation of `vocab`."""

import csv
import json
import shutil

import pytest
import sentencepiece
from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from transformers import AutoTokenizer

import vocab_ray
from tests.support.tiny_models import PADDING_ROWS, UNREACHABLE
from vocab_ray import VocabRayError
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.rules import Exclusions


@pytest.fixture
def run_vocab(models, corpus, tmp_path):
    def run_vocab(family="llama", source=corpus, **options):
        options = {"budget": 300, "weights": False} | options
        result = vocab_ray.vocab(models[family], source, tmp_path / "out", **options)
        return result, VocabularyEdit.load(tmp_path / "out")

    return run_vocab


def write_list_file(tmp_path, *lines):
    path = tmp_path / f"list-{len(list(tmp_path.iterdir()))}.txt"
    path.write_text("\ufeff" + "\r\n".join(map(str, lines)) + "\r\n\r\n", encoding="utf-8", newline="")
    return path


def find_tokens_containing(edit, text):
    return [row.token for row in edit.rows if text in row.token]


def test_vocab_reuses_padding_and_unreachable_rows_before_growing(run_vocab):
    assert run_vocab("qwen2")[0]["rows_by_source"] == {"added": 300 - PADDING_ROWS, "padding": PADDING_ROWS}
    result, edit = run_vocab("llama")
    assert [(row.retired, row.reason) for row in edit.rows if row.retired] == [(UNREACHABLE, "unreachable")]
    assert result["parameters_added"] == 299 * 32 * 2
    assert run_vocab("llama", slots="none")[0]["rows_added"] == 300


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_slots_rare_preserves_vocabulary_size(run_vocab, models, tmp_path, family):
    result, edit = run_vocab(family, slots="rare", max_growth=0)
    assert (result["rows"], result["rows_added"]) == (300, 0)
    assert result["retired_by_script"]["Latin"] > 100
    assert result["tokens_saved_percent"] > 10
    base, adapted = AutoTokenizer.from_pretrained(models[family]), AutoTokenizer.from_pretrained(tmp_path / "out")
    text = base.decode(edit.ids)
    assert len(adapted) == len(base)
    assert adapted.decode(adapted.encode(text)) == base.decode(base.encode(text))


def test_max_growth_limits_rows(run_vocab):
    assert run_vocab("qwen2", max_growth=5)[0]["rows"] == PADDING_ROWS + 5
    with pytest.raises(VocabRayError, match="--slots rare"):
        run_vocab("gpt2", max_growth=0)


def test_slots_paper_replaces_only_tokens_that_fail_round_trip(run_vocab, models):
    base = AutoTokenizer.from_pretrained(models["llama"])
    retired = [row.id for row in run_vocab(slots="paper", method="paper")[1].rows if row.retired]
    assert base.convert_tokens_to_ids(UNREACHABLE) in retired
    assert all(base.encode(base.decode([i]), add_special_tokens=False) != [i] for i in retired)


def test_slots_file_reuses_listed_ids_and_rejects_protected_ones(run_vocab, models, tmp_path):
    base = AutoTokenizer.from_pretrained(models["gpt2"])
    assert [row.id for row in run_vocab("gpt2", slots=write_list_file(tmp_path, 1499))[1].rows if row.retired] == [1499]
    for index, cause in [
        (base.eos_token_id, "special"),
        (base.convert_tokens_to_ids("in"), "built from"),
        ("x", "only"),
    ]:
        with pytest.raises(VocabRayError, match=cause):
            run_vocab("gpt2", slots=write_list_file(tmp_path, index))


@pytest.mark.parametrize("method", ["words", "phrases", "paper"])
def test_vocab_excludes_words_below_min_documents(run_vocab, documents, write_corpus, method):
    def find_name_tokens(count, **options):
        texts = [text.replace(" ", " zwyqxj ") if i < count else text for i, text in enumerate(documents)]
        source = write_corpus(texts, bed=[max(i, count) for i in range(len(texts))])
        return find_tokens_containing(run_vocab(source=source, method=method, **options)[1], "yqx")

    assert find_name_tokens(40)
    assert not find_name_tokens(4)
    assert not find_name_tokens(40, group_column="bed")


def test_vocab_excludes_name_from_one_record_in_single_text_file(run_vocab, documents, tmp_path):
    record = [text.replace(" ", " zwyqxj ", 3) for text in documents[:60]]
    (tmp_path / "all.txt").write_text("\n".join([*documents[60:300], *record, *documents[300:]]))
    assert not find_tokens_containing(run_vocab(source=tmp_path / "all.txt")[1], "yqx")
    assert find_tokens_containing(run_vocab(source=tmp_path / "all.txt", text_unit="line")[1], "yqx")


def test_phrases_join_capitalised_words_only_if_enabled(run_vocab, documents, write_corpus):
    source = write_corpus(
        [text.replace(" of ", " Quux Zwyk ", 1).replace(" the ", " Quux de Zwyk ", 1) for text in documents]
    )
    assert not [
        token for token in find_tokens_containing(run_vocab(source=source, method="phrases")[1], "ĠZ") if "x" in token
    ]
    assert find_tokens_containing(run_vocab(source=source, method="phrases", join_capitalised=True)[1], "QuuxĠZwyk")


@pytest.mark.parametrize("method", ["words", "phrases", "paper"])
def test_vocab_applies_include_and_exclude(run_vocab, tmp_path, method):
    assert find_tokens_containing(run_vocab(method=method)[1], "ĠAbnormal")
    terms = ["pembrolizumab", *["zygomatic buttress"] * (method == "phrases")]
    _, edit = run_vocab(
        method=method,
        include=write_list_file(tmp_path, *terms),
        exclude=write_list_file(tmp_path, "abnormal", "ABNORMALITY"),
    )
    adapted = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert [len(adapted.tokenize(" " + term)) for term in terms] == [1] * len(terms)
    assert not [row.token for row in edit.rows if "abnormal" in row.token.lower().split("ġ")]


def test_include_rejects_unsatisfiable_terms(run_vocab, tmp_path):
    with pytest.raises(VocabRayError, match="only phrases span words"):
        run_vocab(include=write_list_file(tmp_path, "heart failure"))
    with pytest.raises(VocabRayError, match="raise --budget"):
        run_vocab(include=write_list_file(tmp_path, "pembrolizumab"), budget=2)


@pytest.mark.parametrize("options", [{}, {"method": "phrases"}, {"method": "paper"}, {"slots": "rare"}])
def test_budget_is_an_upper_bound(run_vocab, documents, write_corpus, options):
    source = write_corpus(documents[:60])
    result, edit = run_vocab(source=source, budget=5000, **options)
    assert 0 < result["rows"] == len(edit.rows) < 5000
    assert edit == run_vocab(source=source, budget=None, **options)[1]


def test_vocab_rejects_corpus_without_candidates(run_vocab, write_corpus, tmp_path):
    source = write_corpus(["osteoporosis", "tachycardia", "nystagmus", "hemiplegia"])
    with pytest.raises(VocabRayError, match=r"supports no new token.*--include") as error:
        run_vocab(source=source)
    assert "--budget" not in str(error.value)
    assert not (tmp_path / "out").exists()
    assert find_tokens_containing(
        run_vocab(source=source, include=write_list_file(tmp_path, "nystagmus"))[1], "nystagmus"
    )


def test_vocabulary_edit_csv_escapes_formulas(run_vocab, documents, write_corpus, tmp_path):
    run_vocab(source=write_corpus([text.replace(" ", "\n=sumxy ", 2) for text in documents]))
    with open(tmp_path / "out" / "vocabulary_edit.csv", encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table))
    assert len(rows) == 300
    assert "[=sumxy]" in [row["token"] for row in rows]
    assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "+", "-", "@"))]


def test_vocab_preserves_user_files_and_rejects_foreign_directory(run_vocab, tmp_path):
    run_vocab()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert run_vocab(budget=100)[0]["rows"] == 100
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    (tmp_path / "out" / ".vocab-ray.json").unlink()
    with pytest.raises(VocabRayError, match="did not make it"):
        run_vocab()


def test_wordpiece_is_rejected_by_vocab_and_accepted_by_audit(corpus, tmp_path):
    model_type, model = "WordPiece", WordPiece({"?": 0, "a": 1, "the": 2}, unk_token="?")
    (model_directory := tmp_path / "model").mkdir()
    Tokenizer(model).save(str(model_directory / "tokenizer.json"))
    (model_directory / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with pytest.raises(VocabRayError, match=f"has a {model_type} tokenizer"):
        vocab_ray.vocab(model_directory, corpus, tmp_path / "out")
    result = vocab_ray.audit(model_directory, corpus)
    assert result["tokens"] > 0
    assert result["savings"] == {}
    assert model_type in result["notes"][0]


def _move_eos(spec, config):
    config["eos_token"] = "<|start|>"


def _swap_ids(spec, config):
    vocab = spec["model"]["vocab"]
    vocab["in"], vocab["er"] = vocab["er"], vocab["in"]


def _drop_merge(spec, config):
    del spec["model"]["merges"][-300]


def _move_new_merges_first(spec, config):
    merges = spec["model"]["merges"]
    spec["model"]["merges"] = merges[-300:] + merges[:-300]


def _add_dangling_merge(spec, config):
    spec["model"]["merges"].append(["no such", "token"])


@pytest.mark.parametrize(
    ("corrupt", "invariant_id"),
    [(_add_dangling_merge, 1), (_move_eos, 2), (_swap_ids, 2), (_drop_merge, 3), (_move_new_merges_first, 4)],
)
def test_verify_detects_corrupted_third_party_tokenizer(run_vocab, models, tmp_path, corrupt, invariant_id):
    run_vocab()
    foreign_directory = shutil.copytree(
        tmp_path / "out", tmp_path / "other", ignore=shutil.ignore_patterns("vocabulary_edit.*")
    )
    assert vocab_ray.verify(foreign_directory, models["llama"])["passed"]
    files = [foreign_directory / "tokenizer.json", foreign_directory / "tokenizer_config.json"]
    contents = [json.loads(file.read_text()) for file in files]
    corrupt(*contents)
    for file, content in zip(files, contents, strict=True):
        file.write_text(json.dumps(content))
    result = vocab_ray.verify(foreign_directory, models["llama"])
    assert not result["passed"]
    assert invariant_id in [check["promise"] for check in result["checks"] if not check["passed"]]


def test_exclusions_match_any_unicode_normalization(tmp_path):
    assert Exclusions(write_list_file(tmp_path, "Mu\u0308ller")).matches_text(" M\u00fcller")


def test_vocab_updates_sentencepiece_bpe_file(documents, corpus, tmp_path):
    """llama.cpp's converter reads that file, and tokenizes wrongly without it."""
    base, output_directory = tmp_path / "base", tmp_path / "out"
    base.mkdir()
    mistral_options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "split_digits": True,
        "normalization_rule_name": "identity",
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents[:100]), model_prefix=base / "tokenizer", vocab_size=800, **mistral_options
    )
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert vocab_ray.vocab(base, corpus, output_directory, budget=200)["tokens_saved_percent"] > 5
    native, texts = sentencepiece.SentencePieceProcessor(str(output_directory / "tokenizer.model")), documents[200:250]
    assert (
        native.encode(texts)
        == AutoTokenizer.from_pretrained(output_directory)(texts, add_special_tokens=False).input_ids
    )
