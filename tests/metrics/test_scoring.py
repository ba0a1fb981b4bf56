"""The metrics against the packages that define them, and `score`."""

import json
import subprocess
import sys
from random import Random

import bert_score
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer as Reference

import vocab_ray
from vocab_ray import VocabRayError
from vocab_ray.metrics.bertscore import BertScorer
from vocab_ray.metrics.novelty import compute_novel_word_percent, compute_unsupported_number_percent
from vocab_ray.metrics.registry import METRICS, MetricSpec
from vocab_ray.metrics.rouge import RougeScorer
from vocab_ray.metrics.significance import compute_paired_difference
from vocab_ray.storage.model_files import find_encoder

SAMPLE = "dying dies died caresses ponies was TNF-α 5μg β-blocker déjà İs 3.5 mg/dL it's the relational 10² ± — \n"
WORDS = SAMPLE.split(" ")
latin_text = st.lists(st.sampled_from(WORDS) | st.text(st.characters(max_codepoint=0x24F), max_size=6)).map(" ".join)


@given(latin_text, latin_text)
def test_rouge_l_matches_rouge_score(prediction, reference):
    expected = Reference(["rougeL"], use_stemmer=True).score(reference, prediction)["rougeL"].fmeasure
    assert RougeScorer()([prediction], [reference]) == pytest.approx([100 * expected])


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("Пациент поступил с кашлем", "пациент поступил с лихорадкой", 75),
        ("患者は発熱", "患者は咳嗽", 60),
        ("ο ασθενής έχει πυρετό", "ο ασθενής έχει βήχα", 75),
        ("रोगी को बुखार है", "रोगी को खांसी है", 75),
        ("COVID-19 患者", "covid 19 患者", 100),
    ],
)
def test_rouge_l_scores_non_latin_scripts(prediction, reference, expected):
    assert RougeScorer()([prediction], [reference]) == pytest.approx([expected])


@pytest.mark.parametrize("name", ["tiny", "sentence-transformers/all-MiniLM-L6-v2"])
def test_bertscore_matches_bert_score(name, encoder, pairs):
    files = find_encoder(encoder if name == "tiny" else name)
    predictions, references = [pair["source"][:80] for pair in pairs[:20]], [pair["summary"] for pair in pairs[:20]]
    expected = bert_score.score(predictions, references, model_type=str(files.directory), num_layers=3)[2]
    assert BertScorer(files, 3)(predictions, references) == pytest.approx((100 * expected).tolist(), abs=1e-3)


def test_bertscore_covers_text_beyond_the_context(encoder, documents, monkeypatch):
    long_text = " ".join(documents[:3])
    same, other_end, empty = BertScorer(find_encoder(encoder), 3)(
        [long_text, long_text[:-300] + "z q " * 75, ""], [long_text] * 3
    )
    assert same == pytest.approx(100)
    assert other_end < 99
    assert empty == 0
    monkeypatch.setattr("vocab_ray.metrics.bertscore._MAX_SIMILARITY_ELEMENTS", 5000)
    assert BertScorer(find_encoder(encoder), 3)([long_text[:-300] + "z q " * 75], [long_text]) == pytest.approx(
        [other_end]
    )


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ("She took 1000 mg for 3 days, then 0.5 mg.", 0),
        ("She took 100 mg for 3 days.", 50),
        ("She took 5 mg.", 100),
        ("1. Stop the drug.\n2) Rest.", 0),
        ("A fine of 150000.", 0),
    ],
)
def test_unsupported_numbers_are_compared_by_value(summary, expected):
    assert (
        compute_unsupported_number_percent(summary, "Three days of 1,000 mg, then .50 mg. Fined Rs. 1,50,000.")
        == expected
    )


def test_novel_words_ignore_case_and_punctuation():
    assert compute_novel_word_percent("FEVER, and cough!", "She had a fever and a rash.") == pytest.approx(100 / 3)


def test_paired_difference_has_the_nominal_false_positive_rate():
    rng = Random(0)
    base = [rng.gauss(30, 10) for _ in range(60)]

    def is_significant(gain):
        return compute_paired_difference([value + rng.gauss(gain, 1) for value in base], base)["is_clear"]

    assert sum(is_significant(0) for _ in range(40)) <= 5
    assert all(is_significant(1) for _ in range(10))


