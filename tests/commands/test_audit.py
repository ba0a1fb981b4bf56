import json
import math
import shlex
import shutil
from statistics import mean

import pytest
from transformers import AutoConfig, AutoTokenizer

import vocab_ray
from tests.support.tiny_models import FAMILIES
from vocab_ray.cli.formatting import format_audit_result
from vocab_ray.cli.main import run_cli
from vocab_ray.pipeline.recommendation import select_verdict
from vocab_ray.pipeline.serving_cost import ServingCostModel


@pytest.mark.parametrize("family", FAMILIES)
def test_audit_metrics_match_auto_tokenizer(models, documents, write_corpus, family):
    texts = [" ".join(text.split()) for text in documents[:200]]
    result = vocab_ray.audit(models[family], write_corpus(texts))
    tokenizer = AutoTokenizer.from_pretrained(models[family])
    lengths = [len(tokenizer.tokenize(text)) for text in texts]
    assert result["tokens"] == sum(lengths)
    assert result["tokens_per_word"] == pytest.approx(
        mean(length / len(text.split()) for length, text in zip(lengths, texts, strict=True))
    )
    words = [word if index == 0 else " " + word for text in texts for index, word in enumerate(text.split())]
    is_split = [len(tokenizer.tokenize(word)) > 1 for word in words]
    assert result["oov_words_percent"] == pytest.approx(100 * mean(is_split))
    worst = result["worst_words"][0]
    assert worst["count"] == sum(word.strip() == worst["word"] for word in words)
    assert len(worst["pieces"]) > 1


def test_audit_projections_match_vocab(models, corpus, tmp_path):
    savings = vocab_ray.audit(models["llama"], corpus, plot=tmp_path / "plot.png")["savings"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert list(savings) == ["words", "phrases", "paper", "paper-unfiltered"]
    for method, points in savings.items():
        vocab_result = vocab_ray.vocab(
            models["llama"], corpus, tmp_path / method, method=method, budget=500, weights=False
        )
        point = next(point for point in points if point["budget"] == 500)
        assert point["rows"] == vocab_result["rows"]
        assert point["tokens_saved_percent"] == pytest.approx(vocab_result["tokens_saved_percent"], abs=0.7)


def test_audit_measures_one_document_without_projection(models, write_corpus):
    result = vocab_ray.audit(models["gpt2"], write_corpus(["Osteoporosis of the hip"]))
    assert (result["words"], result["savings"]) == (4, {})
    assert "too few" in result["notes"][0]


def test_audit_omits_rare_name_from_worst_words(models, documents, write_corpus):
    result = vocab_ray.audit(models["gpt2"], write_corpus([*documents[:50], "Zwyqxjovich " * 999]))
    assert result["worst_words"]
    assert "Zwyqxjovich" not in str(result)


def test_audit_recommends_a_command_that_adapt_resolves_to_the_same_run(models, documents, write_table, capsys):
    corpus = write_table([{"note text": text} for text in documents])
    flags = [f"--model={models['llama']}", f"--corpus={corpus}", "--text-column=note text", "--join-capitalised"]
    assert run_cli(["audit", *flags, "--output-tokens=1"]) == 0
    *_, verdict, last_line = capsys.readouterr().out.splitlines()
    assert "WORTH IT" in verdict
    arguments = shlex.split(last_line.partition(": vocab-ray ")[2])
    assert arguments[-3:] == ["--join-capitalised", "--text-column", "note text"]
    index = arguments.index("--budget")
    budget = int(arguments[index + 1])
    assert run_cli([*arguments[:index], *arguments[index + 2 :], "--dry-run", "--json"]) == 0
    assert 0 < budget <= json.loads(capsys.readouterr().out)["budget"]


@pytest.fixture(scope="module")
def large_model(models, tmp_path_factory):
    """The tiny tokenizer with Llama 3.1 8B's layers and no weights."""
    directory = shutil.copytree(
        models["llama"], tmp_path_factory.mktemp("large") / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | shape))
    return directory


