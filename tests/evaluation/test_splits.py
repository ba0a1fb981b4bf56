"""Splitting pairs, reading them, and keeping test documents out of a corpus."""

import csv
import textwrap
from random import Random

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vocab_ray
from vocab_ray import VocabRayError
from vocab_ray.data.corpus import read_shard, write_corpus
from vocab_ray.data.pairs import read_pairs
from vocab_ray.data.settings import PairSettings
from vocab_ray.summarization.settings import SplitSettings
from vocab_ray.summarization.splits import select_test_indices


def read_ids(out, split, part):
    return pq.read_table(out / split / f"{part}.parquet")["id"].to_pylist()


def test_split_selects_the_highest_oov_pairs_as_test_sets(models, write_table, tmp_path):
    plain, fragmented = "the value of the object is a string", "xanthochromic pseudohypoparathyroidism"
    rows = [
        {
            "id": index,
            "source": f"{fragmented if index < 3 else plain} {index}",
            "summary": fragmented if index >= 27 else plain,
        }
        for index in range(30)
    ]
    result = vocab_ray.split(models["llama"], write_table(rows), out := tmp_path / "out")
    assert read_ids(out, "oov_sd", "test") == [0, 1, 2]
    assert read_ids(out, "oov_rs", "test") == [27, 28, 29]
    assert result["splits"]["oov_rs"]["summary_oov"] == 100 > result["splits"]["oov_sd"]["summary_oov"]
    for name in ("random", "oov_sd", "oov_rs"):
        assert sorted(read_ids(out, name, "train") + read_ids(out, name, "test")) == list(range(30))
        assert result["splits"][name]["test"] == 3
    vocab_ray.split(models["llama"], write_table(rows[::-1]), reversed_out := tmp_path / "again")
    assert sorted(read_ids(reversed_out, "random", "test")) == read_ids(out, "random", "test")


@settings(max_examples=30)
@given(seed=st.integers(0, 10_000), fraction=st.floats(0.05, 0.6))
def test_select_test_indices_keeps_duplicates_and_groups_together(documents, seed, fraction):
    rng = Random(seed)
    transforms = [str, str.upper, lambda text: textwrap.fill(text, 50), lambda text: f"{text} Signed."]
    origins = [rng.randrange(25) for _ in range(40)]
    pairs = [
        {"source": rng.choice(transforms)(documents[index]), "group": str(rng.randrange(200))} for index in origins
    ]
    metrics = {name: [rng.random() for _ in pairs] for name in ("source_oov", "summary_oov")}
    for test in select_test_indices(pairs, metrics, SplitSettings(test_share=fraction, seed=seed)).values():
        train = set(range(len(pairs))) - set(test)
        assert test
        assert train
        assert not {origins[index] for index in test} & {origins[index] for index in train}
        assert not {pairs[index]["group"] for index in test} & {pairs[index]["group"] for index in train}


def test_read_pairs_parses_a_spreadsheet_export(pairs, write_table, tmp_path):
    with (path := tmp_path / "export.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [[pair["summary"], pair["id"], pair["source"], ""] for pair in pairs]
        csv.writer(file, delimiter=";").writerows(
            [["Our cases"], [], [" Summary", "ID", "Full Text", "Note"], [], *rows]
        )
    assert read_pairs(path, PairSettings(source_column="full_text"), ["source", "summary"]) == pairs
    unnumbered = write_table([{"source": "a"}, {"source": "b", "summary": "c"}])
    assert read_pairs(unnumbered, PairSettings(), ["source"]) == [
        {"id": 1, "source": "a", "summary": ""},
        {"id": 2, "source": "b", "summary": "c"},
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"source": "a", "abstract": "b"}], "no column 'summary'"),
        ([{"source": "a", "summary": "b"}, {"summary": "c"}], "row 2, has nothing under 'source'"),
        ([{"source": ["a"], "summary": "b"}], "holds list"),
        ([{"source": "Same.", "summary": "b"}, {"source": "same", "summary": "c"}], "all copies"),
        ([], "no rows"),
    ],
)
def test_split_reports_invalid_pairs_and_writes_nothing(models, write_table, tmp_path, rows, message):
    with pytest.raises(VocabRayError, match=message):
        vocab_ray.split(models["llama"], write_table(rows), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_write_corpus_excludes_reformatted_test_documents(documents, tmp_path):
    boilerplate = "This report was dictated and has not been read by its author."
    tests = [f"{boilerplate} {text}" for text in documents[:30]]
    leaks = [
        tests[0],
        "CASE 12\n\n" + textwrap.fill(tests[1].upper(), 40),
        f"{documents[500]}. {tests[2]} {documents[501]}",
        tests[3][len(tests[3]) // 4 : -30],
    ]
    unrelated = [f"{boilerplate} {text}" for text in documents[100:200]]
    corpus = write_corpus(((text, None) for text in leaks + unrelated), tmp_path, tests)
    assert read_shard(corpus.shard_paths[0])["text"].to_pylist() == unrelated
    assert corpus.kept_out == len(leaks)
