"""The base class of the stages that load the base model."""

from dataclasses import dataclass
from typing import Any

from vocab_ray.model.loading import ModelLoader
from vocab_ray.pipeline.stages.base import Placement, Stage


@dataclass(frozen=True, kw_only=True)
class ModelStage(Stage):
    base: ModelLoader

    def get_placement(self) -> Placement:
        return "cuda" if self.base.device == "cuda" else "cpu"

    def get_gpu_count(self) -> int:
        return self.base.gpu_count if self.get_placement() == "cuda" else 0

    def get_key_fields(self) -> dict[str, Any]:
        return super().get_key_fields() | {"base": [self.base.files, self.base.precision]}  # valid on any device
