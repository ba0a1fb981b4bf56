from pathlib import Path
from typing import Literal

from pydantic import Field

from vocab_ray.settings import Settings


class ForecastSettings(Settings):
    """Forecast and report"""

    output_tokens: int = Field(128, ge=1, description="tokens that the model generates for each document")
    batch_size: int | None = Field(None, ge=1, description="concurrent requests (default: 256 on a GPU, 16 on a CPU)")
    device: Literal["cpu", "cuda"] | None = Field(
        None, description="hardware to forecast (default: a GPU if there is one or the model exceeds 2B parameters)"
    )
    expected_documents: int | None = Field(
        None, ge=1, description="documents that the model will process; training must pay back within them"
    )
    report: Path | None = Field(None, description="also write the verdict and the savings to this .html file")
    quote_examples: bool = Field(False, description="show held-out text in the report")
