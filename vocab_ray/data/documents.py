"""Files as a stream of documents, each with the group (patient, case, file) that it belongs to."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import batched
from typing import IO

from vocab_ray.data import grouping
from vocab_ray.data.columns import CandidateColumns, MissingColumnError, Row, is_blank
from vocab_ray.data.conversations import MESSAGE_COLUMNS, ConversationText, parse_messages, read_conversation_rows
from vocab_ray.data.extraction import extract_text
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.data.sources import SourceFile
from vocab_ray.data.tables import read_rows
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress
from vocab_ray.storage.files import translate_read_errors

# A group of None makes the text its own group, so that exact copies count once. The text may be a `ConversationText`.
Document = tuple[str, str | None]

MAX_DOCUMENT_CHARACTERS = 2**18
_PASSAGE_CHARACTERS = 4096
# A single text file has no record boundaries, so consecutive passages are conservatively grouped.
_PASSAGES_PER_GROUP = 8
_GROUP_CHARACTERS = _PASSAGES_PER_GROUP * _PASSAGE_CHARACTERS
# A text file with this share of the corpus's bytes is read as if it were the only file.
_DOMINANT_FILE_SHARE = 0.9


def read_documents(files: Sequence[SourceFile], settings: CorpusSettings) -> "DocumentReader":
    return DocumentReader(files, settings)


class DocumentReader:
    """Yields every document without its outer whitespace, a very long one in parts. A blank row yields ''."""

    def __init__(self, files: Sequence[SourceFile], settings: CorpusSettings) -> None:
        self._files, self._settings = files, settings
        self._directory_groups = grouping.infer_directory_groups(files) if settings.group_column is None else {}
        self._is_usable_column: dict[str, bool] = {}

    @property
    def has_only_file_groups(self) -> bool:
        """Whether documents are grouped only by default, by their file, and not by patient or case."""
        is_text = not any(file.is_table for file in self._files)
        return is_text and self._settings.text_unit is None and not self._directory_groups

    def __iter__(self) -> Iterator[Document]:
        if self._directory_groups:
            count = len(set(self._directory_groups.values()))
            log_progress(
                f"Grouping files by their {count:,} directories, as patients or cases; --group-column '' turns this off"
            )
        for file in self._files:
            directory = self._directory_groups.get(file.path)
            with translate_read_errors(file.name, self._settings.encoding):
                if not file.is_table:
                    for text, group in self._read_text(file):
                        if "\0" in text:
                            raise UnicodeError
                        yield from _split_long_document(text.strip(), directory or group)
                else:
                    for text, group in self._read_table(file):
                        yield from _split_long_document(text, group or directory)

    @cached_property
    def _total_bytes(self) -> int:
        return sum(file.get_size() for file in self._files)

    def _read_text(self, file: SourceFile) -> Iterator[Document]:
        if self._settings.group_column:
            raise VocabRayError(f"{file.name} is not a table, so it has no column {self._settings.group_column!r}.")
        unit = self._settings.text_unit or ("grouped passage" if len(self._files) == 1 else "file")
        open_text: Callable[[], IO[str]] = partial(file.open_text, self._settings.encoding)
        if file.format == "document":
            open_text = partial(io.StringIO, extract_text(file))
        with open_text() as text:
            if unit == "line":
                yield from ((line, None) for line in text)
            elif unit == "passage":
                yield from ((passage, None) for passage in _read_blocks(text, _PASSAGE_CHARACTERS))
            elif unit == "grouped passage":
                yield from _read_grouped_passages(text)
            elif len(first_block := next(_read_blocks(text, MAX_DOCUMENT_CHARACTERS), "")) < MAX_DOCUMENT_CHARACTERS:
                yield from [(first_block, first_block.strip())] if first_block else []
            else:
                yield from self._read_long_text(file, open_text, first_block.strip()[:_GROUP_CHARACTERS])

    def _read_long_text(self, file: SourceFile, open_text: Callable[[], IO[str]], group: str) -> Iterator[Document]:
        is_dominant = file.get_size() > _DOMINANT_FILE_SHARE * self._total_bytes
        with open_text() as text:
            if is_dominant and self._settings.text_unit is None:
                yield from _read_grouped_passages(text)
            else:
                yield from ((block, group) for block in _read_blocks(text, _GROUP_CHARACTERS))

    def _read_table(self, file: SourceFile) -> Iterator[Document]:
        text_column, group_column = self._settings.text_column, self._settings.group_column
        inferred = CandidateColumns.from_candidates(grouping.GROUP_COLUMNS)
        for number, (text, value) in self._read_rows(file, group_column or inferred):
            is_message_list = isinstance(text, list) and text and isinstance(text[0], dict)
            if is_message_list or text_column in MESSAGE_COLUMNS:
                messages = parse_messages(text, f"{file.name}, row {number}, column {text_column!r}")
                text = ConversationText.from_messages(messages)
            if is_blank(text):
                yield "", None
                continue
            if file.format == "xlsx" and not isinstance(text, str):
                text = str(text)  # Excel infers a cell's type from its text
            if not isinstance(text, str):
                advice = "; from pandas, write it with orient='records'" * isinstance(text, dict)
                raise VocabRayError(
                    f"{file.name}, row {number}: {text_column!r} holds {type(text).__name__}, not text{advice}."
                )
            group = None
            if group_column:
                if not (group := grouping.normalize_group(value)):
                    raise VocabRayError(
                        f"{file.name}, row {number}, has no {group_column!r}; every document needs its group."
                    )
            elif group_column is None and inferred.match and self._should_group_by(inferred.match):
                group = grouping.normalize_inferred_group(value) or None
            if not isinstance(text, ConversationText):
                # A search for one character is several times as fast as one for two.
                text = (text.replace("\r\n", "\n") if "\r" in text else text).strip()
            yield text, group

    def _read_rows(self, file: SourceFile, group_column: str) -> Iterator[Row]:
        """Yield each row's text and group. A table without the default text column may hold conversations."""
        try:
            yield from read_rows(file, [self._settings.text_column, group_column], self._settings.encoding)
        except MissingColumnError as error:
            if error.column != CorpusSettings().text_column:
                raise
            yield from read_conversation_rows(file, [group_column], self._settings.encoding, error)

    def _should_group_by(self, column: str) -> bool:
        if column not in self._is_usable_column:
            min_count = grouping.MIN_AMBIGUOUS_GROUP_COUNT if column == "group" else grouping.MIN_GROUP_COUNT
            self._is_usable_column[column] = self._has_distinct_values(column, min_count)
            if self._is_usable_column[column]:
                log_progress(f"Grouping rows by the column {column}; --group-column names another, or '' for none")
            else:
                log_progress(
                    f"Not grouping rows by the column {column}, which has fewer than {min_count} distinct values"
                )
        return self._is_usable_column[column]

    def _has_distinct_values(self, column: str, min_count: int) -> bool:
        values = {""}
        for file in (file for file in self._files if file.is_table):
            with translate_read_errors(file.name, self._settings.encoding):
                for _, (_, value) in self._read_rows(file, CandidateColumns.from_candidates([column])):
                    values.add(grouping.normalize_inferred_group(value))
                    if len(values) > min_count:
                        return True
        return False


def _split_long_document(text: str, group: str | None) -> Iterator[Document]:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        group = group or text[:MAX_DOCUMENT_CHARACTERS]
    start = 0
    while len(text) - start > MAX_DOCUMENT_CHARACTERS:
        limit = start + MAX_DOCUMENT_CHARACTERS
        end = space if (space := text.rfind(" ", start + 1, limit)) > 0 else limit
        yield text[start:end], group
        start = end
    yield text[start:] if start else text, group  # a slice of a `ConversationText` has no messages


def _read_blocks(text: IO[str], size: int) -> Iterator[str]:
    while block := text.read(size):
        yield block + text.readline(MAX_DOCUMENT_CHARACTERS)


def _read_grouped_passages(text: IO[str]) -> Iterator[Document]:
    for group in batched(_read_blocks(text, _PASSAGE_CHARACTERS), _PASSAGES_PER_GROUP):
        yield from ((passage, group[0].strip()) for passage in group)
