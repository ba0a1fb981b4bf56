import pickle
import tempfile
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vocab_ray
from vocab_ray.data import pairs as pairs_module
from vocab_ray.data.pairs import spool_written_pairs, write_pairs
from vocab_ray.storage.records import batch_records, concatenate_records, map_records, spool_records


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.text(max_size=9), max_size=5), max_size=4), st.slices(12))
def test_spooled_records_behave_like_a_list(parts, indices):
    records, expected = concatenate_records(*map(spool_records, parts)), [text for part in parts for text in part]
    assert list(records) == pickle.loads(pickle.dumps(records)) == expected
    assert list(records[indices]) == expected[indices]
    assert [records[-index - 1] for index in range(len(expected))] == expected[::-1]
    with pytest.raises(IndexError):
        records[len(expected)]
    batches = list(batch_records(records, 3, 10))
    assert [text for batch in batches for text in batch] == expected
    assert all(len(batch) <= 3 and len("".join(batch[:-1])) < 10 for batch in batches)


def test_spooled_records_have_no_file_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    records = spool_records(["secret"])
    assert (list(tmp_path.iterdir()), records[0]) == ([], "secret")


def test_write_pairs_types_a_column_that_starts_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(pairs_module, "_ROW_GROUP_LIMITS", (2, 100))
    rows = [{"cause": None, "seconds": 1}] * 2 + [{"cause": "HTTP 400", "seconds": 0.5}]
    write_pairs(rows, tmp_path / "a.parquet")
    assert list(spool_written_pairs(tmp_path / "a.parquet")) == rows


def test_score_never_holds_the_whole_table(tmp_path):
    row = {"source": "x" * 50_000, "summary": "a", "prediction": "a"}
    for name, count in {"small": 1, "a": 400}.items():
        write_pairs(map_records(lambda _: row, range(count)), tmp_path / f"{name}.jsonl")
    vocab_ray.score(tmp_path / "small.jsonl", metrics="exact_match")  # imports
    tracemalloc.start()
    try:
        result = vocab_ray.score(tmp_path / "a.jsonl", metrics="exact_match")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result["summaries"], result["exact_match"]) == (400, 100)
    assert peak_bytes < (tmp_path / "a.jsonl").stat().st_size / 4
