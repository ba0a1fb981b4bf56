"""Files as Excel, Word, Windows tools, pandas and Spark save them give the same result as clean ones."""

import gzip
import io
import json
import pickle
import random
import zipfile

import fsspec
import openpyxl
import pandas as pd
import pytest

from tests.data.test_reading import read_texts
from vocab_ray import VocabRayError
from vocab_ray.data import columns, json_records, tables
from vocab_ray.data.documents import read_documents
from vocab_ray.data.pairs import read_pairs
from vocab_ray.data.settings import CorpusSettings, PairSettings, TermSettings
from vocab_ray.data.sources import find_sources
from vocab_ray.data.terms import read_terms
from vocab_ray.storage.files import read_lines

TEXTS = [
    "The patient has had Sjögren syndrome for years, and reports “dry eyes” in the morning.",
    "Her temperature was 38.5 °C on admission, and she was given 5 µg of the drug.",
    "The café-au-lait spots were noted at birth — her mother’s are similar.",
]
FRAME = pd.DataFrame({"text": TEXTS, "summary": ["eyes", "fever", "spots"], "age": [50, float("nan"), 2]})
RECORDS = FRAME.to_dict("records")
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\r\n" for record in RECORDS)


def build_zip(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


WRITERS = {
    "unicode.tsv": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16"),
    "no_bom.csv": lambda path: FRAME.to_csv(path, encoding="utf-16-le"),
    "windows.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="cp1252"),
    "windows.csv.gz": lambda path: FRAME.to_csv(path, encoding="cp1252"),
    "pandas.csv.zip": lambda path: FRAME.to_csv(path),
    "pandas.xlsx": lambda path: FRAME.to_excel(path),
    "pandas.feather": lambda path: FRAME.to_feather(path),
    "ipc_file.arrow": lambda path: FRAME.to_feather(path, chunksize=2),
    "table.json": lambda path: FRAME.to_json(path, orient="table"),
    "nan.jsonl": lambda path: path.write_text(JSON_LINES, "utf-8"),
    "powershell.jsonl": lambda path: path.write_text(JSON_LINES, "utf-16", newline=""),
    "list.jsonl": lambda path: path.write_text(json.dumps(RECORDS)),
    "nan.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2), "utf-16"),
    "wrapped.json": lambda path: path.write_text(json.dumps({"text": "An export", "summary": "", "data": RECORDS})),
    "nested.json": lambda path: path.write_text(json.dumps({"tags": [{"a": 1}], "hits": {"docs": RECORDS}, "n": 3})),
    "parts.zip": lambda path: path.write_bytes(
        build_zip(
            {
                "a\\0.jsonl.gz": gzip.compress(json.dumps(RECORDS[0]).encode()),
                "b.zip": build_zip({"1.parquet": FRAME[1:].to_parquet()}),
                "__MACOSX/a/0.csv": b"\0",
            }
        )
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_corpus_pairs_and_terms_equal_those_of_a_clean_file(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    expected = list(zip(TEXTS, FRAME["summary"], strict=True))
    assert read_texts(path) == TEXTS
    pairs = read_pairs(path, PairSettings(source_column="text"), ["source", "summary"])
    assert [(pair["source"], pair["summary"]) for pair in pairs] == expected
    assert read_terms(path, TermSettings(term_column="text", definition_column="summary")) == expected


def test_each_file_has_its_own_encoding(tmp_path):
    texts = {
        "cp1252": TEXTS[0],
        "utf-8": TEXTS[1],
        "utf-16": TEXTS[2],
        "cp1251": "Пациент поступил с жалобами на головную боль и высокую температуру.",
        "cp932": "患者は頭痛と発熱を訴えて入院した。検査の結果、肺炎と診断された。",
    }
    for index, (encoding, text) in enumerate(texts.items()):
        (tmp_path / f"{index}.txt").write_text(text, encoding)
        assert read_lines(tmp_path / f"{index}.txt") == [text]
    assert read_texts(tmp_path) == list(texts.values())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_decoding_does_not_depend_on_the_offset_of_non_ascii_text(tmp_path, encoding):
    rng = random.Random(0)
    for offset in (4095, 4096, *rng.sample(range(300_000), 4)):
        text = ("No change today. " * 20_000)[:offset] + " ".join(TEXTS * rng.choice([1, 400]))
        (tmp_path / "a.txt").write_text(text, encoding)
        assert read_lines(tmp_path / "a.txt") == [text]


def test_nan_is_an_empty_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": NaN}\n{"text": "a"}\n')
    assert read_texts(tmp_path / "a.jsonl") == ["a"]


def test_a_record_with_a_list_is_not_a_wrapper(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"entities": [{"text": "entity"}], "text": "document"}))
    assert read_texts(tmp_path / "a.json") == ["document"]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.jsonl", '{"text": "%s"}'),
        ("a.json", '[{"text": "%s"}]'),
        ("a.json", '{"data": [{"text": "%s"}]}'),
        ("a.csv", "text\n%s"),
        ("a.tsv", 'text\n"%s"'),
    ],
)
def test_the_size_limit_applies_to_a_row_and_not_to_the_file(tmp_path, monkeypatch, name, template):
    for module in (columns, json_records, tables):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100_000)
    separator = {"a.jsonl": '"}\n{"text": "', "a.json": '"}, {"text": "', "a.csv": "\n", "a.tsv": '"\n"'}[name]
    (tmp_path / name).write_text(template % separator.join(["x" * 1000] * 400))
    assert len(read_texts(tmp_path / name)) == 400
    (tmp_path / name).write_text(template % (("x" * 999 + ("\n" if name == "a.tsv" else " ")) * 400))
    with pytest.raises(VocabRayError, match="longer than the limit of 100,000"):
        read_texts(tmp_path / name)


