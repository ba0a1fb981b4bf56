import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from vocab_ray.settings import Settings

_FromJson = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


class LocalEngineSettings(Settings):
    """Generating"""

    engine: Literal["vllm", "transformers"] | None = Field(None, description="default: vLLM, where it can run")
    chat: bool | None = Field(None, description="prompt as a conversation (default: for chat models and endpoints)")
    context: int | None = Field(
        None, ge=32, description="maximum tokens in a prompt and its answer (default: the model's, up to 32,768)"
    )
    batch_size: int | None = Field(
        None, ge=1, description="concurrent requests (default: 256 with vLLM, 16 with transformers, 8 at an endpoint)"
    )
    precision: Literal["bfloat16", "float32"] | None = Field(None, description="default: as for training")
    replicas: int | None = Field(None, ge=1, description="model replicas (default: as many as fit on the GPUs)")
    gpus_per_replica: int | None = Field(None, ge=0, description="GPUs per replica (default: 1, if there are any)")
    gpu_memory_fraction: float | None = Field(
        None, gt=0, le=1, description="share of each GPU's memory for vLLM (default: what is free, up to 0.92)"
    )


class EngineSettings(LocalEngineSettings):
    """Generating"""

    endpoint: str | None = Field(
        None, pattern=r"^https?://", description="OpenAI-compatible URL, up to /v1, that serves --model instead"
    )
    api_key_variable: str = Field("VOCAB_RAY_ENDPOINT_KEY", description="environment variable with its API key")
    endpoint_options: Annotated[dict[str, Any], _FromJson] | None = Field(
        None, description="JSON object to merge into each endpoint request; null removes a field"
    )


class CompareSettings(Settings):
    """Comparing"""

    documents: int = Field(32, ge=1, description="number of randomly sampled documents")
    seed: int = Field(0, ge=0, lt=2**31, description="seed of the document sample")
    max_characters: int | None = Field(None, ge=1, description="maximum summary length (default: the task's)")
    hourly_price: float | None = Field(None, gt=0, description="price of the hardware, to report a cost per document")
