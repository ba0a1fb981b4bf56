"""Reading the rows of an Excel workbook, as Excel displays them."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import islice
from typing import Any

from vocab_ray.data.columns import HEADER_SEARCH_ROWS, Row, has_columns, is_blank, read_rows_after_header
from vocab_ray.data.sources import SourceFile
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress

# A sheet with a longer cell may hold documents, and not only a title or a table of codes.
_MAX_LABEL_CHARACTERS = 100


class _NoValue(Enum):
    ERROR = auto()  # such as #N/A
    UNCALCULATED_FORMULA = auto()


def read_workbook_rows(file: SourceFile, columns: Sequence[str], *, ignore_other_sheets: bool) -> Iterator[Row]:
    """Yield the rows of every sheet that has `columns`.

    Unless `ignore_other_sheets` is set, raise VocabRayError if another sheet looks like more of the same table.
    """
    with file.open() as stream:
        sheets = _load_sheets(stream, data_only=True)
        first_rows = {sheet: list(islice(sheet.values, HEADER_SEARCH_ROWS)) for sheet in sheets}
        selected = [sheet for sheet in sheets if any(has_columns(cells, columns) for cells in first_rows[sheet])]
        if selected and not ignore_other_sheets:
            widths = {_count_columns(first_rows[sheet]) for sheet in selected}
            for sheet in (sheet for sheet in sheets if sheet not in selected):
                _validate_skipped_sheet(f"{file.name}, sheet {sheet.title},", first_rows[sheet], widths, selected[0])
        for sheet in selected or sheets[:1]:
            location = f"{file.name}, sheet {sheet.title}"
            # A workbook has no delimiter errors, so cells to the right of the header are ignored.
            width = max(map(len, first_rows[sheet]), default=0)
            rows = ((*cells, *[None] * width)[:width] for cells in _read_values(file, sheet))
            for number, cells in read_rows_after_header(location, enumerate(rows, 1), columns):
                if _NoValue.UNCALCULATED_FORMULA in cells:
                    raise VocabRayError(
                        f"{location}, row {number}, has a formula without a stored result; save the workbook in Excel, "
                        "or store the cell as text if it only starts with =."
                    )
                yield number, [None if cell is _NoValue.ERROR else cell for cell in cells]


def _load_sheets(stream: Any, *, data_only: bool) -> list[Any]:
    import openpyxl

    sheets: list[Any] = openpyxl.load_workbook(stream, read_only=True, data_only=data_only).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers store dimensions that are too small
    return sheets


def _count_columns(rows: Sequence[Sequence[object]]) -> int:
    return max((sum(not is_blank(cell) for cell in cells) for cells in rows), default=0)


def _validate_skipped_sheet(
    location: str, rows: Sequence[Sequence[object]], widths: set[int], first_sheet: Any
) -> None:
    rows = [cells for cells in rows if not all(map(is_blank, cells))]
    has_long_text = any(len(str(cell)) > _MAX_LABEL_CHARACTERS for cells in rows for cell in cells)
    if len(rows) > 1 and (has_long_text or _count_columns(rows) in widths):
        raise VocabRayError(
            f"{location} has another header than the sheet {first_sheet.title}, so its rows would be lost; "
            "give it the same header, or remove it."
        )
    if rows:
        log_progress(f"{location} is not read, because it lacks the columns of the sheet {first_sheet.title}")


def _read_values(file: SourceFile, sheet: Any) -> Iterator[list[Any]]:
    from openpyxl.cell.read_only import EMPTY_CELL

    formula_rows = enumerate(_read_formulas(file, sheet.title))
    for row_index, cells in enumerate(sheet.rows):
        values = [_NoValue.ERROR if cell.data_type == "e" else cell.value for cell in cells]
        # Only a second parse tells a formatted empty cell from a formula that was never calculated.
        if empty := [i for i, cell in enumerate(cells) if cell is not EMPTY_CELL and _is_untyped_and_empty(cell)]:
            formulas = next(row for index, row in formula_rows if index == row_index)
            for index in empty:
                values[index] = None if formulas[index] is None else _NoValue.UNCALCULATED_FORMULA
        yield [_unescape(value) if isinstance(value, str) and "_x" in value else value for value in values]


def _unescape(text: str) -> str:
    """Decode escapes such as _x000D_. They are UTF-16 code units, so an emoji takes two."""
    from openpyxl.utils.escape import unescape

    return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_untyped_and_empty(cell: Any) -> bool:
    return cell.value is None and cell.data_type == "n"  # a formula whose result is "" has the type str


def _read_formulas(file: SourceFile, title: str) -> Iterator[Sequence[Any]]:
    with file.open() as stream:
        yield from next(sheet for sheet in _load_sheets(stream, data_only=False) if sheet.title == title).values