def test_zip_archive_is_read_like_its_directory(tmp_path):
    members = {f"notes/P{index % 3}/{index}.txt": f"{index} {TEXTS[index % 3]}" for index in range(9)}
    (tmp_path / "notes.zip").write_bytes(build_zip(members))
    zipfile.ZipFile(tmp_path / "notes.zip").extractall(tmp_path)
    settings = CorpusSettings()
    sources = pickle.loads(pickle.dumps(find_sources(tmp_path / "notes.zip", settings)))
    documents = list(read_documents(sources, settings))
    assert documents == list(read_documents(find_sources(tmp_path / "notes", settings), settings))
    assert {group for _, group in documents} == {"p0", "p1", "p2"}
    (tmp_path / "notes.zip").write_bytes(build_zip({"a.txt": "replaced"}))
    assert read_texts(tmp_path / "notes.zip") == ["replaced"]


def test_parquet_partitioned_by_patient_keeps_its_groups(tmp_path):
    pd.concat([FRAME, FRAME]).assign(PatientID=[1, 2, 3, 3, 2, 1]).to_parquet(tmp_path, partition_cols=["PatientID"])
    documents = read_documents(find_sources(tmp_path, CorpusSettings()), CorpusSettings())
    assert [group for _, group in documents] == [f"patientid={number}" for number in (1, 1, 2, 2, 3, 3)]


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["A9"].number_format = "0.0"  # a formatted empty cell
    workbook.save(path)
    return path


def test_workbook_with_another_header_on_a_sheet_is_refused(tmp_path, capsys):
    notes = [["id", "text"], [1, "a"]]
    for rows in ([["id", "note"], [2, "secret"]], [["note"], ["secret " * 20]]):
        with pytest.raises(VocabRayError, match="sheet May, has another header") as raised:
            read_texts(save_workbook(tmp_path / "a.xlsx", April=notes, May=rows))
        assert "secret" not in str(raised.value)
    assert read_texts(save_workbook(tmp_path / "a.xlsx", About=[["Export"], ["Ward 3"]], April=notes)) == ["a"]
    assert "sheet About, is not read" in capsys.readouterr().err


