from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from vocab_ray.metrics.registry import METRICS
from vocab_ray.settings import PathOrName, Settings
from vocab_ray.summarization.settings import Metric


def _split_at_commas(names: Any) -> list[str]:
    items = names if isinstance(names, list | tuple | set) else [] if names is None else [names]
    return [part.strip() for name in items for part in str(name).split(",")]


class ScoreSettings(Settings):
    """Scoring"""

    metrics: Annotated[tuple[Metric, ...], BeforeValidator(_split_at_commas)] = Field(
        (),
        description=f"any of {', '.join(METRICS)} (default: the task's, or those of the first six "
        "that the columns and --model allow)",
    )
    encoder: PathOrName | None = Field(None, description="BERTScore's encoder (default: the task's)")
    encoder_layer: int | None = Field(None, ge=1, description="encoder layer (default: by its depth; 9 for BERT)")
    include_training_data: bool = Field(False, description="also score documents that a model was trained on")


class TokenizerSettings(Settings):
    """Counting tokens"""

    model: PathOrName | None = Field(None, description="model whose tokenizer oov and fragment_score use")


class ScoreOutputSettings(Settings):
    """Per-summary scores"""

    out: Path | None = Field(None, description="new .parquet or .jsonl file to write them to")
