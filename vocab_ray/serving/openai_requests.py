"""The request bodies of OpenAI's completions and chat completions, with vLLM's common sampling extensions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.serving.http import RequestBody

MAX_CHOICES = 1024
_MAX_LOGPROBS = 20
_RANDOM_SEED = -1  # as in vLLM
_NonEmptyString = Annotated[str, Field(min_length=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TokenIdKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _wrap_in_list(value: Any) -> Any:
    """Wrap a single string, or a single list of token ids."""
    is_single = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_single else value


class _NullableBody(RequestBody):
    @model_validator(mode="before")
    @classmethod
    def _remove_null_fields(cls, body: Any) -> Any:
        """In OpenAI's API, null selects a field's default."""
        return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else body


class _StreamOptions(_NullableBody):
    include_usage: bool = False
    include_obfuscation: bool = False  # ignored


class OpenAiRequest(_NullableBody):
    model: str | None = None
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int = Field(_RANDOM_SEED, ge=-(2**63), lt=2**63)
    stop: Annotated[
        list[Annotated[_NonEmptyString, Field(max_length=200)]], Field(max_length=16), BeforeValidator(_wrap_in_list)
    ] = Field([])
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[_TokenIdKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # ignored
    # vLLM's extensions
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    ignore_eos: bool = False

    def get_max_tokens(self) -> int | None:
        raise NotImplementedError

    def get_top_logprob_count(self) -> int | None:
        """Return the number of alternatives for each token, or None if no log-probabilities are requested."""
        raise NotImplementedError

    def build_sampling_options(self, choice_index: int) -> SamplingOptions:
        return SamplingOptions(
            max_tokens=self.get_max_tokens(),
            temperature=self.temperature if self.top_p else 0.0,  # `top_p` 0 leaves the most probable token
            top_p=self.top_p or 1.0,
            seed=None if self.seed == _RANDOM_SEED else (self.seed + choice_index) % 2**63,
            top_k=max(self.top_k, 0),
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()} or None,
            logprobs=self.get_top_logprob_count(),
            **self.model_dump(
                include={"min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "ignore_eos"}
            ),
        )


class CompletionRequest(OpenAiRequest):
    prompt: Annotated[
        list[_NonEmptyString] | list[list[int]],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_wrap_in_list),
    ]
    logprobs: int | None = Field(None, ge=0, le=_MAX_LOGPROBS)
    echo: bool = False
    # Accepted only at their neutral values.
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def get_max_tokens(self) -> int:
        return self.max_tokens or 16

    def get_top_logprob_count(self) -> int | None:
        return self.logprobs


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


class _Message(_NullableBody):
    model_config = ConfigDict(extra="ignore")  # clients send a response's message back with all of its fields

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_text_parts)]
    tool_calls: list[Any] = Field([], max_length=0)


class _TextFormat(RequestBody):
    type: Literal["text"] = "text"


class ChatRequest(OpenAiRequest):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MAX_LOGPROBS)
    # Accepted only at their neutral values.
    tools: list[Any] = Field([], max_length=0)
    tool_choice: Literal["none", "auto"] = "none"
    response_format: _TextFormat = _TextFormat()
    modalities: list[Literal["text"]] = Field([])
    # Ignored, since they do not change the reply.
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    parallel_tool_calls: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    def get_max_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def get_top_logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
