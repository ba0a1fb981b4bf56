from typing import TYPE_CHECKING, Literal

from pydantic import Field

from vocab_ray.metrics.registry import METRICS
from vocab_ray.settings import PathOrName, PathsOrNames, Settings

TASKS = ("clinical", "legal", "ebm", "chq", "code", "label")
DEFAULT_TASK = "clinical"
if TYPE_CHECKING:
    Metric = str
else:
    Metric = Literal[*METRICS]


class TaskSettings(Settings):
    """The task"""

    task: PathOrName | None = Field(
        None,
        description=f"{', '.join(TASKS)}, or a YAML file (default: the task stored with a fine-tuned model "
        f"or with predictions, else {DEFAULT_TASK})",
    )


class ExampleSettings(Settings):
    """Training examples"""

    allow_unknown_characters: bool = Field(
        False, description="train even if the tokenizer has no token for some characters of the pairs"
    )


class SplitSettings(Settings):
    """Splitting"""

    test_share: float = Field(0.1, gt=0, lt=1, description="fraction of the pairs in each test set")
    seed: int = Field(0, ge=0, lt=2**31, description="seed of the random split")


class PromptSettings(Settings):
    """Prompts"""

    retriever: PathOrName | None = Field(
        None, description="demonstration retriever: bm25, or an encoder (default: the task's)"
    )
    max_characters: int | None = Field(None, ge=1, description="maximum summary length (default: the task's)")


class SummarizeSettings(Settings):
    """Demonstrations and comparisons"""

    demonstrations: PathsOrNames = Field((), description="training pairs, of which each prompt shows the nearest")
    fit_also: PathsOrNames = Field(
        (), description="models to compare with, so that all get equal chunks and demonstrations"
    )


class SampleSettings(Settings):
    """Rating a sample"""

    documents: int | None = Field(None, ge=1, description="number of randomly sampled documents to rate (default: all)")
    seed: int = Field(0, ge=0, lt=2**31, description="seed of the document sample")
