"""A task's prompt, output limit, metrics and domain encoders."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from vocab_ray.data.pairs import Pair
from vocab_ray.errors import VocabRayError
from vocab_ray.settings import Settings, parse_section
from vocab_ray.storage.files import read_yaml
from vocab_ray.summarization.settings import TASKS, Metric

_FIELD = re.compile(r"\{(\w+)\}")
# The retriever and BERTScore's encoder; for medicine and law, those of Balde et al.
_ENCODERS = {
    "medical": ("pritamdeka/PubMedBERT-mnli-snli-scinli-scitail-mednli-stsb", "dmis-lab/biobert-v1.1"),
    "legal": ("bm25", "law-ai/InLegalBERT"),
    "general": ("bm25", "FacebookAI/roberta-large"),
}


class Task(Settings):
    format_version: Literal[1] = 1
    instruction: str = ""
    template: str
    max_characters: int = Field(1200, ge=1)
    one_line: bool = False
    domain: Literal["medical", "legal", "general"] = "general"
    metrics: tuple[Metric, ...] = ()  # empty selects the default metrics

    @field_validator("template")
    @classmethod
    def _validate_fields(cls, template: str) -> str:
        if set(_FIELD.findall(template)) - {"query"} != {"source"}:
            raise ValueError("it needs {source}, may have {query}, and ends where the summary begins")
        return template.strip()

    @property
    def columns(self) -> list[str]:
        return sorted(set(_FIELD.findall(self.template)), reverse=True)

    @property
    def is_summarization(self) -> bool:
        """False for tasks with one exact answer, such as a label, which cannot be combined from chunks."""
        return not {"exact_match", "pearson", "spearman"}.intersection(self.metrics)

    @property
    def retriever(self) -> str:
        return _ENCODERS[self.domain][0]

    @property
    def scoring_encoder(self) -> str:
        return _ENCODERS[self.domain][1]

    def render_template(self, pair: Pair) -> str:
        """Substitute the fields in one pass, so that braces in a document are preserved."""
        return _FIELD.sub(lambda field: pair[field[1]], self.template)


def load_task(name: str) -> Task:
    path = Path(__file__).with_name("tasks") / f"{name}.yaml" if name in TASKS else Path(name).expanduser()
    if not path.is_file():
        raise VocabRayError(f"--task cannot be {name!r}: give one of {', '.join(TASKS)}, or a file.")
    return parse_section(Task, read_yaml(path), path)
