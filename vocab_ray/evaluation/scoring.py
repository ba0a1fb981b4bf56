"""Selecting and computing the metrics of summaries."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError

from vocab_ray.cluster.data import Worker
from vocab_ray.cluster.executor import Executor
from vocab_ray.data.pairs import Pair
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.predictions import (
    Scores,
    SystemPredictions,
    exclude_unanswered,
    has_different_input,
    select_rows,
)
from vocab_ray.evaluation.settings import ScoreSettings
from vocab_ray.metrics.registry import METRICS, MetricFunction, MetricModels
from vocab_ray.progress import create_progress_bar
from vocab_ray.storage.model_files import ModelFiles, find_encoder
from vocab_ray.storage.records import (
    BATCH_CHARACTERS,
    batch_records,
    map_records,
)
from vocab_ray.summarization.settings import DEFAULT_TASK
from vocab_ray.summarization.stored_task import StoredTask
from vocab_ray.summarization.task import Task, load_task

_DOCUMENTS_PER_BATCH, _CHARACTERS_PER_BATCH = 256, 4 * BATCH_CHARACTERS
# The references by column, which all systems share, and each system's prediction.
type _Document = tuple[dict[str, str], list[str]]


def infer_task(systems: SystemPredictions, tokenizer: ModelFiles | None) -> Task:
    """Return the task that `summarize` recorded, else that of a fine-tuned `--model`, else the default."""
    definitions = {row["task_definition"] for rows in systems.values() for row in rows if "task_definition" in row}
    try:
        tasks = [Task.model_validate_json(definition) for definition in sorted(definitions)]
    except ValidationError:
        raise VocabRayError("The column 'task_definition' does not hold a valid task; give --task.") from None
    if len({(task.domain, task.metrics) for task in tasks}) > 1:
        raise VocabRayError("The predictions were written for tasks with different metrics or domains; give --task.")
    if tasks:
        return tasks[0]
    stored = StoredTask.load(tokenizer)
    return stored.task if stored else load_task(DEFAULT_TASK)


def select_comparable_rows(
    systems: SystemPredictions, include_training_data: bool
) -> tuple[SystemPredictions, dict[str, dict[str, int]]]:
    """Return the documents that every system answered and none was trained on, with each system's counts."""
    total_count = len(next(iter(systems.values())))
    systems, exclusions = exclude_unanswered(systems)
    leaked = {
        name: {index for index, row in enumerate(rows) if row.get("in_training_data", "").lower() == "true"}
        for name, rows in systems.items()
    }
    if not include_training_data:
        indices = set(range(len(next(iter(systems.values()))))).difference(*leaked.values())
        if not indices:
            raise VocabRayError(
                "Every document is in the training data of a model. Test on other pairs, train again with "
                "`adapt --keep-out`, or give --include-training-data."
            )
        systems = select_rows(systems, sorted(indices))
    first_rows = next(iter(systems.values()))
    return systems, {
        name: {
            "summaries": len(rows),
            "empty": sum(not row["prediction"] for row in rows),
            "excluded": total_count - len(rows),
            "unanswered": exclusions[name]["unanswered"],
            "in_training_data": len(leaked[name]),
            "chunked": sum(row.get("chunks", "1") != "1" for row in rows),
            # Tables of format version 1 mark documents that lost their end.
            "truncated": sum(row.get("shortened") == "document cut" for row in rows),
            "different_input": sum(map(has_different_input, rows, first_rows)),
        }
        for name, rows in systems.items()
    }


def get_required_columns(metrics: Sequence[str]) -> list[str]:
    return sorted({METRICS[metric].reference_column for metric in metrics} - {"prediction"})


def _compute_scores(functions: Mapping[str, MetricFunction], documents: Sequence[_Document]) -> Scores:
    """Return each metric's values, for each document's predictions in turn."""
    scores = {}
    for metric, function in functions.items():
        column = METRICS[metric].reference_column
        pairs = [(text, references.get(column, text)) for references, predictions in documents for text in predictions]
        scores[metric] = function([prediction for prediction, _ in pairs], [reference for _, reference in pairs])
    return scores


@dataclass(frozen=True)
class Scorer:
    metrics: list[str]
    models: MetricModels

    @classmethod
    def from_settings(
        cls, settings: ScoreSettings, task: Task, columns: Collection[str], tokenizer: ModelFiles | None
    ) -> "Scorer":
        """Select the metrics of `settings`, else those of `task`, else the defaults that the inputs allow."""
        available = [
            metric
            for metric, spec in METRICS.items()
            if spec.reference_column in {"prediction", *columns} and (tokenizer or not spec.needs_tokenizer)
        ]
        defaults = [metric for metric in available if METRICS[metric].is_default]
        if not (metrics := [*dict.fromkeys(settings.metrics or task.metrics or defaults)]):
            raise VocabRayError("There is nothing to score against: the predictions have no `summary` or `source`.")
        if unavailable := next((metric for metric in metrics if metric not in available), None):
            spec = METRICS[unavailable]
            requirement = "a tokenizer; give --model" if spec.needs_tokenizer else f"a `{spec.reference_column}` column"
            raise VocabRayError(f"The metric {unavailable} needs {requirement}.")
        if "bertscore" not in metrics:
            return cls(metrics, MetricModels(tokenizer))
        from vocab_ray.metrics.bertscore import select_encoder_layer

        try:
            encoder = find_encoder(settings.encoder or task.scoring_encoder)
        except VocabRayError as error:
            raise VocabRayError(f"{error} BERTScore needs it; change --encoder or --metrics.") from None
        return cls(metrics, MetricModels(tokenizer, encoder, select_encoder_layer(encoder, settings.encoder_layer)))

    def get_version(self) -> list[Any]:
        versions = [files and files.get_version() for files in (self.models.tokenizer, self.models.encoder)]
        return [self.metrics, self.models.layer, *versions]

    def score_systems(self, systems: SystemPredictions, executor: Executor) -> dict[str, Scores]:
        """Score every system. A document's summaries share a batch, so its reference is encoded once."""
        columns = get_required_columns(self.metrics)

        def build_document(*rows: Pair) -> _Document:
            return {name: rows[0][name] for name in columns}, [row["prediction"] for row in rows]

        documents = map_records(build_document, *systems.values())
        worker = Worker(self._open_worker, gpus=min(executor.cluster.get_gpu_count(), 1) if self.models.encoder else 0)
        values: Scores = {}
        with create_progress_bar("Scoring", len(documents) * len(systems), "") as bar:
            for result in executor.map(worker, batch_records(documents, _DOCUMENTS_PER_BATCH, _CHARACTERS_PER_BATCH)):
                for metric, batch_values in result.items():
                    values.setdefault(metric, []).extend(batch_values)
                bar.update(max(map(len, result.values()), default=0))
        corpus_functions = self._load_functions(is_corpus_level=True)
        return {
            name: {metric: values[metric][offset :: len(systems)] for metric in values}
            | _compute_scores(corpus_functions, map_records(build_document, rows))
            for offset, (name, rows) in enumerate(systems.items())
        }

    @contextmanager
    def _open_worker(self) -> Iterator[Callable[[Sequence[_Document]], Scores]]:
        yield partial(_compute_scores, self._load_functions(is_corpus_level=False))

    def _load_functions(self, *, is_corpus_level: bool) -> dict[str, MetricFunction]:
        metrics = [metric for metric in self.metrics if METRICS[metric].is_corpus_level == is_corpus_level]
        return {metric: METRICS[metric].load(self.models) for metric in metrics}
