import bz2
import csv
import functools
import gzip
import http.server
import io
import json
import lzma
import tempfile
import threading
from unittest import mock

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from compression import zstd

from vocab_ray import VocabRayError
from vocab_ray.cluster.connection import Cluster
from vocab_ray.data.corpus import write_corpus
from vocab_ray.data.documents import MAX_DOCUMENT_CHARACTERS, read_documents
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.data.sources import find_sources
from vocab_ray.storage.temporary import format_owned_prefix

TEXTS = ['Fièvre, then "rash"; stable.', "Line one\nline two\tend", "NA", "007", "x" * 30_000]


def read_texts(name, **options):
    settings = CorpusSettings(**options)
    return [text for text, _ in read_documents(find_sources(name, settings), settings) if text]


def format_csv(delimiter=",", header=("id", "text"), title_rows=(), line_ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [*title_rows, header, *enumerate(TEXTS), ("", "")]
    )
    return text.getvalue().replace("\n", line_ending)


def build_workbook():
    book, stream = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["About this export"])
    sheet = book.create_sheet("Notes")
    for row in [("Ward notes",), (), ("id", " Text "), *enumerate(TEXTS)]:
        sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def build_parquet():
    stream = io.BytesIO()
    pq.write_table(pa.table({"Text": pa.array([*TEXTS, None]).dictionary_encode()}), stream)
    return stream.getvalue()


JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
FILE_CONTENTS = {
    "plain.csv": format_csv().encode(),
    "excel.CSV": format_csv(";", ("ID", " Text "), [("Export, May",), ()], "\r\n").encode("utf-8-sig"),
    "tabs.tsv": format_csv("\t", ("id", "text", "note")).encode(),
    "odd [1] name.csv.gz": gzip.compress(format_csv().encode()),
    "rows.jsonl": ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "rows.jsonl.zst": zstd.compress(JSONL.encode()),
    "rows.jsonl.bz2": bz2.compress(JSONL.encode()),
    "rows.json.xz": lzma.compress(JSONL.encode()),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "book.xlsx": build_workbook(),
    "table.parquet": build_parquet(),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_reader_reads_every_format(tmp_path, name):
    (tmp_path / name).write_bytes(FILE_CONTENTS[name])
    assert read_texts(tmp_path / name) == TEXTS


def test_reader_keeps_stray_quotes_in_unquoted_tsv(tmp_path):
    texts = ['"No pain" she said', '"Unclosed', "plain", 'a lesion of 2"']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    assert read_texts(tmp_path / "a.tsv") == texts


def test_find_sources_skips_output_directories(tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("a.txt", "run/.vocab-ray.json", "run/b.txt"):
        (tmp_path / name).write_text(name)
    assert read_texts(tmp_path) == read_texts(f"{tmp_path}/*") == read_texts(f"{tmp_path}/**/*.txt") == ["a.txt"]


def test_reader_uses_the_encoding_option(tmp_path):
    (tmp_path / "a.csv").write_bytes(format_csv().encode("cp1252"))
    assert read_texts(tmp_path / "a.csv", encoding="cp1252") == TEXTS


def test_find_sources_expands_directories_and_globs(tmp_path, capsys):
    (tmp_path / "deep").mkdir()
    for number, text in enumerate(TEXTS):
        (tmp_path / "deep" / f"{number}.txt").write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "deep" / "._0.txt").write_bytes(b"\0\xff")
    (tmp_path / "scan.tiff").touch()
    assert (
        read_texts(tmp_path) == read_texts(f"{tmp_path}/**/*.txt") == read_texts([tmp_path, tmp_path / "deep"]) == TEXTS
    )
    assert "1 × .tiff" in capsys.readouterr().err


def test_reader_splits_a_large_file_without_loss(tmp_path):
    text = "one line of a note\n" * 3000 + "no line end " * 60_000
    (tmp_path / "all.txt").write_text(text)
    for unit in (None, "file", "line"):
        parts = read_texts(tmp_path / "all.txt", text_unit=unit)
        assert "".join("".join(parts).split()) == "".join(text.split())
        assert len(parts) > 1
        assert max(map(len, parts)) <= MAX_DOCUMENT_CHARACTERS


def test_reader_reads_a_uri(tmp_path):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    (tmp_path / "table.parquet").write_bytes(build_parquet())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            assert read_texts(f"{root}/rows.jsonl.gz?signature=secret") == read_texts(f"{root}/table.parquet") == TEXTS
            with pytest.raises(VocabRayError, match=r"missing\.csv does not exist"):
                read_texts(f"{root}/missing.csv?signature=secret")
        finally:
            server.shutdown()


def test_reader_loads_a_datasets_name(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "train.jsonl").write_text(JSONL)
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / ".saved")
    assert read_texts(tmp_path / ".saved") == TEXTS
    load, calls = datasets.load_dataset, []

    def load_from_disk(name, config, split):
        calls.append((name, config, split))
        return load(str(tmp_path), split=split, cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_from_disk)
    assert read_texts("clinic/notes", dataset_config="en") == TEXTS
    assert calls == [("clinic/notes", "en", "train")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"id,body\n1,secret\n", r"no column 'text' \(it has id, body\)"),
        ("a.csv", b"id,text\n1,secret, unquoted\n", "row 2, has 3 fields"),
        ("a.csv", b'id,text\n1,"secret\n2,more\n', "unbalanced quotes"),
        ("a.csv", b"text,text\nsecret,b\n", "2 columns named"),
        ("a.csv", b"secret name,diagnosed with secret\nother,asthma\n", "add a header"),
        ("a.csv", b"secret,id\n", r"\(it has id and 1 more\)"),
        ("a.csv", b"id,text\n1,secret 38\xb0C\n", "too little text.*--encoding"),
        ("a.txt", "secret fièvre à 38 °C. ".encode() * 9 + b"caf\xe9 noir", "mixes UTF-8"),
        ("a.txt", "secret fièvre. ".encode() * 9000 + b"caf\xe9 noir", "one encoding throughout"),
        ("a.json", b'[{"text": "a"}, {"text": "secret', "row 2, is not valid JSON"),
        ("a.json", b'[{"text": "secret \\ud83d"}]', "row 1, is not valid JSON"),
        ("a.json", b'{"train": [{"text": "secret"}], "test": [{"text": "b"}]}', "2 lists of records"),
        ("a.json", b'{"secret": {"note": "a"}}', "no column 'text'"),
        ("a.json", b'{"data": [{"body": "secret"}]}', r"no column 'text' \(it has body\)"),
        ("a.json", b'{"text": {"0": "secret"}}', "orient='records'"),
        ("a.json.gz", gzip.compress('[{"text": "secret é"}]'.encode() * 9000, mtime=0)[:-9], "Cannot read"),
        ("a.txt.zst", zstd.compress(b"".join(b"secret %d\n" % n for n in range(50_000)))[:20_000], "Cannot read"),
        ("a.zip", b"secret", "Cannot read"),
        ("a.pdf", b"secret", "Cannot read"),
        ("a.docx", b"secret", "Cannot read"),
        ("a.tsv", b'id\ttext\n1\t"secret\n2\tof 2"\n', "one row or several"),
        ("a.txt", b"secret" + bytes(range(256)), "--encoding"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "secret', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"text": ["secret"]}', "holds list, not text"),
        ("a.parquet", b"secret", "Cannot read"),
        ("a.txt.gz", gzip.compress(b"secret " * 99, mtime=0)[:-9], "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_errors_name_the_file_and_quote_no_text(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(VocabRayError, match=cause) as raised:
        read_texts(tmp_path / name)
    assert name in str(raised.value)
    assert "secret" not in str(raised.value)


def test_corpus_keeps_groups_and_copies_in_one_part(tmp_path):
    notes = [(f"note {note} of {patient}", str(patient)) for patient in range(200) for note in range(5)]
    corpus = write_corpus([*notes, *[(f"copy of {n}x", None) for n in range(200)] * 2], tmp_path)
    training = [text for part in corpus.sample_training_documents(2**30) for text in part["text"].to_pylist()]
    parts = [training, corpus.read_held_out("validation"), corpus.read_held_out("test")]
    group_ids = [{text.split()[-1] for text in part} for part in parts]
    assert all(group_ids)
    assert sum(map(len, group_ids)) == len(set.union(*group_ids)) == 400
    assert len(set().union(*parts)) == 1200
    assert len(training) > 1300


def test_scratch_directory_removes_a_killed_runs_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch("os.getpid", return_value=2**22 + 1):  # above Linux's highest pid
        stale_directory = tmp_path / format_owned_prefix(".vocab-ray-")
    stale_directory.mkdir()
    (stale_directory / "000000.arrow").touch()
    with Cluster(None).create_scratch_directory(tmp_path) as directory:
        assert list(tmp_path.iterdir()) == [directory]
