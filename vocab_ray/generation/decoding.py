"""Decoding of token ids with a loaded model, for the acceptance check and distillation's answers."""

import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from vocab_ray.errors import VocabRayError
from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.local import FAILED_TOKEN_ID, Backend
from vocab_ray.generation.engines.transformers_backend import TransformersBackend
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.model.sampling import generate_continuations

_MAX_RUNNING_REQUESTS = 64


@dataclass(frozen=True)
class DecodingRequest:
    prompt_ids: list[int]
    max_bytes: int | None = None
    max_tokens: int | None = None
    stop: bytes | None = None  # ends the reply unless only whitespace precedes it


@dataclass
class Reply:
    data: bytes = b""
    token_count: int = 0
    has_ended: bool = False  # with an end token or `stop`, and not at a limit

    @property
    def text(self) -> str:
        return self.data.decode(errors="ignore")  # a limit can fall inside a character


class _ReplyBuilder:
    def __init__(self, encoder: PromptEncoder, requests: Sequence[DecodingRequest]) -> None:
        self._encoder, self._requests = encoder, requests
        self.replies = [Reply() for _ in requests]
        # A special token has no bytes, so `max_bytes` limits the tokens too.
        self.max_lengths = [
            max(min(r.max_tokens or r.max_bytes or sys.maxsize, encoder.context_length - len(r.prompt_ids)), 1)
            for r in requests
        ]

    def append_token(self, index: int, token_id: int) -> bool:
        """Return whether reply `index` is finished."""
        reply, request = self.replies[index], self._requests[index]
        reply.token_count += 1
        reply.has_ended = token_id in self._encoder.end_ids
        if not reply.has_ended:
            reply.data = (reply.data + self._encoder.get_token_bytes(token_id))[: request.max_bytes]
        if request.stop and request.stop in reply.data.lstrip():
            reply.data, reply.has_ended = reply.data.lstrip().partition(request.stop)[0], True
        return reply.has_ended or len(reply.data) == request.max_bytes or reply.token_count == self.max_lengths[index]


def decode_requests(
    model: Any, encoder: PromptEncoder, requests: Sequence[DecodingRequest], *, temperature: float = 0.0, seed: int = 0
) -> list[Reply]:
    """Return the reply to each request. Adjacent requests that share a prefix share its prefill on a CPU."""
    # Padded batches suit a GPU. On a CPU, copying their KV cache at each step takes longer than the model.
    backend = None
    if model.device.type == "cpu":
        with suppress(VocabRayError):  # an architecture that the backend cannot run
            backend = TransformersBackend(model, len(encoder.tokenizer.tokens))
    if backend:
        with closing(backend):
            return decode_with_backend(backend, encoder, requests, temperature=temperature, seed=seed)
    builder, prompts = _ReplyBuilder(encoder, requests), [request.prompt_ids for request in requests]
    options: dict[str, Any] = {"temperature": temperature, "seed": seed, "on_token": builder.append_token}
    generate_continuations(model, encoder.tokenizer, prompts, builder.max_lengths, **options)
    return builder.replies


def decode_with_backend(
    backend: Backend,
    encoder: PromptEncoder,
    requests: Sequence[DecodingRequest],
    *,
    temperature: float = 0.0,
    seed: int = 0,
    capacity: int = _MAX_RUNNING_REQUESTS,
) -> list[Reply]:
    builder, pending, running = _ReplyBuilder(encoder, requests), enumerate(requests), set[str]()
    # The transformers backend reuses only the previous prompt, once that is computed.
    requests_per_step = 1 if isinstance(backend, TransformersBackend) else capacity
    while True:
        for index, request in islice(pending, min(requests_per_step, capacity - len(running))):
            sampling = SamplingOptions(builder.max_lengths[index], temperature, seed=(seed << 24) + index)
            backend.add(str(index), request.prompt_ids, [], sampling)
            running.add(str(index))
        if not running:
            return builder.replies
        for key, token_ids in backend.step().items():
            if FAILED_TOKEN_ID in token_ids:
                raise VocabRayError("The generation engine ended a request early; run the command again to resume.")
            if key in running and any(builder.append_token(int(key), token_id) for token_id in token_ids):
                backend.remove(key)
                running.remove(key)
