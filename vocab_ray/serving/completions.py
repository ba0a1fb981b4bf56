"""OpenAI's completions and chat completions, for every engine.

`ray.serve.llm` and vLLM's server are not used: they run only on vLLM, and neither can heal a prompt.
"""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from vocab_ray.errors import VocabRayError
from vocab_ray.generation.chat_format import render_plain_format
from vocab_ray.generation.engines.interface import EncodedPrompt, GenerationRequest, Prompt, TokenLogprob
from vocab_ray.serving.http import ApiError, read_body, send_events
from vocab_ray.serving.model import ServedModel, StreamUpdate, select_model
from vocab_ray.serving.openai_requests import MAX_CHOICES, ChatRequest, CompletionRequest, OpenAiRequest

JsonObject = dict[str, Any]

_MIN_LOGPROB = -9999.0  # OpenAI's value for negative infinity, which JSON lacks
_PLAIN_FORMAT_STOP = "\n\nUser:"


@dataclass(frozen=True)
class _Job:
    prompts: list[EncodedPrompt]
    stop: tuple[str, ...]
    echoed_texts: list[str] = field(default_factory=list)


class _OpenAiHandler[Body: OpenAiRequest]:
    """Runs `n` generations for each prompt. A subclass encodes the prompts and formats the choices."""

    body_class: type[Body]
    id_prefix: str
    object_name: str
    chunk_object_name: str

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models

    def create_job(self, body: Body, model: ServedModel) -> _Job:
        raise NotImplementedError

    def format_text(self, text: str, *, is_streamed: bool, is_first: bool) -> JsonObject:
        raise NotImplementedError

    def format_logprobs(self, entries: Sequence[TokenLogprob]) -> JsonObject:
        raise NotImplementedError

    async def __call__(self, http_request: HttpRequest) -> Response:
        body = await read_body(http_request, self.body_class)
        model = select_model(self._models, body.model)
        _validate_token_ids(list(map(int, body.logit_bias)), model, "logit_bias")
        job = await run_in_threadpool(self.create_job, body, model)
        envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object_name if body.stream else self.object_name,
            "created": int(time.time()),
            "model": model.name,
        }
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        choices = self._generate_choices(body, model, job, usage)
        if body.stream:
            return await send_events(_stream_chunks(envelope, choices, usage, body.stream_options.include_usage))
        ordered = sorted([choice async for choice in choices], key=lambda choice: choice["index"])
        return JSONResponse(envelope | {"choices": ordered, "usage": usage})

    async def _generate_choices(
        self, body: Body, model: ServedModel, job: _Job, usage: dict[str, int]
    ) -> AsyncIterator[JsonObject]:
        """Yield each choice's deltas if `body.stream`, else each whole choice, and add their tokens to `usage`."""
        requests = [
            GenerationRequest(prompt, stop=job.stop, sampling=body.build_sampling_options(choice_index))
            for prompt in job.prompts
            for choice_index in range(body.n)
        ]
        started_indices = set()
        async with aclosing(model.merge_updates(requests, is_streamed=body.stream)) as updates:
            async for index, update in updates:
                is_first, output = index not in started_indices, update.output
                started_indices.add(index)
                if is_first and job.echoed_texts:
                    update = replace(update, new_text=job.echoed_texts[index // body.n] + update.new_text)
                if output.finish:
                    usage["prompt_tokens"] += (output.prompt_tokens or 0) * (index % body.n == 0)
                    usage["completion_tokens"] += output.tokens or 0
                    usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
                yield {"index": index} | self._format_choice(update, is_streamed=body.stream, is_first=is_first)

    def _format_choice(self, update: StreamUpdate, *, is_streamed: bool, is_first: bool) -> JsonObject:
        finish = update.output.finish
        return self.format_text(update.new_text, is_streamed=is_streamed, is_first=is_first) | {
            "logprobs": None if update.output.logprobs is None else self.format_logprobs(update.new_logprobs),
            "finish_reason": finish and ("stop" if finish == "stop" else "length"),
        }


async def _stream_chunks(
    envelope: JsonObject, choices: AsyncIterator[JsonObject], usage: dict[str, int], include_usage: bool
) -> AsyncIterator[JsonObject]:
    async for choice in choices:
        yield envelope | {"choices": [choice]} | ({"usage": None} if include_usage else {})
    if include_usage:
        yield envelope | {"choices": [], "usage": usage}


def _validate_token_ids(ids: Sequence[int], model: ServedModel, parameter: str) -> None:
    size = len(model.prompt_encoder.tokenizer.tokens)
    if not all(0 <= token_id < size for token_id in ids):
        raise ApiError(400, f"{parameter}: token ids must be from 0 to {size - 1}.", parameter)


def _encode_prompt(prompt: Prompt, model: ServedModel, parameter: str) -> list[int]:
    if (ids := model.prompt_encoder.encode_if_fits(prompt, 1)) is None:
        message = f"The prompt is too long for the context of {model.prompt_encoder.context_length:,} tokens."
        raise ApiError(400, message, parameter, "context_length_exceeded")
    if not ids:
        raise ApiError(400, "The prompt encodes to no tokens.", parameter)
    return ids


def _decode_token(data: bytes) -> str:
    return data.decode(errors="backslashreplace")  # unlike U+FFFD, escapes keep partial characters distinct


class CompletionsHandler(_OpenAiHandler[CompletionRequest]):
    body_class, id_prefix = CompletionRequest, "cmpl"
    object_name = chunk_object_name = "text_completion"

    def create_job(self, body: CompletionRequest, model: ServedModel) -> _Job:
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise ApiError(400, f"n: the limit is {MAX_CHOICES:,} choices for all prompts together.", "n")
        if body.echo and body.logprobs is not None:
            raise ApiError(400, "echo: a prompt has no logprobs, since it can hold tokens that are only read.", "echo")
        encoder, prompts, texts = model.prompt_encoder, [], []
        for prompt in body.prompt:
            if isinstance(prompt, str):
                prompts.append(encoder.split_tail(_encode_prompt(prompt, model, "prompt")))
                texts.append(prompt)
            else:
                _validate_token_ids(prompt, model, "prompt")
                prompts.append(EncodedPrompt(_encode_prompt(EncodedPrompt(prompt), model, "prompt")))
                texts.append(encoder.tokenizer.backend.decode(prompt))
        return _Job(prompts, tuple(body.stop), texts if body.echo else [])

    def format_text(self, text: str, *, is_streamed: bool, is_first: bool) -> JsonObject:
        return {"text": text}

    def format_logprobs(self, entries: Sequence[TokenLogprob]) -> JsonObject:
        top_tokens = ([*entry.alternatives, (entry.data, entry.logprob)] for entry in entries)
        return {
            "tokens": [_decode_token(entry.data) for entry in entries],
            "token_logprobs": [max(entry.logprob, _MIN_LOGPROB) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
            "top_logprobs": [
                {_decode_token(data): max(logprob, _MIN_LOGPROB) for data, logprob in tokens} for tokens in top_tokens
            ],
        }


class ChatHandler(_OpenAiHandler[ChatRequest]):
    body_class, id_prefix = ChatRequest, "chatcmpl"
    object_name, chunk_object_name = "chat.completion", "chat.completion.chunk"

    def create_job(self, body: ChatRequest, model: ServedModel) -> _Job:
        """Encode earlier replies like the rest of the prompt, with new tokens, as `finetune` and other runtimes do."""
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs: it needs logprobs to be true.", "top_logprobs")
        messages = [
            {"role": message.role.replace("developer", "system"), "content": model.escape_text(message.content)}
            for message in body.messages
        ]
        is_chat = model.prompt_encoder.is_chat
        prompt = messages if is_chat else render_plain_format(messages, add_generation_prompt=True)
        try:
            ids = _encode_prompt(prompt, model, "messages")
        except VocabRayError:  # the template's own message may quote the conversation
            raise ApiError(400, "messages: the model's chat template rejects their roles.", "messages") from None
        return _Job([EncodedPrompt(ids)], (*body.stop, *[_PLAIN_FORMAT_STOP] * (not is_chat)))

    def format_text(self, text: str, *, is_streamed: bool, is_first: bool) -> JsonObject:
        return {"delta" if is_streamed else "message": ({"role": "assistant"} if is_first else {}) | {"content": text}}

    def format_logprobs(self, entries: Sequence[TokenLogprob]) -> JsonObject:
        def format_token(data: bytes, logprob: float) -> JsonObject:
            return {"token": _decode_token(data), "bytes": list(data), "logprob": max(logprob, _MIN_LOGPROB)}

        return {
            "content": [
                format_token(entry.data, entry.logprob)
                | {"top_logprobs": [format_token(*alternative) for alternative in entry.alternatives]}
                for entry in entries
            ]
        }
