"""Building a request from a task, a document and an optional demonstration, to fit every compared model."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from vocab_ray.data.pairs import Pair
from vocab_ray.errors import VocabRayError
from vocab_ray.generation.chat_format import make_text_escaper, render_plain_format
from vocab_ray.generation.engines.interface import GenerationRequest
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.summarization.task import Task

Truncation = Literal["demonstration cut", "demonstration dropped"]

_BLOCK_SEPARATOR = "\n\n---\n\n"
_MIN_DEMONSTRATION_FRACTION = 0.25
_BLANK_LINES = re.compile(r"\n\s*\n")


class PromptTooLongError(VocabRayError):
    """A document cannot be summarized within the context, even in chunks."""


@dataclass(frozen=True)
class PromptContent:
    pair: Pair
    demonstration: Pair | None = None
    truncation: Truncation | None = None


def make_control_token_escaper(encoders: Sequence[PromptEncoder]) -> Callable[[str], str]:
    return make_text_escaper([encoder.tokenizer for encoder in encoders])


def _truncate_text(text: str, length: int) -> str:
    """Truncate to `length` characters, at a space if one is among the last 30."""
    space = text.rfind(" ", max(length - 30, 1), length + 1) if length < len(text) else -1
    return text[: space if space > 0 else length]


class PromptBuilder:
    def __init__(self, task: Task, encoders: Sequence[PromptEncoder], max_characters: int | None = None) -> None:
        self.task, self._encoders, self._escape = task, encoders, make_control_token_escaper(encoders)
        self.max_characters = max_characters or task.max_characters

    @property
    def context_length(self) -> int:
        return min(encoder.context_length for encoder in self._encoders)

    def build_request(self, content: PromptContent, is_chat: bool) -> GenerationRequest:
        task, demonstration = self.task, content.demonstration
        turns = [task.render_template(content.pair)]
        if demonstration:
            turns = [task.render_template(demonstration), self._remove_stop_strings(demonstration["summary"]), *turns]
        turns = [self._escape(turn) for turn in turns]
        if is_chat:
            turns[0] = f"{task.instruction}\n\n{turns[0]}".lstrip()
            roles = ("user", "assistant", "user")
            messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
            return GenerationRequest(messages, self.max_characters)
        # No phrase token spans a newline, so the prompt ends at a token boundary in every vocabulary.
        blocks = [task.instruction, "\n".join(turns[:-1]), turns[-1] + "\n"]
        stop = ("\n",) if task.one_line else ("\n\n", "\n---")
        return GenerationRequest(_BLOCK_SEPARATOR.join(filter(None, blocks)), self.max_characters, stop)

    def _remove_stop_strings(self, summary: str) -> str:
        """Remove the line breaks at which generation would stop from a demonstration or a training target."""
        return summary.replace("\n", " ") if self.task.one_line else _BLANK_LINES.sub("\n", summary)

    def encode_example(self, content: PromptContent, encoder: PromptEncoder) -> tuple[list[int], list[int]]:
        """Return the untruncated ids of the prompt and of its target."""
        if "messages" in content.pair:
            return self._encode_turn(content.pair, encoder)
        prompt = encoder.encode(self.build_request(content, encoder.is_chat).prompt)
        answer = content.pair["summary"] if encoder.is_chat else self._remove_stop_strings(content.pair["summary"])
        return prompt, encoder.encode_answer(self._escape(answer))

    def _encode_turn(self, pair: Pair, encoder: PromptEncoder) -> tuple[list[int], list[int]]:
        """Encode earlier answers as part of the prompt, as inference does.

        One sequence for all turns would differ: templates reformat earlier turns, and read-only tokens occur in them.
        """
        messages = [{"role": message.role, "content": self._escape(message.content)} for message in pair["messages"]]
        try:
            prompt = encoder.encode(
                messages if encoder.is_chat else render_plain_format(messages, add_generation_prompt=True)
            )
        except VocabRayError:
            # The template's own message may quote the conversation.
            raise VocabRayError(
                f"{pair['location']} has an order of roles that the model's chat template rejects; "
                "alternate user and assistant messages, or give --no-chat."
            ) from None
        return prompt, encoder.encode_answer(self._escape(pair["summary"]))

    def fit_demonstration(self, pair: Pair, demonstration: Pair | None) -> PromptContent:
        """Add `demonstration` to a pair that fits whole. If necessary, truncate the demonstration's document to no less
        than a quarter, or else drop the demonstration."""
        fits = self._make_fit_predicate(pair)
        if demonstration is None or fits(PromptContent(pair, demonstration)):
            return PromptContent(pair, demonstration)
        source = demonstration["source"]

        def truncate_demonstration(length: int) -> PromptContent:
            return PromptContent(pair, demonstration | {"source": _truncate_text(source, length)}, "demonstration cut")

        lengths = range(math.ceil(_MIN_DEMONSTRATION_FRACTION * len(source)), len(source))
        if not lengths or not fits(truncate_demonstration(lengths[0])):
            return PromptContent(pair, None, "demonstration dropped")
        first_too_long = bisect_left(lengths, True, key=lambda length: not fits(truncate_demonstration(length)))
        return truncate_demonstration(lengths[max(first_too_long - 1, 0)])

    def estimate_chunk_count(self, pair: Pair, fill_fraction: float) -> int:
        """Return how many chunks the source needs if each takes `fill_fraction` of the tokens left by the template."""
        counts = []
        for encoder in self._encoders:
            template_tokens = len(
                encoder.encode(self.build_request(PromptContent(pair | {"source": ""}), encoder.is_chat).prompt)
            )
            capacity = encoder.context_length - template_tokens - self._estimate_answer_tokens(encoder, pair["source"])
            if capacity < 1:
                raise self.make_no_capacity_error()
            counts.append(math.ceil(len(encoder.tokenizer.encode([pair["source"]])[0]) / (fill_fraction * capacity)))
        return max(counts)

    def make_no_capacity_error(self) -> PromptTooLongError:
        return PromptTooLongError(
            "The task's instruction, template and query leave no room for a document in the context of "
            f"{self.context_length:,} tokens."
        )

    def fits_context(self, pair: Pair) -> bool:
        return self._make_fit_predicate(pair)(PromptContent(pair))

    def _make_fit_predicate(self, pair: Pair) -> Callable[[PromptContent], bool]:
        reservations = [(encoder, self._estimate_answer_tokens(encoder, pair["source"])) for encoder in self._encoders]
        return lambda content: all(
            encoder.fits_context(self.build_request(content, encoder.is_chat).prompt, answer_tokens)
            for encoder, answer_tokens in reservations
        )

    def _estimate_answer_tokens(self, encoder: PromptEncoder, source: str) -> int:
        """Estimate the tokens of `max_characters` of text like `source`, up to a third of the context."""
        sample = source[:2000]
        tokens_per_character = len(encoder.encode_output(sample)) / len(sample)
        return min(math.ceil(1.2 * tokens_per_character * self.max_characters), encoder.context_length // 3)
