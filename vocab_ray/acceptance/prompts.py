"""The prompts of the acceptance check, as one model's token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from vocab_ray.acceptance.cases import Quotation, get_context_length
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.metrics.bits_per_byte import ScoringInputs
from vocab_ray.summarization.prompts import make_control_token_escaper
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer


@dataclass(frozen=True)
class Instruction:
    """What follows the passage. The passage comes first, so that its prompts share a prefill."""

    chat: str
    plain: str  # for a model without a chat template


SUMMARY = Instruction("Summarize the text above.", "Summary of the text above:")
REWORDED_SUMMARY = Instruction("Write a summary of this text.", "A summary of this text:")
_QUOTATION = Instruction(
    'Quote the text above exactly, starting at "{cue}".', 'An exact quotation of the text above, starting at "{cue}":'
)


@dataclass(frozen=True)
class EncodedAnswer:
    prompt_ids: list[int]
    answer_ids: list[int]
    byte_count: int  # of the answer's text; the same for every vocabulary


def build_scoring_inputs(answers: Sequence[EncodedAnswer]) -> ScoringInputs:
    return ScoringInputs(
        [answer.prompt_ids + answer.answer_ids for answer in answers],
        [len(answer.prompt_ids) for answer in answers],
        sum(answer.byte_count for answer in answers),
    )


class CaseEncoder:
    """Encodes prompts with `tokenizer`, and answers with the ids that the model generates under `edit`."""

    def __init__(self, tokenizer: ModelTokenizer, edit: VocabularyEdit | None = None) -> None:
        # Explicit, because a fine-tuned base stores a prompt format that its export lacks.
        self.prompt_encoder = PromptEncoder(tokenizer.files, tokenizer.is_chat, get_context_length(tokenizer))
        self.is_chat = self.prompt_encoder.is_chat
        self._tokenizer, self._edit = tokenizer, edit
        self._escape_control_tokens = make_control_token_escaper([self.prompt_encoder])

    def encode_message(self, message: str) -> list[int]:
        message = self._escape_control_tokens(message)
        ids = self.prompt_encoder.encode([{"role": "user", "content": message}] if self.is_chat else message)
        return ids[-(self.prompt_encoder.context_length * 3 // 4) :]  # only a very short context truncates

    def encode_prompt(self, text: str, instruction: Instruction, cue: str = "") -> list[int]:
        template = instruction.chat if self.is_chat else instruction.plain
        return self.encode_message(f"{text}\n\n{template.format(cue=cue)}")

    def encode_summary(self, text: str, summary: str, *, has_ended: bool) -> EncodedAnswer:
        end_ids = [end_id] if has_ended and (end_id := self._tokenizer.end_of_turn_id) is not None else []
        return self._fit_context(self.encode_prompt(text, SUMMARY), self._encode_answer(summary) + end_ids, summary)

    def encode_quotation(self, text: str, quotation: Quotation) -> EncodedAnswer:
        """Prefill the answer with the cue, up to the token in which the target starts.

        Splitting exactly at the cue's end could split a phrase token, which the model has never seen split.
        """
        ids = self._encode_answer(quotation.cue + quotation.target)
        start, remaining_bytes = len(ids), len(self._escape_control_tokens(quotation.target).encode())
        while start and remaining_bytes > 0:
            start -= 1
            remaining_bytes -= len(self.prompt_encoder.get_token_bytes(ids[start]))
        prompt_ids = self.encode_prompt(text, _QUOTATION, quotation.cue) + ids[:start]
        return self._fit_context(prompt_ids, ids[start:], quotation.target)

    def _encode_answer(self, text: str) -> list[int]:
        text = self._escape_control_tokens(text)
        if self.is_chat:
            ids = self._tokenizer.encode([text])[0]
        else:
            ids = self._tokenizer.encode_fragments([f" {text}"])[0].tolist()
        return self._edit.to_output_ids(ids) if self._edit else ids

    def _fit_context(self, prompt_ids: list[int], answer_ids: list[int], answer: str) -> EncodedAnswer:
        answer_ids = answer_ids[: self.prompt_encoder.context_length // 2]
        prompt_ids = prompt_ids[len(answer_ids) - self.prompt_encoder.context_length :]
        return EncodedAnswer(prompt_ids, answer_ids, len(answer.encode()))
