from typing import Literal

from pydantic import Field

from vocab_ray.settings import PathOrName, PathsOrNames, Settings


class ServeSettings(Settings):
    """Serving"""

    role: Literal["summarizer", "judge"] = Field("summarizer", description="which API to serve")
    base: PathOrName | None = Field(None, description="also serve this model, and show both side by side on the page")
    demonstrations: PathsOrNames = Field((), description="training pairs; each prompt includes the most similar one")
    host: str = Field("127.0.0.1", description="address to listen on; any but loopback needs an API key")
    port: int = Field(8000, ge=1, le=65_535, description="port to listen on")
    max_replicas: int | None = Field(None, ge=1, description="scale up to this many replicas under load")
    max_waiting: int = Field(64, ge=1, description="maximum queued requests; more are rejected with status 503")
    api_key_variable: str = Field(
        "VOCAB_RAY_API_KEY", description="environment variable with the API key that clients must send"
    )
