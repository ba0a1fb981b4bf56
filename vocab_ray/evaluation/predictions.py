"""Tables of predictions: their columns, and reading and comparing those of several systems."""

from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

from vocab_ray.data.pairs import Pair, spool_pairs, write_pairs
from vocab_ray.data.settings import PairSettings
from vocab_ray.data.sources import get_source_labels
from vocab_ray.errors import VocabRayError
from vocab_ray.generation.engines.interface import NO_RESULT_FINISH_REASONS
from vocab_ray.metrics.significance import compute_paired_difference
from vocab_ray.results import ScoreDifferences
from vocab_ray.storage.files import SourceNames, normalize_names
from vocab_ray.storage.records import (
    compute_records_fingerprint,
    select_records,
    spool_records,
)
from vocab_ray.summarization.chunking import SummaryJob
from vocab_ray.summarization.settings import SampleSettings

# Together they say how a system's input differed from the whole document with its whole demonstration.
_INPUT_COLUMNS = ("chunks", "shortened", "demonstration_characters")
_METADATA_COLUMNS = ("finish", *_INPUT_COLUMNS, "in_training_data", "task_definition")
# Each system's rows. The same index is the same document in every system.
SystemPredictions = dict[str, Sequence[Pair]]
# One system's scores: for each metric, a value or None per document.
Scores = dict[str, list[Any]]


def build_prediction(pair: Pair, job: SummaryJob) -> Pair:
    assert job.output
    output, prompt = job.output, job.final_prompt
    demonstration = prompt and prompt.demonstration
    return pair | {
        "prediction": output.text.strip(),
        "finish": output.finish,
        "cause": output.cause,
        "chunks": job.chunk_count,
        "shortened": prompt and prompt.truncation,
        "demonstration_id": demonstration and demonstration["id"],
        "demonstration_characters": len(demonstration["source"]) if demonstration else 0,
        "prompt_tokens": output.prompt_tokens,
        "tokens": output.tokens,
        "seconds": output.seconds,
    }


def has_result(row: Pair) -> bool:
    return row.get("finish") not in NO_RESULT_FINISH_REASONS


def has_different_input(row: Pair, other: Pair) -> bool:
    """Return whether two systems got different chunks or demonstrations for a document, if both recorded theirs."""
    return "chunks" in row and "chunks" in other and any(row.get(name) != other.get(name) for name in _INPUT_COLUMNS)


def read_predictions(names: SourceNames, settings: PairSettings, required: Sequence[str]) -> Sequence[Pair]:
    """Read pairs with a `prediction`, and the metadata columns as strings if `summarize` wrote the table."""
    pairs = spool_pairs(names, settings, ["prediction", *required], _METADATA_COLUMNS)
    if (filled_count := sum("finish" in pair for pair in pairs)) not in (0, len(pairs)):
        raise VocabRayError(
            f"The column 'finish' is filled in {filled_count:,} of {len(pairs):,} rows; fill it in all rows or none."
        )
    return pairs


def _sort_by_id(rows: Sequence[Pair]) -> Sequence[Pair]:
    ids = [str(row["id"]) for row in rows]
    return select_records(rows, array("q", sorted(range(len(ids)), key=ids.__getitem__)))


def read_systems(predictions: SourceNames, settings: PairSettings, required: Sequence[str]) -> SystemPredictions:
    """Read one system from each file, labeled by the file's name."""
    paths = normalize_names(predictions)
    if not paths or len(set(paths)) < len(paths):
        raise VocabRayError("Give each file of predictions once.")
    names = get_source_labels(paths)
    tables = [read_predictions(path, settings, required) for path in paths]
    if len(tables) > 1:
        tables = list(map(_sort_by_id, tables))
    for name, rows in zip(names[1:], tables[1:], strict=True):
        shared_columns = {"source", "summary"} & rows[0].keys() & tables[0][0].keys()
        if len(rows) != len(tables[0]) or any(
            str(row["id"]) != str(first["id"]) or any(row[key] != first[key] for key in shared_columns)
            for row, first in zip(rows, tables[0], strict=True)
        ):
            raise VocabRayError(f"{name} and {names[0]} hold different ids or documents, so they cannot be compared.")
    return dict(zip(names, tables, strict=True))


def select_rows(systems: SystemPredictions, indices: Sequence[int]) -> SystemPredictions:
    return {name: select_records(rows, indices) for name, rows in systems.items()}


def exclude_unanswered(systems: SystemPredictions) -> tuple[SystemPredictions, dict[str, dict[str, int]]]:
    """Drop from every system the documents that any system has no result for.

    Returns:
        The remaining rows and, for each system, its `unanswered` count and the common `excluded` count.
    """
    flags = {name: list(map(has_result, rows)) for name, rows in systems.items()}
    indices = [index for index, values in enumerate(zip(*flags.values(), strict=True)) if all(values)]
    if not indices:
        raise VocabRayError("No document has a summary from every system, so there is nothing to compare.")
    counts = {
        name: {"unanswered": values.count(False), "excluded": len(values) - len(indices)}
        for name, values in flags.items()
    }
    return select_rows(systems, indices), counts


def sample_indices(count: int, settings: SampleSettings) -> list[int]:
    return sorted(Random(settings.seed).sample(range(count), min(settings.documents or count, count)))


def sample_systems(systems: SystemPredictions, settings: SampleSettings) -> SystemPredictions:
    return {name: select_records(rows, sample_indices(len(rows), settings)) for name, rows in systems.items()}


def compute_mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def compute_score_differences(scores: Scores, baseline: Scores) -> ScoreDifferences:
    return {
        name: compute_paired_difference(values, baseline[name]) for name, values in scores.items() if name in baseline
    }


def build_score_result(scores: Mapping[str, Scores], counts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return one system's means, or several under `systems`, each compared with the first."""
    results = {
        name: dict(counts[name]) | {key: compute_mean(values) for key, values in system_scores.items()}
        for name, system_scores in scores.items()
    }
    first, *others = scores
    for name in others:
        results[name]["versus_first"] = compute_score_differences(scores[name], scores[first])
    return {"systems": results} if others else results[first]


def write_scores(systems: SystemPredictions, scores: Mapping[str, Scores], path: Path) -> None:
    rows = (
        {"system": name, "id": row["id"], **{key: values[index] for key, values in scores[name].items()}}
        for name in systems
        for index, row in enumerate(next(iter(systems.values())))
    )
    write_pairs(spool_records(rows), path)


def compute_systems_fingerprint(systems: SystemPredictions) -> str:
    """Hash what scores and ratings depend on, which excludes timings."""
    return compute_records_fingerprint(
        [name, *map(row.get, ("source", "query", "summary", "prediction"))] for name in systems for row in systems[name]
    )
