"""The engine interface. Requests join and leave a running batch, in batch jobs and in serving."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal, NamedTuple, Protocol

Conversation = list[dict[str, str]]
# The model ended; the limit was reached; the context was full; the endpoint declined the request; its reply was empty
# or partial; the server failed, and a retry may succeed.
FinishReason = Literal["stop", "length", "context", "refused", "incomplete", "failed"]
# An output that ends with one of these is never cached or scored.
NO_RESULT_FINISH_REASONS = ("refused", "incomplete", "failed")


@dataclass(frozen=True)
class SamplingOptions:
    """Greedy by default."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None  # the number of alternatives to report with each token's log-probability
    ignore_eos: bool = False


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    # The prompt's last tokens, which follow `ids`. The model generates them again, or a new token that extends them.
    tail_ids: list[int] = field(default_factory=list)


Prompt = str | Conversation | EncodedPrompt


class TokenLogprob(NamedTuple):
    data: bytes
    logprob: float
    offset: int  # in the output's text
    alternatives: list[tuple[bytes, float]]  # the most probable first


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Prompt
    # In characters, since a token limit would allow a larger vocabulary a longer output.
    max_characters: int | None = None
    stop: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # if given, the answer is one of these; each is a single token
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def apply_stop_conditions(self, text: str) -> tuple[str, FinishReason | None]:
        """Truncate `text` at a stop string or `max_characters`, and return it with the finish reason, if any."""
        end = min((index for stop in self.stop if (index := text.find(stop)) >= 0), default=None)
        if self.max_characters and len(text[:end]) > self.max_characters:
            return text[: self.max_characters], "length"
        return text[:end], None if end is None else "stop"

    def strip_partial_stop(self, text: str) -> str:
        """Remove a suffix of `text` that is a prefix of a stop string."""
        partial_lengths = (length for stop in self.stop for length in range(len(stop)) if text.endswith(stop[:length]))
        return text[: len(text) - max(partial_lengths, default=0)]


@dataclass(frozen=True)
class GenerationOutput:
    text: str  # cumulative
    finish: FinishReason | None
    tokens: int | None = None
    prompt_tokens: int | None = None
    seconds: float = 0.0
    cause: str | None = None  # why there is no result; it never quotes the prompt or the reply
    logprobs: tuple[TokenLogprob, ...] | None = None  # cumulative

    @property
    def is_result(self) -> bool:
        return self.finish not in NO_RESULT_FINISH_REASONS


class Engine(Protocol):
    capacity: int

    def add(self, key: str, request: GenerationRequest) -> None: ...

    def step(self) -> dict[str, GenerationOutput]:
        """Advance the running requests and return the changed outputs. Finished requests are removed."""

    def close(self) -> None: ...


def complete_requests(
    engine: Engine, requests: Iterable[tuple[str, GenerationRequest]]
) -> Iterator[tuple[str, GenerationOutput]]:
    """Yield outputs as they finish. Each step's time is divided among its requests, so `seconds` sum to the total."""
    pending = iter(requests)
    start_times: dict[str, float] = {}
    amortized_seconds, last_time = 0.0, time.perf_counter()
    while True:
        for key, request in islice(pending, engine.capacity - len(start_times)):
            engine.add(key, request)
            start_times[key] = amortized_seconds
        if not start_times:
            return
        outputs = engine.step()
        amortized_seconds += ((now := time.perf_counter()) - last_time) / len(start_times)
        last_time = now
        for key, output in outputs.items():
            if output.finish:
                yield key, replace(output, seconds=amortized_seconds - start_times.pop(key))
