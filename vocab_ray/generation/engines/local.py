"""An engine for a local model. Stop conditions are applied here, so they are the same for every backend."""

import codecs
from dataclasses import dataclass, field, replace
from typing import Protocol

from vocab_ray.generation.engines.interface import (
    EncodedPrompt,
    FinishReason,
    GenerationOutput,
    GenerationRequest,
    SamplingOptions,
    TokenLogprob,
)
from vocab_ray.generation.prompt_encoder import PromptEncoder

FAILED_TOKEN_ID = -1


class Backend(Protocol):
    def add(self, key: str, ids: list[int], allowed_ids: list[int], sampling: SamplingOptions) -> None:
        """Generate from `ids` until removed, restricted to `allowed_ids` unless that is empty.

        After a request with `max_tokens` 1, `key` may be added again with `ids` that end with the generated token.
        """

    def step(self) -> dict[str, list[int]]:
        """Return the token ids generated since the last step. FAILED_TOKEN_ID ends a request that failed."""

    def get_logprobs(self, key: str) -> list[dict[int, float]]:
        """Return the requested log-probabilities by id, for each token of the last step."""

    def remove(self, key: str) -> None: ...

    def close(self) -> None: ...


@dataclass
class _RequestState:
    request: GenerationRequest
    ids: list[int]  # the prompt up to `tail_ids`
    tail_ids: list[int]
    prompt_tokens: int
    logprobs: list[TokenLogprob] = field(default_factory=list)
    text: str = ""
    tokens: int = 0
    # A token can end inside a character.
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))


class LocalEngine:
    def __init__(self, prompt_encoder: PromptEncoder, backend: Backend, capacity: int) -> None:
        self._prompt_encoder, self._backend, self.capacity = prompt_encoder, backend, capacity
        self._states: dict[str, _RequestState] = {}
        self._rejected: dict[str, GenerationOutput] = {}

    def add(self, key: str, request: GenerationRequest) -> None:
        prompt = request.prompt
        if not isinstance(prompt, EncodedPrompt):
            prompt = EncodedPrompt(self._prompt_encoder.encode(prompt))
        if (length := len(prompt.ids) + len(prompt.tail_ids)) >= self._prompt_encoder.context_length:
            self._rejected[key] = GenerationOutput("", "context", 0, length)
            return
        self._states[key] = _RequestState(request, list(prompt.ids), list(prompt.tail_ids), length)
        self._submit_request(key)

    def _submit_request(self, key: str) -> None:
        state, encoder = self._states[key], self._prompt_encoder
        sampling = state.request.sampling
        if state.tail_ids:
            allowed_ids = encoder.list_healing_ids(state.tail_ids)
            # The request's own seed would repeat this draw at its first token.
            seed = None if sampling.seed is None else sampling.seed ^ (len(state.tail_ids) << 48)
            sampling = replace(sampling, seed=seed)
        else:
            allowed_ids = [encoder.tokenizer.token_to_id[choice] for choice in state.request.choices]
        capacity = encoder.context_length - state.prompt_tokens
        max_tokens = 1 if allowed_ids else min(sampling.max_tokens or capacity, capacity) - state.tokens
        self._backend.add(key, state.ids, allowed_ids, replace(sampling, max_tokens=max_tokens))

    def step(self) -> dict[str, GenerationOutput]:
        outputs, self._rejected = self._rejected, {}
        for key, ids in (self._backend.step() if self._states else {}).items():
            for index, token_id in enumerate(ids):
                if key in self._states and (output := self._receive_token(key, token_id, index)):
                    outputs[key] = output
                    if output.finish:
                        self.abort(key)
        return outputs

    def _receive_token(self, key: str, token_id: int, index: int) -> GenerationOutput | None:
        """Return the request's output, or None if the token only repeats the prompt's tail."""
        state = self._states[key]
        if token_id == FAILED_TOKEN_ID:
            return GenerationOutput("", "failed", cause="engine error")
        output, is_healing = None, bool(state.tail_ids)
        if is_healing and token_id == state.tail_ids[0]:
            del state.tail_ids[0]
        else:
            tail = b"".join(map(self._prompt_encoder.get_token_bytes, state.tail_ids))
            if state.request.sampling.logprobs is not None:
                self._append_logprob(state, token_id, self._backend.get_logprobs(key)[index], tail)
            output, state.tail_ids = self._append_token(state, token_id, tail), []
        if is_healing and not (output and output.finish):
            state.ids = [*state.ids, token_id]
            self._submit_request(key)
        return output

    def _append_logprob(self, state: _RequestState, token_id: int, logprobs: dict[int, float], tail: bytes) -> None:
        token_bytes = self._prompt_encoder.tokenizer.token_bytes
        data = {index: token_bytes[index] if index < len(token_bytes) else b"" for index in logprobs}
        top_ids = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[: state.request.sampling.logprobs]
        alternatives = [(data[i].removeprefix(tail), logprobs[i]) for i in top_ids if data[i].startswith(tail)]
        entry = TokenLogprob(data[token_id].removeprefix(tail), logprobs[token_id], len(state.text), alternatives)
        state.logprobs.append(entry)

    def _append_token(self, state: _RequestState, token_id: int, tail: bytes) -> GenerationOutput:
        state.tokens += 1
        is_end = token_id in self._prompt_encoder.end_ids and not state.request.sampling.ignore_eos
        if not is_end:
            state.text += state.decoder.decode(self._prompt_encoder.get_token_bytes(token_id).removeprefix(tail))
        text, finish = state.request.apply_stop_conditions(state.text)
        token_finish: FinishReason | None = None
        if is_end or state.request.choices:
            token_finish = "stop"
        elif state.tokens == state.request.sampling.max_tokens:
            token_finish = "length"
        elif state.prompt_tokens + state.tokens >= self._prompt_encoder.context_length:
            token_finish = "context"
        logprobs = None if state.request.sampling.logprobs is None else tuple(state.logprobs)
        return GenerationOutput(text, finish or token_finish, state.tokens, state.prompt_tokens, logprobs=logprobs)

    def abort(self, key: str) -> None:
        self._rejected.pop(key, None)
        if self._states.pop(key, None):
            self._backend.remove(key)

    def close(self) -> None:
        self._backend.close()