def test_audit_forecast_is_consistent_and_its_report_quotes_text_only_on_request(
    large_model, documents, write_corpus, tmp_path
):
    sentence = "The <script> abnormality of the bone is a type of abnormality of the skeletal system"
    corpus = write_corpus([f"{sentence}.\n{text}" for text in documents])
    result = vocab_ray.audit(large_model, corpus, output_tokens=8, report=tmp_path / "audit.html")
    recommendation = result["recommendation"]
    assert (recommendation["verdict"], recommendation["device"]) == ("worthwhile", "cuda")
    (point,) = (point for point in result["savings"]["phrases"] if point["budget"] == recommendation["budget"])
    base, adapted = recommendation["speed"]["base"], recommendation["speed"]["adapted"]
    length_ratio = 1 - point["tokens_saved_percent"] / 100
    assert adapted["prefill_seconds"] == pytest.approx(length_ratio * base["prefill_seconds"], rel=0.02)
    assert adapted["decode_seconds"] > 1.1 * length_ratio * base["decode_seconds"]  # only the KV cache shrinks
    assert (
        1
        < recommendation["speedup"]
        < 1 / length_ratio
        == pytest.approx(1 + recommendation["context_gain_percent"] / 100)
    )
    saved_seconds = 1 / base["documents_per_second"] - 1 / adapted["documents_per_second"]
    assert recommendation["payback_documents"] == math.ceil(recommendation["training_seconds"] / saved_seconds)
    page = (tmp_path / "audit.html").read_text()
    assert "is WORTH IT" in page and "<svg" in page and '<bdi class="new">' in page and "&lt;" not in page

    options = {"report": tmp_path / "audit.html", "quote_examples": True, "expected_documents": 10}
    assert (
        vocab_ray.audit(large_model, corpus, output_tokens=8, **options)["recommendation"]["verdict"] == "late_payback"
    )
    page = (tmp_path / "audit.html").read_text()
    assert "NOT WORTH IT" in page and "&lt;" in page and "<script" not in page


def test_a_larger_output_layer_slows_decoding_and_a_sliding_window_limits_attention(large_model):
    def forecast_speed(length, added_rows=0, **overrides):
        fields = json.loads((large_model / "config.json").read_text()) | {"sliding_window": None} | overrides
        config = AutoConfig.for_model(**fields | {"model_type": "mistral"})
        return ServingCostModel(config, "cuda", "bfloat16", 16, length).forecast_speed([length], 100, added_rows)

    base = forecast_speed(4000)
    assert forecast_speed(4000, 100_000)["decode_seconds"] > base["decode_seconds"]
    assert forecast_speed(4000, sliding_window=256)["decode_seconds"] < 0.8 * base["decode_seconds"]
    assert forecast_speed(8000, max_position_embeddings=4100)["decode_seconds"] == 2 * base["decode_seconds"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "worthwhile"),
        ({"train_tokens": 5000}, "small_corpus"),
        ({"tokens_saved_percent": 2}, "small_saving"),
        ({"speedup": 0.98, "payback_documents": None}, "small_speedup"),
        ({"payback_documents": 1001}, "late_payback"),
        ({"speedup": 1, "in_context_percent": {"base": 50, "adapted": 80}}, "worthwhile"),
    ],
)
def test_select_verdict(changes, expected):
    recommendation = {"train_tokens": 10**6, "budget": 1000, "tokens_saved_percent": 20, "speedup": 1.2}
    recommendation |= {"payback_documents": 1000, "in_context_percent": {"base": 100, "adapted": 100}}
    assert select_verdict(recommendation | changes, 1000) == expected


def test_audit_rejects_a_corpus_that_yields_no_token(large_model, documents, write_corpus, tmp_path):
    result = vocab_ray.audit(large_model, write_corpus(documents[:40]), min_documents=100, report=tmp_path / "a.html")
    assert (result["recommendation"]["budget"], result["recommendation"]["command"]) == (0, None)
    assert format_audit_result(result).splitlines()[-1].startswith("Adaptation is NOT WORTH IT")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"report": "audit.txt"}, "must be a .html file"), ({"report": "a.html", "compare": True}, "in a comparison")],
)
def test_audit_rejects_an_unusable_report(models, corpus, options, message):
    with pytest.raises(vocab_ray.VocabRayError, match=message):
        vocab_ray.audit(models["gpt2"], corpus, **options)


def test_audit_of_a_tokenizer_without_a_configuration_has_savings_and_no_verdict(
    models, documents, write_corpus, tmp_path
):
    directory = shutil.copytree(models["llama"], tmp_path / "tokenizer", ignore=shutil.ignore_patterns("config.json"))
    result = vocab_ray.audit(directory, write_corpus(documents[:60]), report=tmp_path / "audit.html")
    assert result["savings"]["words"]
    assert result["recommendation"] is None
    assert "There is no verdict" in (tmp_path / "audit.html").read_text()
