"""Running one model on the cases of the acceptance check."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from vocab_ray.acceptance.cases import VALUE_CONTINUATION, AcceptanceCases
from vocab_ray.acceptance.prompts import (
    REWORDED_SUMMARY,
    SUMMARY,
    CaseEncoder,
    EncodedAnswer,
    Instruction,
    build_scoring_inputs,
)
from vocab_ray.generation.decoding import DecodingRequest, decode_requests
from vocab_ray.metrics.instructions import INSTRUCTION_CASES, MAX_REPLY_TOKENS, match_instruction_replies
from vocab_ray.model.loading import load_hf_tokenizer, load_model_on_device
from vocab_ray.train.model import AdaptedModel
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_LOOKAHEAD_BYTES = 2  # enough for VALUE_CONTINUATION to match


class ModelOutputs(TypedDict):
    """One model's results as JSON. The summaries derive from the user's text, so they belong only in `stages/`."""

    # For each passage.
    copying_nats: list[float]
    lookups: list[list[bool]]
    summaries: list[str]
    control_summaries: list[str]  # under the reworded instruction; only the base has them
    # For each pair.
    pair_summaries: list[str]
    # For each of INSTRUCTION_CASES; only a chat model has them.
    followed: list[bool]
    ended: list[bool]


def compute_model_outputs(
    model: Any,
    tokenizer: ModelTokenizer,
    cases: AcceptanceCases,
    edit: VocabularyEdit | None = None,
    *,
    is_base: bool = False,
) -> ModelOutputs:
    """Run `model` on `cases`. This replaces its attention implementation."""
    encoder = CaseEncoder(tokenizer, edit)
    instructions = [SUMMARY, REWORDED_SUMMARY] if is_base else [SUMMARY]
    requests, expected_values = [], []
    for passage in cases.passages:
        lookups = [encoder.encode_quotation(passage.text, lookup) for lookup in passage.lookups]
        values = [b"".join(map(encoder.prompt_encoder.get_token_bytes, lookup.answer_ids)) for lookup in lookups]
        expected_values.append(values)
        requests += [build_summary_request(encoder, passage.text, cases.max_summary_bytes, i) for i in instructions]
        # Decoded and not teacher-forced, because a model that writes new tokens can spell a value in several ways.
        requests += [
            DecodingRequest(lookup.prompt_ids, len(value) + _LOOKAHEAD_BYTES)
            for lookup, value in zip(lookups, values, strict=True)
        ]
    requests += [build_summary_request(encoder, pair.source, cases.max_pair_summary_bytes) for pair in cases.pairs]
    replies = iter(decode_requests(model, encoder.prompt_encoder, requests))

    summaries, control_summaries, lookup_results = [], [], []
    for values in expected_values:
        summaries.append(next(replies).text.strip())
        if is_base:
            control_summaries.append(next(replies).text.strip())
        lookup_results.append([is_exact_value(next(replies).data, value) for value in values])
    followed, ended = _run_instructions(model, encoder) if encoder.is_chat else ([], [])
    quotations = [encoder.encode_quotation(passage.text, passage.copying) for passage in cases.passages]
    return {
        "copying_nats": compute_answer_nats(model, quotations),
        "lookups": lookup_results,
        "summaries": summaries,
        "control_summaries": control_summaries,
        "pair_summaries": [reply.text.strip() for reply in replies],
        "followed": followed,
        "ended": ended,
    }


def compute_checkpoint_outputs(directory: Path, cases: AcceptanceCases, *, is_base: bool = False) -> ModelOutputs:
    """Run the model in `directory` on `cases`, with its own tokenizer and edit, on the default device."""
    tokenizer = load_hf_tokenizer(directory)
    edit = VocabularyEdit.load_or_empty(tokenizer)
    return compute_model_outputs(load_model_on_device(directory), tokenizer, cases, edit, is_base=is_base)


def build_summary_request(
    encoder: CaseEncoder, text: str, max_bytes: int, instruction: Instruction = SUMMARY
) -> DecodingRequest:
    stop = None if encoder.is_chat else b"\n\n"
    return DecodingRequest(encoder.encode_prompt(text, instruction), max_bytes, stop=stop)


def is_exact_value(generated: bytes, expected: bytes) -> bool:
    remainder = generated[len(expected) :].decode(errors="ignore")
    return generated.startswith(expected) and not VALUE_CONTINUATION.match(remainder)


def compute_answer_nats(model: Any, answers: Sequence[EncodedAnswer]) -> list[float]:
    if not answers:
        return []
    inputs = build_scoring_inputs(answers)
    token_losses = AdaptedModel(model).compute_token_nll(inputs.documents, inputs.prompt_lengths)
    return [float(losses.sum()) for losses in token_losses]


def _run_instructions(model: Any, encoder: CaseEncoder) -> tuple[list[bool], list[bool]]:
    prompts = [encoder.encode_message(instruction) for instruction, _ in INSTRUCTION_CASES]
    requests = [DecodingRequest(prompt, max_tokens=MAX_REPLY_TOKENS) for prompt in prompts]
    replies = decode_requests(model, encoder.prompt_encoder, requests)
    return match_instruction_replies([reply.text for reply in replies]), [reply.has_ended for reply in replies]
