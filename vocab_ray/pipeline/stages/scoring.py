"""Scoring the base and adapted models on held-out text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vocab_ray.metrics.bits_per_byte import Passage, compare_bits_per_byte, encode_passages
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.results import BitsPerByteMetrics
from vocab_ray.storage.files import write_json
from vocab_ray.storage.stage_cache import RESULT_FILE
from vocab_ray.train.model import AdaptedModel
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# For each passage set, `nats` per passage and total `bytes`.
type ModelScores = dict[str, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class BaseScoringStage(ModelStage):
    passages: dict[str, list[Passage]]

    def format_progress(self) -> str:
        return f"Scoring the base model on {' and '.join(self.passages)} text"

    def run(self, output_directory: Path) -> None:
        scores = score_model(self.base.load_model(), load_tokenizer(self.base.files), self.passages)
        write_json(output_directory / RESULT_FILE, scores)


def score_model(model: Any, tokenizer: ModelTokenizer, passages: dict[str, list[Passage]]) -> ModelScores:
    """Score `model`, which is modified and cannot generate afterwards."""
    scores: ModelScores = {}
    scoring_model, edit = AdaptedModel(model), VocabularyEdit.load_or_empty(tokenizer)
    for name, passage_set in passages.items():
        inputs = encode_passages(tokenizer, passage_set, edit)
        token_losses = scoring_model.compute_token_nll(inputs.documents, inputs.prompt_lengths)
        scores[name] = {"nats": [float(losses.sum()) for losses in token_losses], "bytes": inputs.byte_count}
    return scores


def build_bits_per_byte_metrics(
    base: ModelScores, adapted: ModelScores, *, is_sampled: bool
) -> dict[str, BitsPerByteMetrics]:
    metrics = {
        name: compare_bits_per_byte(base[name]["nats"], adapted[name]["nats"], base[name]["bytes"]) for name in base
    }
    if "general" in metrics:
        metrics["general"]["is_sampled"] = is_sampled
    return metrics
