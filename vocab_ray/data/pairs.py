"""Reading tables of documents and summaries, and writing them as Parquet or JSONL."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from vocab_ray.data.columns import CandidateColumns, MissingColumnError, OptionalColumn, is_blank
from vocab_ray.data.conversations import join_contents, read_conversation_rows
from vocab_ray.data.deduplication import compute_boilerplate_limit
from vocab_ray.data.grouping import GROUP_COLUMNS, normalize_group, normalize_inferred_group
from vocab_ray.data.settings import PairSettings
from vocab_ray.data.sources import SourceFile, find_tables
from vocab_ray.data.tables import read_rows
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress
from vocab_ray.storage.files import SourceNames, compute_fingerprint, translate_read_errors, write_file_atomically
from vocab_ray.storage.records import (
    BATCH_CHARACTERS,
    batch_records,
    map_records,
    spool_records,
)

# One row, under the standard names: `id`, and whichever of `source`, `summary`, `prediction`, `query` and `group` the
# table has. `read_conversation_pairs` adds `messages` and `location`.
Pair = dict[str, Any]

OUTPUT_SUFFIXES = (".parquet", ".jsonl")
MAX_TEXT_CHARACTERS = 5_000_000
_ROW_GROUP_LIMITS = (2**14, 4 * BATCH_CHARACTERS)  # rows and characters
_TEXT_COLUMNS = ("source", "summary", "prediction", "query")


def read_pairs(names: SourceNames, settings: PairSettings, required: Sequence[str]) -> list[Pair]:
    """Load the pairs of `spool_pairs` into memory."""
    return list(spool_pairs(names, settings, required))


def spool_pairs(
    names: SourceNames, settings: PairSettings, required: Sequence[str], extra_columns: Sequence[str] = ()
) -> Sequence[Pair]:
    """Read pairs into a temporary file. Every `required` column must be filled, though `prediction` may be empty.

    A pair also has its values of `extra_columns` that are not blank, as strings, if the first of them is one.
    """
    files = find_tables(names)
    # `group` comes first, because `split` writes the groups that it used under that name.
    inferred = CandidateColumns.from_candidates(("group", *GROUP_COLUMNS))
    ids: list[Any] = []
    filled_columns, groups = set(required), set()

    def read_files() -> Iterator[Pair]:
        for file in files:
            if not file.is_table:
                raise VocabRayError(f"{file.name} is plain text; give a table with the columns {', '.join(required)}.")
            with translate_read_errors(file.name, settings.encoding):
                for pair in _read_file_pairs(file, settings, required, inferred, extra_columns):
                    ids.append(pair.pop("id"))
                    filled_columns.update(name for name, value in pair.items() if value)
                    groups.add(pair["group"])
                    yield pair

    if not (pairs := spool_records(read_files())):
        raise VocabRayError(f"{files[0].name} has no rows.")
    _log_inferred_groups(inferred, groups)
    return map_records(
        lambda value, pair: {"id": value, **{name: pair[name] for name in pair if name in filled_columns}},
        _normalize_ids(ids),
        pairs,
    )


def _normalize_ids(ids: Sequence[Any]) -> Sequence[int | str]:
    if all(map(is_blank, ids)):
        return range(1, len(ids) + 1)
    if all(type(value) is int and abs(value) < 2**63 for value in ids):
        return ids
    return ["" if is_blank(value) else str(value).strip() for value in ids]


def _read_file_pairs(
    file: SourceFile,
    settings: PairSettings,
    required: Sequence[str],
    inferred_column: CandidateColumns,
    extra_columns: Sequence[str],
) -> Iterator[Pair]:
    columns = {}
    for name in (*_TEXT_COLUMNS, "id"):
        column = getattr(settings, f"{name}_column") or name
        columns[name] = column if name in required or column != name else OptionalColumn(column)
    if settings.group_column != "":
        columns["group"] = settings.group_column or inferred_column
    normalize = normalize_group if settings.group_column else normalize_inferred_group
    non_empty_columns = [name for name in required if name != "prediction"] + ["group"] * bool(settings.group_column)
    for row_number, all_cells in read_rows(
        file, [*columns.values(), *map(OptionalColumn, extra_columns)], settings.encoding
    ):
        cells, extra_cells = all_cells[: len(columns)], all_cells[len(columns) :]
        if all(map(is_blank, cells)):
            continue
        pair, location = dict(zip(columns, cells, strict=True)), f"{file.name}, row {row_number},"
        pair |= {name: parse_text_cell(pair[name], f"{location} {columns[name]!r}") for name in _TEXT_COLUMNS}
        pair["group"] = normalize(pair.get("group"))
        if empty := next((name for name in non_empty_columns if not pair[name]), None):
            raise VocabRayError(f"{location} has nothing under {columns[empty]!r}; fill it in or remove the row.")
        if extra_cells and not is_blank(extra_cells[0]):
            pair |= {
                name: str(cell) for name, cell in zip(extra_columns, extra_cells, strict=True) if not is_blank(cell)
            }
        yield pair


def read_conversation_pairs(
    names: SourceNames, settings: PairSettings, missing_column: MissingColumnError
) -> Sequence[Pair]:
    """Read tables for which `spool_pairs` raised `missing_column`, as one pair for each assistant turn.

    A pair's `messages` precede its `summary`, and `location` names its row. All turns of a row have the same `source`.
    """
    group_column = settings.group_column or CandidateColumns.from_candidates(("group", *GROUP_COLUMNS))
    if not (rows := spool_records(_read_conversations(names, settings, group_column, missing_column))):
        raise VocabRayError("The tables hold no conversation.")
    if isinstance(group_column, CandidateColumns):
        _log_inferred_groups(group_column, {row["group"] for row in rows})
    # A shared system prompt or instruction would make all short conversations near-duplicates of each other.
    counts = Counter(hash(message) for row in rows for message in set(row["messages"]))
    max_count = compute_boilerplate_limit(len(rows))

    def split_turns(row: Pair) -> Iterator[Pair]:
        messages = row["messages"]
        prompts = (message for message in messages if not message.is_answer and counts[hash(message)] <= max_count)
        source = join_contents(prompts) or join_contents(messages)
        for index, message in enumerate(messages):
            if message.is_answer:
                yield row | {"messages": messages[:index], "source": source, "summary": message.content}

    return spool_records(pair for row in rows for pair in split_turns(row))


def _read_conversations(
    names: SourceNames, settings: PairSettings, group_column: str, missing_column: MissingColumnError
) -> Iterator[Pair]:
    normalize = normalize_group if settings.group_column else normalize_inferred_group
    for file in find_tables(names):
        with translate_read_errors(file.name, settings.encoding):
            for number, (text, cell) in read_conversation_rows(file, [group_column], settings.encoding, missing_column):
                location, group = f"{file.name}, row {number},", "" if settings.group_column == "" else normalize(cell)
                if not text:
                    continue
                if not any(message.is_answer for message in text.messages):
                    raise VocabRayError(f"{location} has no assistant message to train on; add one or remove the row.")
                if settings.group_column and not group:
                    raise VocabRayError(f"{location} has nothing under {group_column!r}; fill it in or remove the row.")
                parse_text_cell(text, location)
                yield {"messages": text.messages, "group": group, "location": location}


def _log_inferred_groups(column: CandidateColumns, groups: set[str]) -> None:
    if column.match and (count := len(groups - {""})):
        log_progress(f"The column {column.match} gives {count:,} groups; --group-column names another, or '' for none")


def normalize_text(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def parse_text_cell(cell: object, location: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise VocabRayError(f"{location} holds {type(cell).__name__}, not text.")
    text = "" if cell is None or cell != cell else normalize_text(str(cell))
    if len(text) > MAX_TEXT_CHARACTERS:
        raise VocabRayError(f"{location} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    return text


def collect_pair_texts(pairs: Sequence[Pair]) -> list[str]:
    """Return the distinct documents and reference summaries."""
    return sorted({pair[name] for pair in pairs for name in ("source", "summary") if pair.get(name)})


def write_pairs(pairs: Sequence[Pair], path: Path) -> None:
    """Write a file that only its owner can read, since pairs are whole documents."""
    with write_file_atomically(path) as partial:
        partial.unlink(missing_ok=True)
        partial.touch(0o600, exist_ok=False)
        if path.suffix.lower() == ".parquet":
            _write_parquet(pairs, partial)
        else:
            with partial.open("wb") as file:
                file.writelines(orjson.dumps(pair) + b"\n" for pair in pairs)


def _write_parquet(pairs: Sequence[Pair], path: Path) -> None:
    # A column may be None throughout a batch, so its type takes a pass of its own.
    schemas = [pa.Table.from_pylist(batch).schema for batch in batch_records(pairs, *_ROW_GROUP_LIMITS)]
    schema = pa.unify_schemas(schemas or [pa.schema([])], promote_options="permissive")
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for batch in batch_records(pairs, *_ROW_GROUP_LIMITS):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def spool_written_pairs(path: Path) -> Sequence[Pair]:
    """Read a Parquet file of `write_pairs` as it is."""
    file = pq.ParquetFile(path, pre_buffer=False)
    return spool_records(row for index in range(file.num_row_groups) for row in file.read_row_group(index).to_pylist())


def compute_document_key(pair: Pair) -> str:
    """Return a hash that is equal for pairs with the same source and query."""
    return compute_fingerprint(pair["source"], pair.get("query", ""))