def test_score_matches_systems_by_id_and_compares_with_the_first(pairs, write_table, encoder, models, tmp_path):
    weak = write_table(
        [pair | {"prediction": "" if index else "Unknown 99."} for index, pair in enumerate(pairs)], "weak.jsonl"
    )
    exact = write_table([pair | {"prediction": pair["summary"]} for pair in pairs[::-1]], "exact.jsonl")
    systems = vocab_ray.score([weak, exact], encoder=encoder, model=models["gpt2"], out=tmp_path / "rows.jsonl")[
        "systems"
    ]
    assert systems["weak"]["empty"] == len(pairs) - 1
    assert systems["weak"]["rouge_l"] == 0
    assert systems["weak"]["unsupported_numbers"] == pytest.approx(100 / len(pairs))
    assert systems["exact"]["bertscore"] == pytest.approx(100)
    assert systems["exact"]["fragment_score"] > 1.5
    assert systems["exact"]["versus_first"]["rouge_l"] == {
        "difference": 100,
        "interval": [100, 100],
        "is_clear": True,
        "wilcoxon_p": pytest.approx(0),
    }
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 2 * len(pairs)
    with pytest.raises(VocabRayError, match="different ids or documents"):
        vocab_ray.score([weak, write_table([pair | {"prediction": "a"} for pair in pairs[1:]])], metrics="rouge_l")


def test_score_command_computes_rouge_without_importing_torch(write_table):
    path = write_table([{"summary": "The cats ran.", "prediction": "the cat"}])
    command = [sys.executable, "-X", "importtime", "-m", "vocab_ray", "score", "--predictions", path, "--json"]
    process = subprocess.run([*command, "--metrics", "rouge_l"], capture_output=True, text=True)
    assert json.loads(process.stdout)["rouge_l"] == 80
    assert " torch\n" not in process.stderr


@pytest.mark.parametrize(
    ("metrics", "message"),
    [("rouge", "--metrics cannot be"), ("novel_words", "no column 'source'"), ("oov", "--model")],
)
def test_score_rejects_an_unavailable_metric(write_table, metrics, message):
    with pytest.raises(VocabRayError, match=message):
        vocab_ray.score(write_table([{"summary": "a", "prediction": "a"}]), metrics=metrics)


def test_score_computes_a_newly_registered_metric(write_table, monkeypatch):
    def count_extra_characters(predictions, sources):
        return [len(prediction) - len(source) for prediction, source in zip(predictions, sources, strict=True)]

    monkeypatch.setitem(METRICS, "extra", MetricSpec(lambda _: count_extra_characters, "source", is_default=True))
    assert vocab_ray.score(write_table([{"source": "a", "prediction": "abc"}]))["extra"] == 2


def test_score_formats_code_without_running_it(write_table, tmp_path):
    rows = [("x=f( 'a' )", 'x = f("a")'), ("x = f('a b')", "x = f('a  b')"), ("if (", "if ("), ("", "# a remark")]
    rows.append((f"open({str(tmp_path / 'ran')!r}, 'w')", "pass"))
    table = write_table([{"prediction": prediction, "summary": summary} for prediction, summary in rows])
    result = vocab_ray.score(table, task="code")
    assert result["exact_match"] == 40
    assert 40 <= result["bleu"] < 70
    assert not (tmp_path / "ran").exists()


def test_score_correlations_and_wilcoxon_match_scipy(write_table):
    from scipy import stats

    truth, first, second = [1, 2, 3, 4, 5, 2], [1.5, 2, 2, 5, 4, 2], [1, 2, 3, 4, 5, 1]
    tables = [
        write_table(
            [{"prediction": str(a), "summary": str(b)} for a, b in zip(predictions, truth, strict=True)],
            f"{index}.jsonl",
        )
        for index, predictions in enumerate([first, second])
    ]
    first_result, second_result = vocab_ray.score(tables, metrics="pearson,spearman,exact_match,character_f1")[
        "systems"
    ].values()
    assert first_result["pearson"] == pytest.approx(100 * stats.pearsonr(first, truth)[0])
    assert first_result["spearman"] == pytest.approx(100 * stats.spearmanr(first, truth)[0])
    assert second_result["versus_first"]["exact_match"]["wilcoxon_p"] == stats.wilcoxon([1, 0, 1, 1, 1, -1]).pvalue
