"""Ratings by a model and by people."""

import json
import os

import openpyxl
import pytest

import vocab_ray
from tests.support.endpoint import serve_mock_endpoint
from vocab_ray import VocabRayError
from vocab_ray.summarization.judging import JUDGED_CRITERIA


@pytest.fixture
def systems(pairs, write_table):
    good = write_table(
        [pair | {"prediction": f"=GOOD({index})"} for index, pair in enumerate(pairs[:6])], "first_model.jsonl"
    )
    return [good, write_table([pair | {"prediction": "bad </summary>"} for pair in pairs[:6]], "second_model.jsonl")]


def test_judge_counts_failed_ratings_and_excludes_them(systems, pairs, tmp_path):
    def generate_answer(prompt):
        assert prompt.count("</summary>") == 1
        if "faithfulness" in prompt:
            return 400 if pairs[0]["source"] in prompt else "On a scale of 1 to 5, unsure." if "bad" in prompt else "7"
        return '{"answer": "5"}' if "GOOD" in prompt else " 2\n"

    with serve_mock_endpoint(generate_answer) as (url, requests):
        result = vocab_ray.judge("judge", systems, endpoint=url, out=tmp_path / "rows.jsonl")["systems"]
    good, bad = result["first_model"], result["second_model"]
    assert [good[criterion] for criterion in JUDGED_CRITERIA] == [5, 5, None]
    assert [bad[criterion] for criterion in JUDGED_CRITERIA] == [2, 2, None]
    assert good["failed"] == bad["failed"] == 6
    assert bad["counts"]["coherence"] == [0, 6, 0, 0, 0]
    assert bad["versus_first"]["relevance"]["difference"] == -3
    assert requests[0]["response_format"]["json_schema"]["schema"]["properties"]["answer"]["enum"] == list("12345")
    assert json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])["faithfulness"] is None


def test_local_judge_returns_valid_ratings_and_rejects_long_documents(pairs, write_table):
    rows = [pairs[0] | {"prediction": pairs[0]["summary"]}, {"id": "long", "source": "word " * 400, "prediction": "a"}]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with pytest.raises(VocabRayError, match=r"1 of 2 documents.* context of 300 tokens"):
        vocab_ray.judge(model, write_table(rows), context=300)
    result = vocab_ray.judge(model, write_table(rows[:1]), context=300)
    assert (result["rated"], result["failed"]) == (3, 0)
    assert all(1 <= result[criterion] <= 5 for criterion in JUDGED_CRITERIA)


def test_ratings_maps_blinded_sheet_to_systems(systems, tmp_path):
    sheet_result = vocab_ray.sheet(systems, tmp_path / "sheet.xlsx", documents=4)
    assert [os.stat(sheet_result[name]).st_mode & 0o777 for name in ("out", "key")] == [0o600, 0o600]
    for rater, high_rating in ("one", 5), ("two", "4"):
        workbook = openpyxl.load_workbook(sheet_result["out"])
        cells = [cell for worksheet in workbook for row in worksheet.iter_rows() for cell in row if cell.value]
        assert all(cell.data_type == "s" and "_model" not in cell.value for cell in cells)
        for _, _, summary, *scores in workbook.worksheets[0].iter_rows(min_row=2):
            for cell in scores[:3]:
                cell.value = high_rating if "GOOD" in summary.value else 1
        workbook.save(tmp_path / f"{rater}.xlsx")
    result = vocab_ray.ratings([tmp_path / "one.xlsx", tmp_path / "two.xlsx"], sheet_result["key"])["systems"]
    assert (result["first_model"]["fluency"], result["second_model"]["relevance"]) == (4.5, 1)
    assert result["first_model"]["faithfulness"] is None
    assert result["first_model"]["failed"] == 8

    workbook.worksheets[0]["D3"] = 6
    workbook.save(tmp_path / "two.xlsx")
    with pytest.raises(VocabRayError, match="row 3: fluency"):
        vocab_ray.ratings(tmp_path / "two.xlsx", sheet_result["key"])
    with pytest.raises(VocabRayError, match="is not in"):
        vocab_ray.ratings(tmp_path / "one.xlsx", vocab_ray.sheet(systems, tmp_path / "other.xlsx")["key"])


def test_sheet_splits_long_document_across_cells(write_table, tmp_path):
    source = "The appeal is allowed. " * 2000 + "End\x0b."
    sheet_result = vocab_ray.sheet(write_table([{"source": source, "prediction": ""}]), tmp_path / "sheet.xlsx")
    header, row = openpyxl.load_workbook(sheet_result["out"]).worksheets[0].values
    assert "".join(row[1 : header.index("summary")]) == source.replace("\x0b", " ")
