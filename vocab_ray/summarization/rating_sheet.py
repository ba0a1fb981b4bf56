"""A workbook for blind human rating of summaries."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from vocab_ray.data.columns import is_blank
from vocab_ray.data.pairs import Pair
from vocab_ray.data.sources import SourceFile
from vocab_ray.data.tables import read_rows
from vocab_ray.errors import VocabRayError
from vocab_ray.storage.files import translate_read_errors
from vocab_ray.summarization.judging import RATING_CHOICES, RUBRICS, format_rubric

_MAX_CELL_CHARACTERS = 16_000  # Excel's limit is twice this, and counts some characters twice
_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_sheet(items: Mapping[str, Pair], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.styles import Alignment, Font
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    # A text that exceeds one cell continues in the next column.
    headings = {"query": "question", "source": "document", "prediction": "summary"}
    header, columns = ["item"], [list(items)]
    for name, heading in headings.items():
        texts = [_INVALID_XML_CHARACTERS.sub(" ", row.get(name, "")) for row in items.values()]
        for index, start in enumerate(range(0, max(*map(len, texts), name != "query"), _MAX_CELL_CHARACTERS)):
            header.append(f"{heading}, part {index + 1}" if index else heading)
            columns.append([text[start : start + _MAX_CELL_CHARACTERS] for text in texts])
    workbook = Workbook()
    sheet = workbook.worksheets[0]
    sheet.title, sheet.freeze_panes = "Ratings", "B2"
    for values in ([*header, *RUBRICS], *zip(*columns, strict=True)):
        sheet.append(list(values))
    for column in range(1, len(header) + len(RUBRICS) + 1):
        sheet.column_dimensions[get_column_letter(column)].width = 80 if 1 < column <= len(header) else 13
    first, last = get_column_letter(len(header) + 1), get_column_letter(len(header) + len(RUBRICS))
    validation = DataValidation("whole", "1", "5", operator="between", allow_blank=True, showErrorMessage=True)
    validation.add(f"{first}2:{last}{len(items) + 1}")
    sheet.add_data_validation(validation)

    guide = workbook.create_sheet("How to rate")
    guide.append(["Quality", "Read the document, then give its summary a whole number from 1 to 5 for each quality."])
    for criterion in RUBRICS:
        guide.append([criterion, format_rubric(criterion)])
    guide.column_dimensions["A"].width, guide.column_dimensions["B"].width = 14, 100
    for cell in (cell for row in (*sheet.iter_rows(), *guide.iter_rows()) for cell in row if cell.value):
        cell.data_type = "s"  # a summary that starts with = is not a formula
        cell.quotePrefix = True
        cell.alignment, cell.font = Alignment(wrap_text=True, vertical="top"), Font(bold=cell.row == 1)
    workbook.save(path)


def read_sheet(file: SourceFile, encoding: str | None) -> Iterator[tuple[int, str, dict[str, int | None]]]:
    """Yield each row's number, item code and ratings. A blank rating is None."""
    with translate_read_errors(file.name, encoding):
        for number, (item, *cells) in read_rows(file, ["item", *RUBRICS], encoding, ignore_other_sheets=True):
            ratings = {}
            for name, cell in zip(RUBRICS, cells, strict=True):
                text = None if is_blank(cell) else str(cell).strip().removesuffix(".0")
                if text not in (None, *RATING_CHOICES):
                    raise VocabRayError(
                        f"{file.name}, row {number}: {name} must be a whole number from 1 to 5, or empty."
                    )
                ratings[name] = int(text) if text else None
            yield number, str(item).strip(), ratings
