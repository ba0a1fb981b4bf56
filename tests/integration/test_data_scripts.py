"""The scripts in jobs/ that turn published data sets into tables of pairs."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT
from vocab_ray.data.pairs import read_pairs
from vocab_ray.data.settings import PairSettings

CHOICES = {f"choice{number}": word for number, word in enumerate(["犬", "猫", "鳥", "魚", "馬"])}
PARAGRAPH = {
    "context": "空は青い。",
    "qas": [{"question": "空の色は？", "answers": [{"text": "青"}, {"text": "青い"}]}],
}
JGLUE = {
    "jsquad": ({"data": [{"paragraphs": [PARAGRAPH]}]}, ["空の色は？", "空は青い。", "青"]),
    "jcommonsenseqa": (
        {"question": "飛ぶのは？", "label": 2, **CHOICES},
        ["飛ぶのは？", "犬 / 猫 / 鳥 / 魚 / 馬", "鳥"],
    ),
    "jnli": (
        {"sentence1": "犬だ。", "sentence2": "動物だ。", "label": "entailment"},
        ["動物だ。", "犬だ。", "entailment"],
    ),
    "jsts": ({"sentence1": "犬だ。", "sentence2": "猫だ。", "label": 1.2000001}, ["猫だ。", "犬だ。", "1.2"]),
    "marc": ({"sentence": "良い本。", "label": "positive"}, ["positive / negative", "良い本。", "positive"]),
}


def run_script(name, *arguments):
    return subprocess.run([sys.executable, ROOT / "jobs" / name, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("task", JGLUE)
def test_each_jglue_task_becomes_pairs(task, tmp_path):
    record, expected = JGLUE[task]
    (file := tmp_path / "task.json").write_text(json.dumps(record, ensure_ascii=False) + "\n\n")
    assert run_script("jglue_pairs.py", file, tmp_path / "pairs.parquet").returncode == 0
    (pair,) = read_pairs(tmp_path / "pairs.parquet", PairSettings(), columns := ["query", "source", "summary"])
    assert [pair[name] for name in columns] == expected


def test_folders_pair_by_name_and_a_file_without_a_partner_is_named(tmp_path):
    for name, text in {"texts/a": "First.", "texts/b": "Second.", "short/b": "Two", "short/a_sum": "One"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8-sig")
    arguments = (tmp_path / "texts", tmp_path / "short", out := tmp_path / "pairs.parquet")
    assert run_script("pair_folders.py", *arguments).returncode == 0
    assert read_pairs(out, PairSettings(), ["source", "summary"]) == [
        {"id": "a", "source": "First.", "summary": "One"},
        {"id": "b", "source": "Second.", "summary": "Two"},
    ]
    (tmp_path / "texts" / "lonely.txt").write_text("Third.")
    refused = run_script("pair_folders.py", *arguments)
    assert refused.returncode == 2
    assert "lonely" in refused.stderr
