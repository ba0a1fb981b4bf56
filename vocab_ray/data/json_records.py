"""Streaming the objects of a JSON file: one per line, in a list, or in a list under a key."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic_core import from_json

from vocab_ray.data.columns import (
    MAX_ROW_CHARACTERS,
    OptionalColumn,
    Row,
    find_column_indices,
    has_columns,
    is_blank,
    make_long_row_error,
    read_bounded_lines,
    select_cells,
)
from vocab_ray.data.sources import SourceFile
from vocab_ray.errors import VocabRayError

type _KeyPath = tuple[str, ...]

_BLOCK_CHARACTERS = 2**16
# A list under one of these holds the records even if the object around it has the requested columns too.
_WRAPPER_KEYS = ("data", "documents", "items", "records", "results", "rows")
_ADVICE = "give one object a line, or one list of objects"


def read_json_rows(file: SourceFile, columns: Sequence[str], encoding: str | None) -> Iterator[Row]:
    header, indices = None, []
    for number, record in _read_records(file, columns, encoding):
        if record is None:
            continue
        if not isinstance(record, dict):
            raise VocabRayError(f"{file.name}, row {number}, is not a JSON object.")
        if (keys := list(record)) != header:
            header, indices = keys, find_column_indices(f"{file.name}, row {number},", keys, columns)
            # Writers may omit an empty field, so only the first record must have every column.
            columns = [column if isinstance(column, OptionalColumn) else OptionalColumn(column) for column in columns]
        yield number, select_cells(list(record.values()), indices)


def _read_records(file: SourceFile, columns: Sequence[str], encoding: str | None) -> Iterator[tuple[int, Any]]:
    first_character = ""
    if file.format == "jsonl":
        with file.open_text(encoding) as text:
            first_character = text.read(_BLOCK_CHARACTERS).lstrip()[:1]
    if first_character == "{":
        return _read_lines(file, encoding)  # ten times as fast as the incremental parser
    return enumerate(read_json_list(file, _find_list(file, columns, encoding), encoding), 1)


def _read_lines(file: SourceFile, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_bounded_lines(file, encoding), 1):
        try:
            record = None if is_blank(line) else from_json(line, allow_inf_nan=True, cache_strings="keys")
        except ValueError:
            raise VocabRayError(f"{file.name}, line {number}, is not valid JSON; {_ADVICE}.") from None
        yield number, record


class _Parser:
    """json-stream over a file, with a limit on the size of each element that is loaded."""

    def __init__(self, file: SourceFile, encoding: str | None) -> None:
        self._file, self._encoding = file, encoding
        self._row_number, self._row_characters = 1, 0
        self._read_error: BaseException | None = None

    def _read_blocks(self) -> Iterator[str]:
        try:
            with self._file.open_text(self._encoding) as text:
                while block := text.read(_BLOCK_CHARACTERS):
                    if self._row_characters > MAX_ROW_CHARACTERS:
                        raise make_long_row_error(f"{self._file.name}, row {self._row_number},")
                    self._row_characters += len(block)
                    yield block
        except (Exception, KeyboardInterrupt) as error:  # the tokenizer would replace it with an OSError
            self._read_error = error

    @contextmanager
    def open_values(self) -> Iterator[Iterator[Any]]:
        """Yield the file's top-level values, as lazy lists and objects that can be read once."""
        import json_stream

        try:
            yield json_stream.load_many(self._read_blocks())
        except ValueError:  # its message may quote the file
            if not self._read_error:
                raise VocabRayError(
                    f"{self._file.name}, row {self._row_number}, is not valid JSON; {_ADVICE}."
                ) from None
        if self._read_error:
            raise self._read_error

    def read_elements(self, value: Any) -> Iterator[Any]:
        """Yield the elements of a lazy list, or else `value` itself, as standard types."""
        from json_stream import to_standard_types

        for element in value if _is_list(value) else [value]:
            yield to_standard_types(element)
            self._row_number, self._row_characters = self._row_number + 1, 0

    def walk_members(self, value: Any, path: _KeyPath = ()) -> Iterator[tuple[_KeyPath, Iterator[Any]]]:
        """Yield the path and `read_elements` of each member of nested objects. An object's own has no elements."""
        from json_stream.base import StreamingJSONObject

        if isinstance(value, StreamingJSONObject):
            yield path, iter(())
            for key, member in value.items():
                yield from self.walk_members(member, (*path, key))
        else:
            self._row_number = 1
            yield path, (elements := self.read_elements(value))
            deque(elements, maxlen=0)  # json-stream would skip the rest as one row


def read_json_list(file: SourceFile, path: _KeyPath, encoding: str | None) -> Iterator[Any]:
    """Yield the elements of the list at `path`, or the value there if it is no list, for each top-level value."""
    with (parser := _Parser(file, encoding)).open_values() as values:
        for value in values:
            members = parser.walk_members(value) if path else [(path, parser.read_elements(value))]
            yield from (element for member_path, elements in members if member_path == path for element in elements)


def _is_list(value: Any) -> bool:
    from json_stream.base import StreamingJSONList

    return isinstance(value, StreamingJSONList)


def _find_list(file: SourceFile, columns: Sequence[str], encoding: str | None) -> _KeyPath:
    """Return the keys under which a file of one object has its records, or () if they are at the top level."""
    keys: list[str] = []
    headers: dict[_KeyPath, list[str]] = {}
    with (parser := _Parser(file, encoding)).open_values() as values:
        if _is_list(first_value := next(values, None)):
            return ()
        for path, elements in parser.walk_members(first_value):
            keys += path if len(path) == 1 else ()
            if isinstance(element := next(elements, None), dict):
                headers[path] = list(element)
        if next(values, None) is not None:
            return ()
    paths = [path for path, header in headers.items() if has_columns(header, columns)]
    if has_columns(keys, columns):
        paths = [path for path in paths if path[-1].casefold() in _WRAPPER_KEYS]
    elif not paths and len(headers) == 1:
        paths = list(headers)  # reading it raises the error that lists its columns
    elif not paths and keys:
        find_column_indices(file.name, keys, columns)  # raises, without loading the object
    if len(paths) > 1:
        raise VocabRayError(f"{file.name} has {len(paths)} lists of records; save each one in a file of its own.")
    return paths[0] if paths else ()
