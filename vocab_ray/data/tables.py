"""Reading named columns from CSV, Excel, JSON, Parquet and Arrow files, one row at a time."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

import pyarrow as pa
import pyarrow.parquet as pq

from vocab_ray.data.columns import (
    HEADER_SEARCH_ROWS,
    MAX_ROW_CHARACTERS,
    Row,
    find_column_indices,
    has_columns,
    make_long_row_error,
    read_bounded_lines,
    read_rows_after_header,
    select_cells,
)
from vocab_ray.data.json_records import read_json_rows
from vocab_ray.data.sources import SourceFile
from vocab_ray.data.workbooks import read_workbook_rows
from vocab_ray.errors import VocabRayError

_DELIMITERS = ",;\t|"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_BATCH_ROWS = 256


def read_rows(
    file: SourceFile, columns: Sequence[str], encoding: str | None, *, ignore_other_sheets: bool = False
) -> Iterator[Row]:
    """Yield each row's values of `columns`. See `read_workbook_rows` for `ignore_other_sheets`."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    match file.format:
        case "csv" if file.suffix == ".tsv" and _has_one_row_per_line(file, encoding):
            lines = (line.rstrip("\n").split("\t") for line in read_bounded_lines(file, encoding))
            rows = ([_unquote_cell(cell) for cell in cells] for cells in lines)
            yield from read_rows_after_header(file.name, enumerate(rows, 1), columns)
        case "csv":
            yield from _read_csv_rows(file, read_bounded_lines(file, encoding), columns)
        case "xlsx":
            yield from read_workbook_rows(file, columns, ignore_other_sheets=ignore_other_sheets)
        case "jsonl" | "json":
            yield from read_json_rows(file, columns, encoding)
        case _:
            yield from _read_arrow_rows(file, columns)


def _has_one_row_per_line(file: SourceFile, encoding: str | None) -> bool:
    """Detect unquoted TSV, as databases write it. A CSV parser would merge the rows after a stray quote."""
    tab_counts = {line.count("\t") for line in read_bounded_lines(file, encoding) if line.strip()}
    if len(tab_counts) != 1 or tab_counts == {0}:
        return False
    with suppress(csv.Error):
        reader = csv.reader(read_bounded_lines(file, encoding), delimiter="\t", strict=True)
        if ends := [reader.line_num for cells in reader if any("\n" in cell and "\t" in cell for cell in cells)]:
            raise VocabRayError(
                f"{file.name} has quotes around lines up to {ends[0]} that could be one row or several; save it as CSV."
            )
    return True


def _unquote_cell(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _read_csv_rows(file: SourceFile, lines: Iterator[str], columns: Sequence[str]) -> Iterator[Row]:
    first_rows = list(islice(lines, HEADER_SEARCH_ROWS))
    default_delimiter = "\t" if file.suffix == ".tsv" else ","
    # Use the delimiter that splits the header into the requested columns; csv.Sniffer is unreliable on prose.
    delimiters = (
        delimiter
        for line in first_rows
        for delimiter in default_delimiter + _DELIMITERS
        if has_columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []), columns)
    )
    header_delimiter = next(delimiters, None)
    # Without a matching header the delimiter may be wrong, and a quoting error would hide the missing column.
    reader = csv.reader(
        chain(first_rows, lines),
        delimiter=header_delimiter or default_delimiter,
        strict=header_delimiter is not None,
        skipinitialspace=True,
    )
    try:
        yield from read_rows_after_header(file.name, ((reader.line_num, cells) for cells in reader), columns)
    except csv.Error as error:
        if "field limit" in str(error):
            raise make_long_row_error(f"{file.name}, the quoted field that includes line {reader.line_num},") from None
        raise VocabRayError(f"{file.name}, line {reader.line_num}, has unbalanced quotes ({error}).") from None


def _read_arrow_rows(file: SourceFile, columns: Sequence[str]) -> Iterator[Row]:
    with file.open() as stream:
        is_ipc_file = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    with file.open() as stream:
        if file.format == "parquet":
            source = pq.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
        else:
            source = (pa.ipc.open_file if is_ipc_file else pa.ipc.open_stream)(stream)
        header = (source.schema_arrow if file.format == "parquet" else source.schema).names
        names = select_cells(header, find_column_indices(file.name, header, columns))
        if file.format == "parquet":
            batches = source.iter_batches(batch_size=_ARROW_BATCH_ROWS, columns=list(set(names) - {None}))
        else:
            batches = map(source.get_batch, range(source.num_record_batches)) if is_ipc_file else source
        slices = (
            batch.slice(start, _ARROW_BATCH_ROWS)
            for batch in batches
            for start in range(0, len(batch), _ARROW_BATCH_ROWS)
        )
        values = ([[None] * len(part) if name is None else part[name].to_pylist() for name in names] for part in slices)
        yield from enumerate((row for part in values for row in zip(*part, strict=True)), 1)
