"""Reading terms, ranking definitions, and comparing tokenizers."""

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import vocab_ray
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.cli.main import run_cli
from vocab_ray.data.settings import TermSettings
from vocab_ray.data.terms import read_terms
from vocab_ray.metrics import retrieval
from vocab_ray.model.encoder import Encoder
from vocab_ray.storage.model_files import ModelFiles

EXPECTED = [("short stature", "A height far below the mean."), ("café spot", 'A "milky" patch.')]
SOURCES = {
    "terms.csv": {
        "terms.csv": "\ufeffID;Term;Definition\r\n1;short stature;A height far below the mean.\r\n1;small;Again.\r\n"
        '2;café spot;"A ""milky"" patch."\r\n3;short stature;Twice.\r\n4;undefined;\r\n'
    },
    "hp.obo": {
        "hp.obo": "format-version: 1.2\r\n\r\n[Term]\r\nid: X:1\r\nname: short stature ! a remark\r\n"
        'def: "A height far below the mean." [PMID:1]\r\n\r\n[Term]\r\nid: X:2\r\nname: old\r\ndef: "Gone." []\r\n'
        'is_obsolete: true\r\n\r\n[Term]\r\nid: X:3\r\nname: café spot\r\ndef: "A \\"milky\\" patch." []\r\n\r\n'
        '[Typedef]\r\nid: part_of\r\nname: part of\r\ndef: "A relation." []\r\n'
    },
    "umls": {
        "umls/MRCONSO.RRF": "C1|ENG|S|L1|PF|S1|Y|A1||||MSH|ET|D1|small|0|N||\n"
        "C1|ENG|P|L2|PF|S2|Y|A2||||MSH|MH|D1|short stature|0|N||\nC1|CZE|P|L3|PF|S3|Y|A3||||MSHCZE|MH|D1|malý|3|N||\n"
        "C2|ENG|P|L4|PF|S4|Y|A4||||HPO|PT|H1|café spot|0|N||\nC3|ENG|P|L5|PF|S5|Y|A5||||HPO|PT|H2|undefined|0|N||\n",
        "umls/MRDEF.RRF": "C1|A3|AT0||MSHCZE|Nízký vzrůst.|N||\nC1|A1|AT1||MSH|A height far below the mean.|N||\n"
        'C1|A2|AT2||MSH|Again.|N||\nC2|A4|AT3||HPO|A "milky" patch.|N||\n',
    },
}


@pytest.mark.parametrize("name", SOURCES)
def test_read_terms_returns_one_term_per_concept(name, tmp_path):
    for file, text in SOURCES[name].items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(text.encode())
    assert read_terms(tmp_path / name, TermSettings()) == EXPECTED


def test_read_terms_parses_wordnet_first_words_and_glosses(tmp_path):
    (tmp_path / "data.noun").write_text(
        '  1 licence | text\n001 03 n 02 red_fox 0 vixen 0 000 | a wild dog; "it ran"  \n'
    )
    (tmp_path / "data.adj").write_text("002 00 s 01 afraid(p) 0 000 | in fear; uneasy  \n")
    assert read_terms(tmp_path, TermSettings()) == [("red fox", "a wild dog"), ("afraid", "in fear; uneasy")]
    (tmp_path / "MRDEF.RRF").touch()
    with pytest.raises(VocabRayError, match=r"lacks MRCONSO\.RRF"):
        read_terms(tmp_path, TermSettings())


@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 12))
def test_compute_ranks_matches_the_full_similarity_matrix(tmp_path, monkeypatch, queries, candidates, block):
    monkeypatch.setattr(retrieval, "_BLOCK_SIZE", block)
    rng = np.random.default_rng([queries, candidates])
    first, second = (rng.integers(-2, 3, (count, 3)).astype(np.float32) for count in (queries, candidates))
    target_indices, scores = rng.integers(candidates, size=queries), first @ second.T
    files = (retrieval.VectorFile(tmp_path / name, iter([vectors])) for name, vectors in (("a", first), ("b", second)))
    expected = (scores >= scores[np.arange(queries), target_indices][:, None]).sum(1)
    assert np.concatenate([*retrieval.compute_ranks(*files, target_indices)]).tolist() == expected.tolist()