def test_workbook_cells_have_their_displayed_values(tmp_path):
    rows = [["text", "length"], ["one_x000D_\ntwo _xD83D__xDE00_", "=LEN(A2)"], ["#N/A"]]
    sources = find_sources(save_workbook(tmp_path / "a.xlsx", Notes=rows), CorpusSettings())
    assert [text for text, _ in read_documents(sources, CorpusSettings())] == ["one\ntwo 😀", ""]
    with pytest.raises(VocabRayError, match="row 4, has a formula without a stored result"):
        read_texts(save_workbook(tmp_path / "a.xlsx", Notes=[*rows, ["=A2"]]))


def test_word_document_keeps_breaks_tables_insertions_and_footnotes(tmp_path):
    namespace = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    body = """<w:p><w:r><w:t>Sjögren &amp; pH &lt;7</w:t><w:br/><w:t>Dose</w:t><w:tab/></w:r>
        <w:del><w:r><w:delText>50</w:delText></w:r></w:del><w:ins><w:r><w:rPr><w:b/></w:rPr><w:t>5</w:t></w:r></w:ins>
        <w:r><w:footnoteReference w:id="2"/></w:r></w:p><w:p/>
        <w:tbl><w:tr><w:tc><w:p><w:r><w:t>Cell</w:t></w:r></w:p></w:tc></w:tr></w:tbl>"""
    footnote = '<w:footnote w:id="2"><w:p><w:r><w:t>Daily.</w:t></w:r></w:p></w:footnote>'
    parts = {
        "word/document.xml": f"<w:document {namespace}><w:body>{body}</w:body></w:document>",
        "word/footnotes.xml": f"<w:footnotes {namespace}>{footnote}</w:footnotes>",
    }
    (tmp_path / "letter.docx").write_bytes(build_zip(parts))
    assert read_texts(tmp_path) == ["Sjögren & pH <7\nDose\t5[1]\n\nCell\nDaily."]


def test_pdf_text_is_read_and_scans_are_named(tmp_path, capsys):
    import matplotlib
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    for name, pages in {
        "judgment": ["Sjögren v. State\nThe appel-\nlant won.", None, "Costs."],
        "scan": [None],
    }.items():
        with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(tmp_path / f"{name}.pdf") as document:
            for text in pages:
                figure = Figure()
                figure.text(0.1, 0.5, text) if text else figure.figimage([[0, 1], [1, 0]])
                document.savefig(figure)
    assert read_texts(tmp_path) == ["Sjögren v. State\nThe appellant won.\nCosts."]
    messages = capsys.readouterr().err
    assert "scan.pdf has no text" in messages
    assert "judgment.pdf has 1 scanned" in messages
    FRAME.to_csv(tmp_path / "pairs.csv")
    assert len(read_pairs(tmp_path, PairSettings(source_column="text"), ["source"])) == 3


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_hidden_and_uncommitted_files_are_skipped(tmp_path, prefix):
    names = ["_notes.txt", ".ipynb_checkpoints/a.txt", "_temporary/0/a.txt", "run/.vocab-ray.json", "run/b.txt"]
    for name in names:
        fsspec.filesystem("file", auto_mkdir=True).write_text(str(tmp_path / ".root" / name), name)
    assert read_texts(f"{prefix}{tmp_path}/.root") == read_texts(f"{prefix}{tmp_path}/.root/**/[_a]*.txt") == names[:1]


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_saved_dataset_gives_one_split(tmp_path, prefix):
    import datasets

    splits = {"train": TEXTS[:2], "test": TEXTS[2:]}
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": splits[name]}) for name in splits})
    dataset.save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda _: {"text": "cached"})
    assert read_texts(f"{prefix}{tmp_path}") == read_texts(f"{prefix}{tmp_path}/train") == splits["train"]
    assert read_texts(f"{prefix}{tmp_path}", dataset_split="test") == splits["test"]
    with pytest.raises(VocabRayError, match="has no split 'dev'"):
        read_texts(f"{prefix}{tmp_path}", dataset_split="dev")
