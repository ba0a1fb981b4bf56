"""The acceptance check: its cases, its rule, and tiny real models before and after damage."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vocab_ray
from vocab_ray.acceptance.cases import Quotation, build_cases
from vocab_ray.acceptance.outputs import compute_checkpoint_outputs, compute_model_outputs, is_exact_value
from vocab_ray.acceptance.prompts import SUMMARY, CaseEncoder
from vocab_ray.acceptance.validation import build_validation_set, encode_validation_set
from vocab_ray.acceptance.verdict import MIN_DOCUMENTS, compare_outputs, compare_scores
from vocab_ray.generation.decoding import DecodingRequest, decode_requests
from vocab_ray.metrics.bits_per_byte import Passage, compute_bits_per_byte, encode_passages
from vocab_ray.model.loading import load_hf_tokenizer, load_model
from vocab_ray.train.model import AdaptedModel
from vocab_ray.vocabulary.edit import VocabularyEdit

NOTE = "On the ward she was first given 12.5 mg/kg of the drug, and on the next morning spironolactone was added to it."


@pytest.fixture(scope="module")
def chat_tokenizer(models):
    return load_hf_tokenizer(models["qwen2"])


@pytest.fixture(scope="module")
def cases(chat_tokenizer, documents, pairs):
    return build_cases(chat_tokenizer, documents, MIN_DOCUMENTS, pairs)


@pytest.fixture(scope="module")
def base_outputs(models, cases):
    return json.loads(json.dumps(compute_checkpoint_outputs(models["qwen2"], cases, is_base=True)))


@pytest.fixture(scope="module")
def phrase_tokenizer(models, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("phrases") / "out"
    vocab_ray.vocab(models["qwen2"], corpus, directory, method="phrases", budget=200, slots="none")
    return load_hf_tokenizer(directory)


def test_lookups_include_numbers_with_units_and_rare_terms(chat_tokenizer):
    (passage,) = build_cases(chat_tokenizer, [NOTE], 5).passages
    assert passage.lookups[:2] == [
        Quotation("ward she was first given", " 12.5 mg/kg"),
        Quotation("and on the next morning", " spironolactone"),
    ]


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*NOTE.split(), "\n", "<|end|>", "患者は", "5%", "{cue}"]), max_size=80).map(" ".join))
def test_every_quotation_is_in_its_passage_and_every_lookup_has_one_answer(chat_tokenizer, text):
    for passage in build_cases(chat_tokenizer, [text], 3).passages:
        assert passage.text in text
        assert all(case.cue + case.target in passage.text for case in [passage.copying, *passage.lookups])
        assert all(passage.text.count(lookup.cue) == 1 for lookup in passage.lookups)


def test_passages_of_one_document_count_as_one_document(chat_tokenizer):
    cases = build_cases(chat_tokenizer, [" ".join([NOTE] * 60), "Too short."], 20)
    assert (len(cases.passages), cases.document_count) == (20, 1)


@pytest.mark.parametrize(
    ("generated", "expected"), [(b" 50 m", True), (b" 50", True), (b" 50. ", True), (b" 500", False), (b" 50.5", False)]
)
def test_value_must_match_whole(generated, expected):
    assert is_exact_value(generated, b" 50") is expected


def test_special_token_in_a_document_stays_text(chat_tokenizer):
    encoder, end_id = CaseEncoder(chat_tokenizer), chat_tokenizer.end_of_turn_id
    encoded = encoder.encode_quotation("a <|end|> b <|end|>", Quotation("a <|end|>", " b <|end|>"))
    assert (encoded.prompt_ids + encoded.answer_ids).count(end_id) == 1  # the template's


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_decoding_with_shared_prefills_equals_stock_generate(models, documents, family):
    tokenizer = load_hf_tokenizer(models[family])
    encoder, passage = CaseEncoder(tokenizer), build_cases(tokenizer, documents, 1).passages[0]
    prompts = [encoder.encode_prompt(passage.text, SUMMARY)]
    prompts += [encoder.encode_quotation(passage.text, lookup).prompt_ids for lookup in passage.lookups]
    model = load_model(models[family])
    generated = [model.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :].tolist() for ids in prompts]
    replies = decode_requests(model, encoder.prompt_encoder, [DecodingRequest(ids, max_tokens=5) for ids in prompts])
    expected = [b"".join(map(encoder.prompt_encoder.get_token_bytes, ids)) for ids in generated]
    assert len(prompts) > 1
    assert [reply.data for reply in replies] == expected


def test_base_passes_against_itself(models, cases, base_outputs):
    metrics = compare_outputs(cases, base_outputs, compute_checkpoint_outputs(models["qwen2"], cases))
    assert (metrics["verdict"], metrics["failed"]) == ("passed", [])
    assert [*metrics["measures"]] == [
        "copying", "lookup", "agreement", "instructions", "turns_ended", "repetition", "pairs",
    ]  # fmt: skip


def test_too_few_documents_are_inconclusive(cases, base_outputs):
    passages = [replace(passage, document_index=index // 2) for index, passage in enumerate(cases.passages)]
    assert compare_outputs(replace(cases, passages=passages), base_outputs, base_outputs)["verdict"] == "inconclusive"


def test_overconfident_model_fails_only_copying(models, chat_tokenizer, cases, base_outputs):
    model = load_model(models["qwen2"])
    model.model.norm.weight *= 8  # scales the logits, which leaves greedy decoding unchanged
    metrics = compare_outputs(cases, base_outputs, compute_model_outputs(model, chat_tokenizer, cases))
    assert (metrics["verdict"], metrics["failed"]) == ("failed", ["copying"])


def test_looping_model_fails_agreement_and_repetition(models, chat_tokenizer, cases, base_outputs):
    model = load_model(models["qwen2"])
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(model.lm_head.weight)), requires_grad=False)
    model.lm_head.bias[chat_tokenizer.token_to_id["Ġthe"]] = 4
    metrics = compare_outputs(cases, base_outputs, compute_model_outputs(model, chat_tokenizer, cases))
    assert metrics["failed"] == ["agreement", "repetition"]


def test_lost_lookups_instructions_and_references_fail(cases, base_outputs):
    correct = {
        "lookups": [[True] * len(passage.lookups) for passage in cases.passages],
        "followed": [True] * 30,
        "ended": [True] * 30,
        "pair_summaries": [pair.reference for pair in cases.pairs],
    }
    metrics = compare_outputs(cases, base_outputs | correct, base_outputs)
    assert metrics["failed"] == ["lookup", "instructions", "turns_ended", "pairs"]
    assert compare_outputs(cases, base_outputs, base_outputs | correct)["verdict"] == "passed"


@pytest.mark.parametrize(
    ("name", "differences", "documents", "expected"),
    [
        ("lookup", [-1.1] * 20, range(20), True),
        ("lookup", [-0.9] * 20, range(20), False),  # within the tolerance
        ("lookup", [-100] + [0] * 19, range(20), False),  # the interval includes zero
        ("lookup", [-100] * 8 + [0] * 12, range(20), True),
        ("lookup", [-100] * 8 + [0] * 12, [0] * 8 + [*range(1, 13)], False),  # every loss is in one document
        ("lookup", [-100] * 20, [0] * 20, False),  # one document gives no interval
        ("repetition", [2.1] * 20, range(20), True),
        ("repetition", [-50] * 20, range(20), False),
    ],
)
def test_measure_fails_beyond_its_tolerance_and_interval(name, differences, documents, expected):
    assert compare_scores(name, [0] * 20, differences, documents)["failed"] is expected


@pytest.mark.parametrize("is_read_only", [True, False])
def test_answers_have_new_tokens_only_if_the_model_writes_them(
    models, chat_tokenizer, phrase_tokenizer, documents, is_read_only
):
    edit = replace(VocabularyEdit.load_or_empty(phrase_tokenizer), is_read_only=is_read_only)
    validation_set = build_validation_set(load_model(models["qwen2"]), chat_tokenizer, documents, 1500)
    base_inputs = encode_validation_set(validation_set, chat_tokenizer)
    inputs = encode_validation_set(validation_set, phrase_tokenizer, edit)
    assert [*map(edit.expand_ids, inputs.documents)] == base_inputs.documents
    assert inputs.byte_count == base_inputs.byte_count
    assert set(edit.ids) & set(inputs.documents[0][: inputs.prompt_lengths[0]])
    for scored in inputs, encode_passages(phrase_tokenizer, [Passage("A", f" {documents[0]}")], edit):
        answers = (ids[length:] for ids, length in zip(scored.documents, scored.prompt_lengths, strict=True))
        assert all(map(set(edit.ids).isdisjoint, answers)) is is_read_only


def test_validation_set_fits_its_budget_and_has_the_base_loss(models, documents):
    model, tokenizer = load_model(models["llama"]), load_hf_tokenizer(models["llama"])
    validation_set = build_validation_set(model, tokenizer, documents, 1500)
    inputs = encode_validation_set(validation_set, tokenizer)
    nats = torch.cat(AdaptedModel(model).compute_token_nll(inputs.documents, inputs.prompt_lengths)).sum().item()
    assert 1000 < sum(map(len, inputs.documents)) <= 1500
    assert {"cue" in case for case in validation_set["cases"]} == {True, False}
    assert compute_bits_per_byte(nats, inputs.byte_count) == pytest.approx(validation_set["base_bits_per_byte"])
    assert build_validation_set(model, tokenizer, ["Too short."], 1500) is None
