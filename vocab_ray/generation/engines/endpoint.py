"""An engine for any OpenAI-compatible server. Only a complete, non-empty reply counts as a result."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import orjson

from vocab_ray.generation.engines.endpoint_client import EndpointClient, is_transient
from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest
from vocab_ray.generation.settings import EngineSettings

_MIN_TOKEN_LIMIT = 16
# The token limit also counts reasoning tokens, which the reply does not show.
_REASONING_TOKENS = 8192
_TOKEN_LIMIT_FIELDS = {"max_tokens", "max_completion_tokens"}
_NORMAL_FINISH_REASONS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
_TOKEN_LIMIT_REACHED = GenerationOutput("", "incomplete", cause="token limit reached")


class EndpointEngine:
    def __init__(self, model: str, settings: EngineSettings, capacity: int) -> None:
        self._model, self._options, self.capacity = model, settings.endpoint_options or {}, capacity
        self._client = EndpointClient(settings)
        self._pool = ThreadPoolExecutor(capacity)
        self._running: dict[Future[GenerationOutput], str] = {}
        self._is_reasoning_model = False

    def add(self, key: str, request: GenerationRequest) -> None:
        self._running[self._pool.submit(self._complete_request, request)] = key

    def step(self) -> dict[str, GenerationOutput]:
        done = wait(self._running, return_when=FIRST_COMPLETED).done
        succeeded = [future for future in done if not future.exception()]  # these are kept before any error is raised
        return {self._running.pop(future): future.result() for future in succeeded or done}

    def _complete_request(self, request: GenerationRequest) -> GenerationOutput:
        """Send `request`, and again with a higher token limit for as long as the limit cuts the reply short."""
        max_characters = request.max_characters or 0
        # Two characters a token is fewer than any vocabulary gives in Latin script; the reply is truncated later.
        # Other scripts can take one token for each of a character's 4 bytes.
        for max_tokens in sorted({_MIN_TOKEN_LIMIT + max_characters // 2, _MIN_TOKEN_LIMIT + 4 * max_characters}):
            if not self._is_reasoning_model:
                output = self._send_request(request, max_tokens)
                if output != _TOKEN_LIMIT_REACHED or _TOKEN_LIMIT_FIELDS & self._options.keys():
                    return output
        return self._send_request(request, _REASONING_TOKENS + 4 * max_characters)

    def _build_body(self, request: GenerationRequest, max_tokens: int) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._model, "temperature": 0, "stop": list(request.stop) or None}
        if isinstance(request.prompt, str):
            body |= {"prompt": request.prompt, "max_tokens": max_tokens}
        else:
            body |= {"messages": request.prompt, "max_completion_tokens": max_tokens}
            if request.choices:
                answer = {"answer": {"type": "string", "enum": list(request.choices)}}
                schema = {"type": "object", "properties": answer, "required": ["answer"], "additionalProperties": False}
                json_schema = {"name": "answer", "strict": True, "schema": schema}
                body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return {name: value for name, value in (body | self._options).items() if value is not None}

    def _send_request(self, request: GenerationRequest, max_tokens: int) -> GenerationOutput:
        path = "completions" if isinstance(request.prompt, str) else "chat/completions"
        response = self._client.post(path, self._build_body(request, max_tokens))
        if not response.is_success:
            status = response.status_code
            return GenerationOutput("", "failed" if is_transient(status) else "refused", cause=f"HTTP {status}")
        try:
            return self._parse_reply(request, orjson.loads(response.content))
        except (AttributeError, LookupError, TypeError, ValueError):
            return GenerationOutput("", "failed", cause="malformed reply")

    def _parse_reply(self, request: GenerationRequest, reply: Any) -> GenerationOutput:
        if reply.get("error") or (choice := reply["choices"][0]).get("error"):
            return GenerationOutput("", "failed", cause="error during generation")
        reason, usage = choice.get("finish_reason"), reply.get("usage") or {}
        if reason == "content_filter" or (choice.get("message") or {}).get("refusal"):
            return GenerationOutput("", "refused", cause="content filter")
        if reason not in (*_NORMAL_FINISH_REASONS, "length"):
            return GenerationOutput("", "failed", cause="abnormal finish_reason")
        text = (choice["text"] if isinstance(request.prompt, str) else choice["message"]["content"]) or ""
        if reason == "length" and not text.strip():
            self._is_reasoning_model = True
        if request.choices:
            text = _extract_choice(text)
        text, finish = request.apply_stop_conditions(text)
        if reason == "length" and not finish and text not in request.choices:
            return _TOKEN_LIMIT_REACHED
        if not text.strip():
            return GenerationOutput("", "incomplete", cause="empty reply")
        if request.choices and text not in request.choices:
            return GenerationOutput("", "incomplete", cause="reply is not one of the choices")
        return GenerationOutput(text, finish or "stop", usage.get("completion_tokens"), usage.get("prompt_tokens"))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._client.close()


def _extract_choice(text: str) -> str:
    """Unwrap a structured reply. A digit inside a sentence is not extracted: it may name the scale, not the grade."""
    with suppress(LookupError, TypeError, ValueError):
        text = str(orjson.loads(text)["answer"])
    return text.strip().removesuffix(".")