def test_compute_retrieval_metrics_returns_success_and_mrr():
    assert retrieval.compute_retrieval_metrics(np.array([1, 2, 4, 50]), [1, 10]) == {
        "success": {"1": 25, "10": 75},
        "mrr": {"1": 25, "10": 43.75},
    }


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_embed_texts_matches_sentence_transformers(encoder, models, pairs, kind):
    from sentence_transformers import SentenceTransformer

    directory, texts = encoder if kind == "encoder" else models["llama"], [pair["summary"] for pair in pairs]
    reference = SentenceTransformer(str(directory))
    reference[1].pooling_mode, reference.tokenizer.pad_token = (
        "mean",
        reference.tokenizer.pad_token or reference.tokenizer.eos_token,
    )
    assert np.allclose(
        Encoder(ModelFiles.from_directory(directory)).embed_texts(texts),
        reference.encode(texts, normalize_embeddings=True),
        atol=1e-5,
    )


@pytest.fixture
def terms(pairs, write_table):
    """The first 10 terms equal their definitions, so every model ranks those first."""
    rows = [
        {"term": pair["summary"], "definition": pair["summary" if index < 10 else "source"]}
        for index, pair in enumerate(pairs)
    ]
    return write_table(rows, "terms.jsonl")


def test_definitions_ranks_and_correlates_several_models(models, encoder, t5s, terms, tmp_path, capsys):
    directories = [*models.values(), encoder, t5s["t5"]]
    metrics = vocab_ray.definitions(directories, terms, out=tmp_path / "out")
    assert [result["kind"] for result in metrics["models"].values()] == ["decoder"] * 4 + ["encoder"] * 2
    for result in metrics["models"].values():
        assert 100 / 6 <= result["success"]["1"] < result["success"]["100"] == 100
    assert list(metrics["correlations"]) == ["decoder", "all"]
    names, matrix = metrics["correlations"]["all"].values()
    sides = ([result["mrr"]["10"], result["terms"]["tokens_per_word"]] for result in metrics["models"].values())
    actual = matrix[names.index("mrr/10")][names.index("terms/tokens_per_word")]
    assert actual == pytest.approx(np.corrcoef(np.array([*sides]).T)[0, 1])
    assert (tmp_path / "out" / "report.html").read_text().count("<svg") == 3
    assert run_cli(["definitions", f"--model={encoder}", f"--pairs={terms}"]) == 0
    assert "MRR@k" in capsys.readouterr().out


def test_run_compares_definition_retrieval_before_and_after_adapting(models, corpus, terms, tmp_path):
    recipe = {"model": str(models["gpt2"]), "corpus": str(corpus), "terms": terms.name, "out": "run"}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"variants": {"words": TINY_RUN}}))
    base, words = vocab_ray.run(tmp_path / "recipe.yaml")["models"].values()
    assert words["terms"]["tokens_per_word"] < base["terms"]["tokens_per_word"]
    assert words["mrr_versus_first"]["difference"] == pytest.approx(words["mrr"]["2000"] - base["mrr"]["2000"])


def test_audit_compares_tokenizers_across_corpora(models, encoder, corpus, terms, capsys):
    result = vocab_ray.audit([models["gpt2"], encoder], corpus, terms=terms)
    single_result, by_corpus = vocab_ray.audit(encoder, corpus), result["models"][encoder.name]
    assert list(by_corpus) == ["terms: terms", "terms: definitions", "corpus"]
    assert by_corpus["corpus"] == {name: single_result[name] for name in ("tokens_per_word", "oov_words_percent")}
    assert run_cli(["audit", f"--model={encoder}", f"--terms={terms}", "--words=abnormality"]) == 0
    assert "|##" in capsys.readouterr().out
