"""What the readers of all table formats share: matching columns to a header, and the limit on a row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from vocab_ray.data.sources import SourceFile
from vocab_ray.errors import VocabRayError

# The row number as an editor shows it, and the values of the requested columns.
Row = tuple[int, Sequence[Any]]

HEADER_SEARCH_ROWS = 30
# A row of CSV or JSON is parsed whole, which takes several times its size in memory.
MAX_ROW_CHARACTERS = 50_000_000
# Without a header the first row is a record, so a message shows only the names that consist of these words.
_COLUMN_WORDS = (
    "abstract|answer|article|author|body|case|category|clean|clinical|code|comment|completion|content|context|"
    "conversation|data|date|definition|description|dialogue|discharge|doc|document|file|finding|free|full|generated|"
    "group|highlight|id|impression|index|input|instruction|item|judgment|label|letter|message|mrn|name|narrative|note|"
    "number|opinion|output|passage|patient|prediction|prompt|query|question|raw|record|reference|report|response|row|"
    "sentence|source|src|subject|summary|target|term|text|tgt|time|title|transcription|type|url|value"
)
_COMMON_COLUMN_NAME = re.compile(f"(({_COLUMN_WORDS})s?[ _.-]?){{1,4}}", re.IGNORECASE)


class MissingColumnError(VocabRayError):
    """A table with the column names `header` lacks the required `column`. It precedes the first row."""

    column: str
    header: Sequence[object]


class OptionalColumn(str):
    """The name of a column that a file may lack; its values are then None."""


class CandidateColumns(OptionalColumn):
    """The first of several optional columns that a file has. Reading sets `match` to that name, or to None."""

    match: str | None = None
    candidates: Sequence[str]

    @classmethod
    def from_candidates(cls, candidates: Sequence[str]) -> "CandidateColumns":
        column = cls(candidates[0])
        column.candidates = candidates
        return column

    def find_index(self, header: Sequence[object]) -> int | None:
        """Ignore letter case and separators, so that PatientID matches patient_id."""
        indices = {re.sub(r"[\W_]", "", str(name)).casefold(): index for index, name in enumerate(header)}
        self.match = next((name for name in self.candidates if name.replace("_", "") in indices), None)
        return None if self.match is None else indices[self.match.replace("_", "")]


def make_long_row_error(location: str) -> VocabRayError:
    return VocabRayError(
        f"{location} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters for a row; "
        "divide it, or save the document as a .txt file, which has no limit."
    )


def _normalize_column_name(name: object) -> str:
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def has_columns(header: Iterable[object], columns: Sequence[str]) -> bool:
    return {_normalize_column_name(name) for name in columns if not isinstance(name, OptionalColumn)} <= set(
        map(_normalize_column_name, header)
    )


def find_column_indices(location: str, header: Sequence[object], columns: Sequence[str]) -> list[int | None]:
    """Return the index of each of `columns` in `header`, ignoring letter case and spacing."""
    indices: list[int | None] = []
    for column in columns:
        if isinstance(column, CandidateColumns):
            indices.append(column.find_index(header))
            continue
        matches = [index for index, name in enumerate(header) if name == column]
        matches = matches or [
            index for index, name in enumerate(header) if _normalize_column_name(name) == _normalize_column_name(column)
        ]
        if len(matches) > 1:
            raise VocabRayError(f"{location} has {len(matches)} columns named {column!r}; rename all but one.")
        if not matches and not isinstance(column, OptionalColumn):
            raise _make_missing_column_error(location, header, column)
        indices.append(matches[0] if matches else None)
    return indices


def _make_missing_column_error(location: str, header: Sequence[object], column: str) -> MissingColumnError:
    names = [str(name).strip() for name in header if not is_blank(name)]
    shown_names = [name for name in names if _COMMON_COLUMN_NAME.fullmatch(name)][:20]
    others = f" and {len(names) - len(shown_names)} more" * (len(names) > len(shown_names))
    hint = f" (it has {', '.join(shown_names)}{others})" if shown_names else ""
    advice = "name the right one with its --…-column option" + ", or add a header if it has none" * (not shown_names)
    error = MissingColumnError(f"{location} has no column {column!r}{hint}; {advice}.")
    error.column, error.header = column, header
    return error


def select_cells(cells: Sequence[Any], indices: Sequence[int | None]) -> list[Any]:
    return [None if index is None or index >= len(cells) else cells[index] for index in indices]


def is_blank(cell: object) -> bool:
    """Return whether `cell` is None, NaN or whitespace."""
    return not cell or cell.isspace() if isinstance(cell, str) else cell is None or cell != cell


def read_rows_after_header(location: str, rows: Iterator[Row], columns: Sequence[str]) -> Iterator[Row]:
    non_blank_rows = (row for row in rows if not all(map(is_blank, row[1])))
    first_rows = list(islice(non_blank_rows, HEADER_SEARCH_ROWS))
    if not first_rows:
        return
    start = next((index for index, (_, cells) in enumerate(first_rows) if has_columns(cells, columns)), 0)
    header = first_rows[start][1]
    indices = find_column_indices(location, header, columns)
    for number, cells in chain(first_rows[start + 1 :], non_blank_rows):
        if not all(map(is_blank, cells[len(header) :])):
            raise VocabRayError(
                f"{location}, row {number}, has {len(cells)} fields under a header of {len(header)}; "
                "put text that contains the separator in double quotes."
            )
        if cells != header:  # concatenated exports repeat the header
            yield number, select_cells(cells, indices)


def read_bounded_lines(file: SourceFile, encoding: str | None) -> Iterator[str]:
    """Yield the lines of a table, without loading one that exceeds MAX_ROW_CHARACTERS."""
    with file.open_text(encoding) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise make_long_row_error(f"{file.name}, line {number},")
            yield line
