"""The stages that compute the base model's side of the acceptance check, and the comparison with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vocab_ray.acceptance.cases import AcceptanceCases
from vocab_ray.acceptance.outputs import ModelOutputs, compute_model_outputs
from vocab_ray.acceptance.validation import build_validation_set
from vocab_ray.acceptance.verdict import build_unchecked_metrics, compare_outputs
from vocab_ray.data.corpus import Corpus
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.results import GenerationQualityMetrics
from vocab_ray.storage.files import write_json
from vocab_ray.storage.stage_cache import RESULT_FILE
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer


@dataclass(frozen=True)
class AcceptanceBaseline:
    cases: AcceptanceCases
    outputs: ModelOutputs


def check_acceptance(
    model: Any, tokenizer: ModelTokenizer, edit: VocabularyEdit, baseline: AcceptanceBaseline | None
) -> GenerationQualityMetrics:
    if baseline is None:
        return {"acceptance": build_unchecked_metrics()}
    outputs = compute_model_outputs(model, tokenizer, baseline.cases, edit)
    metrics = GenerationQualityMetrics(acceptance=compare_outputs(baseline.cases, baseline.outputs, outputs))
    if outputs["followed"]:
        base, adapted = (
            {"followed": sum(each["followed"]), "ended": sum(each["ended"])} for each in (baseline.outputs, outputs)
        )
        metrics["chat"] = {"prompts": len(outputs["followed"]), "base": base, "adapted": adapted}
    return metrics


@dataclass(frozen=True, kw_only=True)
class BaseAcceptanceStage(ModelStage):
    """Its result is the base's `ModelOutputs`."""

    name: str = "acceptance"
    cases: AcceptanceCases

    def format_progress(self) -> str:
        return f"Running the base model on the acceptance check's {len(self.cases.passages):,} passage(s)"

    def run(self, output_directory: Path) -> None:
        model, tokenizer = self.base.load_model(), load_tokenizer(self.base.files)
        write_json(output_directory / RESULT_FILE, compute_model_outputs(model, tokenizer, self.cases, is_base=True))


@dataclass(frozen=True, kw_only=True)
class ValidationSetStage(ModelStage):
    """Its result is a `ValidationSet`, or None if every validation document is too short for a case."""

    name: str = "validation-cases"
    corpus: Corpus
    token_count: int

    def format_progress(self) -> str:
        return "Running the base model on the validation cases"

    def run(self, output_directory: Path) -> None:
        model, tokenizer = self.base.load_model(), load_tokenizer(self.base.files)
        documents = self.corpus.read_held_out("validation")
        write_json(output_directory / RESULT_FILE, build_validation_set(model, tokenizer, documents, self.token_count))
