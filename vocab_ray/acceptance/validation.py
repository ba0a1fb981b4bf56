"""The check's cases in teacher-forced form, which a trainer can score at every evaluation to select a checkpoint."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NotRequired, TypedDict

from vocab_ray.acceptance.cases import Quotation, build_cases, get_passage_tokens
from vocab_ray.acceptance.outputs import build_summary_request, compute_answer_nats
from vocab_ray.acceptance.prompts import CaseEncoder, EncodedAnswer, build_scoring_inputs
from vocab_ray.generation.decoding import decode_requests
from vocab_ray.metrics.bits_per_byte import ScoringInputs, compute_bits_per_byte
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# Each passage gives one case, since scoring shares no prefill. A lookup scores few tokens, so it is the rarest.
_CASE_KINDS = ("copying", "summary", "lookup", "copying", "summary")


class ValidationCase(TypedDict):
    text: str
    answer: str
    cue: NotRequired[str]  # of a quotation
    has_ended: NotRequired[bool]  # of a summary


class ValidationSet(TypedDict):
    cases: list[ValidationCase]
    base_bits_per_byte: float


def build_validation_set(
    base_model: Any, base: ModelTokenizer, documents: Sequence[str], token_count: int
) -> ValidationSet | None:
    """Return cases of at most `token_count` base tokens, but at least one, or None if `documents` are too short."""
    encoder = CaseEncoder(base)
    cases: list[ValidationCase] = []
    answers: list[EncodedAnswer] = []
    for case in _build_validation_cases(base_model, base, encoder, documents, token_count):
        answer = _encode_case(encoder, case)
        token_count -= len(answer.prompt_ids) + len(answer.answer_ids)
        if cases and token_count < 0:
            break
        cases.append(case)
        answers.append(answer)
    if not cases:
        return None
    nats, byte_count = sum(compute_answer_nats(base_model, answers)), sum(answer.byte_count for answer in answers)
    return {"cases": cases, "base_bits_per_byte": compute_bits_per_byte(nats, byte_count)}


def encode_validation_set(
    validation_set: ValidationSet, tokenizer: ModelTokenizer, edit: VocabularyEdit | None = None
) -> ScoringInputs:
    encoder = CaseEncoder(tokenizer, edit)
    return build_scoring_inputs([_encode_case(encoder, case) for case in validation_set["cases"]])


def _build_validation_cases(
    base_model: Any, base: ModelTokenizer, encoder: CaseEncoder, documents: Sequence[str], token_count: int
) -> list[ValidationCase]:
    # The instruction and the answer add about half of a passage's length.
    source = build_cases(base, documents, max(round(token_count / (1.5 * get_passage_tokens(base))), 1))
    passages = list(zip(source.passages, cycle(_CASE_KINDS)))
    requests = [
        build_summary_request(encoder, passage.text, source.max_summary_bytes)
        for passage, kind in passages
        if kind == "summary"
    ]
    replies = iter(decode_requests(base_model, encoder.prompt_encoder, requests))
    cases: list[ValidationCase] = []
    for passage, kind in passages:
        if kind == "summary" and (reply := next(replies)).text.strip():
            # A summary that reached the limit may end inside a word, which the base would tokenize differently.
            summary = reply.text.strip() if reply.has_ended else reply.text.strip().rsplit(maxsplit=1)[0]
            cases.append({"text": passage.text, "answer": summary, "has_ended": reply.has_ended})
        else:
            quotation = passage.lookups[0] if kind == "lookup" and passage.lookups else passage.copying
            cases.append({"text": passage.text, "answer": quotation.target, "cue": quotation.cue})
    return cases


def _encode_case(encoder: CaseEncoder, case: ValidationCase) -> EncodedAnswer:
    if "cue" in case:
        return encoder.encode_quotation(case["text"], Quotation(case["cue"], case["answer"]))
    return encoder.encode_summary(case["text"], case["answer"], has_ended=case["has_ended"])
