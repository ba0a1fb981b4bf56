"""The handlers' interface to the model's replicas."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge

from vocab_ray.generation.chat_format import make_text_escaper
from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest, TokenLogprob
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.serving.http import ApiError


class OverloadedError(Exception):
    pass


class ReplicaPool(Protocol):
    def stream_outputs(self, request: GenerationRequest, is_streamed: bool) -> AsyncIterator[GenerationOutput]:
        """Yield a request's outputs. Raise OverloadedError if the request queue is full."""

    async def count_running(self) -> int: ...


@dataclass(frozen=True)
class StreamUpdate:
    new_text: str
    new_logprobs: list[TokenLogprob]  # of the tokens that start in `new_text`
    output: GenerationOutput


class GenerationCounters:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.tokens = Counter("vocab_ray_tokens", "Tokens read and written", ["kind"], registry=self.registry)
        self.active = Gauge("vocab_ray_generations", "Texts being written or waiting", registry=self.registry)


@dataclass
class ServedModel:
    name: str
    alias: str  # the value of its option, which a request may give in place of `name`
    prompt_encoder: PromptEncoder
    replicas: ReplicaPool
    counters: GenerationCounters
    max_concurrent_requests: int  # for one HTTP request, which alone must not overflow the queue

    def __post_init__(self) -> None:
        self.escape_text = make_text_escaper([self.prompt_encoder.tokenizer])

    async def stream_updates(
        self, request: GenerationRequest, *, is_streamed: bool = True
    ) -> AsyncIterator[StreamUpdate]:
        """Yield the new text of each output, withholding a suffix that may be the start of a stop string."""
        sent_length = 0
        try:
            with self.counters.active.track_inprogress():
                async for output in self.replicas.stream_outputs(request, is_streamed):
                    if output.finish == "failed":
                        raise ApiError(503, "The model failed during generation; try again.")
                    text = output.text if output.finish else request.strip_partial_stop(output.text)
                    if output.finish:
                        self.counters.tokens.labels("prompt").inc(output.prompt_tokens or 0)
                        self.counters.tokens.labels("written").inc(output.tokens or 0)
                    logprobs = [entry for entry in output.logprobs or () if sent_length <= entry.offset < len(text)]
                    yield StreamUpdate(text[sent_length:], logprobs, output)
                    sent_length = max(sent_length, len(text))
        except OverloadedError:
            raise ApiError(503, "The server is overloaded; try again shortly.") from None

    async def merge_updates(
        self, requests: Sequence[GenerationRequest], *, is_streamed: bool
    ) -> AsyncGenerator[tuple[int, StreamUpdate]]:
        """Run `requests` concurrently, and yield each update with its request's index. A failure aborts them all."""
        pending = enumerate(requests)
        queue: asyncio.Queue[tuple[int, StreamUpdate] | Exception] = asyncio.Queue()

        async def run_pending_requests() -> None:
            try:
                for index, request in pending:
                    async for update in self.stream_updates(request, is_streamed=is_streamed):
                        queue.put_nowait((index, update))
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(run_pending_requests()) for _ in requests[: self.max_concurrent_requests]]
        try:
            finished_count = 0
            while finished_count < len(requests):
                if isinstance(item := await queue.get(), Exception):
                    raise item
                finished_count += bool(item[1].output.finish)
                yield item
        finally:
            for task in tasks:
                task.cancel()

    async def generate_outputs(self, requests: Sequence[GenerationRequest]) -> list[GenerationOutput]:
        outputs = {index: update.output async for index, update in self.merge_updates(requests, is_streamed=False)}
        return [outputs[index] for index in range(len(requests))]


def select_model(models: Sequence[ServedModel], name: str | None) -> ServedModel:
    """Return the model that a request names, or the first if it names none."""
    matches = [model for model in models if name in (None, model.name)] or [m for m in models if name == m.alias]
    if not matches:
        names = " and ".join(model.name for model in models)
        raise ApiError(404, f"model: this server has only {names}.", "model", "model_not_found")
    return matches[0]
