"""Inferred groups, and the hold-out's limit."""

import json
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vocab_ray
from vocab_ray import VocabRayError
from vocab_ray.data import holdout
from vocab_ray.data.corpus import Corpus, read_shard
from vocab_ray.data.documents import read_documents
from vocab_ray.data.grouping import infer_directory_groups
from vocab_ray.data.pairs import read_pairs, write_pairs
from vocab_ray.data.settings import CorpusSettings, PairSettings
from vocab_ray.data.sources import SourceFile, find_sources
from vocab_ray.pipeline.stages.corpus import read_corpus


def read_groups(path, **options):
    settings = CorpusSettings(**options)
    return [group for _, group in read_documents(find_sources(path, settings), settings)]


def build_corpus(source, output_directory):
    return read_corpus(find_sources(source, CorpusSettings()), CorpusSettings(), output_directory)


def make_text(rng, byte_count):
    return "\n".join(rng.randbytes(40).hex() for _ in range(byte_count // 81))


@pytest.mark.parametrize("column", ["patient_id", "PatientID", "MRN", "Subject ID", "case_id", "group"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_reader_infers_an_id_column_and_logs_no_value(tmp_path, capsys, column, suffix):
    rows = [{"text": f"note {index}", column: f"secret{index // 2}"} for index in range(60)]
    path = tmp_path / f"notes.{suffix}"
    if suffix == "csv":
        path.write_text("\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])))
    else:
        write_pairs(rows, path)
    assert read_groups(path) == [row[column] for row in rows]
    output = capsys.readouterr().err
    assert output.count("Grouping rows by the column") == 1
    assert "secret" not in output
    assert read_groups(path, group_column="") == [None] * 60


def test_reader_does_not_group_by_categories_or_placeholders(write_corpus):
    texts = list("abcdef")
    assert read_groups(write_corpus(texts, group=["control", "treated", "placebo"] * 2)) == [None] * 6
    assert read_groups(write_corpus(texts, patient_id=[0] * 6)) == [None] * 6
    source = write_corpus(texts, hadm_id=range(6), patient_id=[1, 1.0, 2, 3, None, "Unknown"])
    assert read_groups(source) == ["1", "1", "2", "3", None, None]


@pytest.mark.parametrize(
    ("directories", "expected_count"),
    [
        ([f"P{index}" for index in range(4)], 4),
        ([f"name{'x' * index}/labs" for index in range(25)], 25),
        ([f"{part}/P{index}/visit{visit}" for part in ("train", "test") for index in range(6) for visit in (1, 2)], 6),
        ([f"{year}/{index}" for year in range(1990, 2020) for index in range(100, 130)], 30),
        ([f"p1{index % 5}/p1{index % 5}0000{index}" for index in range(40)], 40),
        (["train", "validation", "test"], 0),
        (["cardiology", "oncology", "disk1", "disk2", "disk3"], 0),
        ([str(year) for year in range(1950, 2020)], 0),
        ([f"2020/{month:02}/{day:02}" for month in range(1, 13) for day in range(1, 29)], 0),
        ([f"202001{day:02}" for day in range(1, 29)], 0),
        ([f"batch_{index}" for index in range(40)], 0),
    ],
)
def test_directory_groups_match_only_patient_directories(directories, expected_count):
    files = [SourceFile(None, f"/data/{directory}/{index}.txt") for directory in directories for index in range(2)]
    assert len(set(infer_directory_groups(files).values())) == expected_count


def test_reader_groups_files_by_patient_directory(tmp_path):
    for patient in range(3):
        (directory := tmp_path / f"patient_{patient}").mkdir()
        (directory / "a.txt").write_text(f"note {patient}")
        (directory / "b.csv").write_text(f"text\nletter {patient}")
    assert read_groups(tmp_path) == [f"patient_{patient}" for patient in range(3) for _ in range(2)]


def test_split_uses_a_group_column_and_writes_owner_only_files(models, write_table, tmp_path):
    rows = [{"source": f"note {index}", "summary": "s", "group": f"g{index // 5}"} for index in range(200)]
    rows += [{"source": f"letter {index}", "summary": "s", "group": ""} for index in range(50)]
    vocab_ray.split(models["llama"], write_table(rows), tmp_path / "out")
    paths = [tmp_path / "out" / "random" / f"{part}.parquet" for part in ("train", "test")]
    train_groups, test_groups = ({*pq.read_table(path)["group"].to_pylist()} for path in paths)
    assert train_groups & test_groups == {""}
    assert len(test_groups) > 1
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o600]
    assert "group" in read_pairs(paths[1], PairSettings(), ["source"])[0]
    assert "group" not in read_pairs(paths[1], PairSettings(group_column=""), ["source"])[0]


@given(
    large_sizes=st.lists(st.integers(10**4, 10**8), max_size=5),
    small_sizes=st.lists(st.integers(50, 100), min_size=80, max_size=200),
    seed=st.integers(0, 1000),
)
def test_holdout_respects_its_limit(large_sizes, small_sizes, seed):
    sizes = np.array(large_sizes + small_sizes)
    parts = holdout.assign_parts(np.random.default_rng(seed).permutation(len(sizes)), sizes)
    assert set(parts.tolist()) == {holdout.VALIDATION, holdout.TEST, holdout.TRAINING}
    assert sizes[parts != holdout.TRAINING].sum() <= min(0.05 * sizes.sum(), 2 * 2**20)


@pytest.mark.parametrize("file_sizes", [[1_500_000, *[3000] * 30], [300_000] * 8, [600_000] * 2])
def test_holdout_leaves_large_files_in_training(tmp_path, file_sizes):
    rng = Random(0)
    (source := tmp_path / "source").mkdir()
    for index, size in enumerate(file_sizes):
        (source / f"{index}.txt").write_text(make_text(rng, size))
    corpus = build_corpus(source, tmp_path / "corpus")
    assert 0.95 <= corpus.sample_training_index(2**30)["size"].sum() / corpus.size < 0.99
    assert corpus.read_held_out("validation")
    assert corpus.read_held_out("test")


def test_corpus_opens_format_version_1(tmp_path):
    hashes = pa.array([30, 10, 40, 20], pa.uint64())
    batch = pa.record_batch({"text": list("cadb"), "key": hashes, "group": hashes, "size": [1] * 4})
    with pa.ipc.new_file(tmp_path / "000000.arrow", batch.schema) as writer:
        writer.write_batch(batch)
    stored = {"documents": 4, "blank_rows": 0, "kept_out": 0, "size": 4, "shard_count": 1, "digest": "0" * 16}
    stored |= {"last_validation_group": 10, "last_held_out_group": 20}
    (tmp_path / "corpus.json").write_text(json.dumps(stored))
    (tmp_path / "held_out.json").write_text('[["a", "validation"], ["b", "test"]]')
    corpus = Corpus.open(tmp_path)
    assert next(corpus.sample_training_documents(100))["text"].to_pylist() == ["c", "d"]
    assert corpus.read_held_out("test") == ["b"]
    assert corpus.duplicate_percent is None
    assert len(read_shard(corpus.shard_paths[0])) == 4
    (tmp_path / "corpus.json").write_text(json.dumps(stored | {"format_version": 4}))
    with pytest.raises(VocabRayError, match="newer vocab-ray"):
        Corpus.open(tmp_path)
