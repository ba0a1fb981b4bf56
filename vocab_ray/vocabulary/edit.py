"""`VocabularyEdit`, the only interface between token selection and the later stages."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vocab_ray.storage.files import read_versioned_json, write_json, write_text
from vocab_ray.vocabulary.tokenizer import ModelTokenizer, TokenizerSpec

FORMAT_VERSION = 2  # version 1 has no `is_read_only`
EDIT_FILE = "vocabulary_edit.json"
EDIT_TABLE_FILE = "vocabulary_edit.csv"

ADDED, PADDING, UNREACHABLE, UNDER_TRAINED = "added", "padding", "unreachable", "under-trained"
UNUSED = "unused"
DEAD_REASONS = (UNREACHABLE, UNDER_TRAINED, UNUSED)


@dataclass(frozen=True)
class ChangedRow:
    id: int
    token: str
    pieces: tuple[int, ...]  # base ids
    count: int  # occurrences in the training text, including those inside longer tokens
    retired: str | None
    reason: str  # why the row was available
    score: float | None = None  # in a unigram model


@dataclass(frozen=True)
class VocabularyEdit:
    base_rows: int
    rows: tuple[ChangedRow, ...]
    merges: tuple[tuple[str, str], ...]
    pre_tokenizer: TokenizerSpec | None = field(default=None, hash=False)
    # Whether invariants 3 and 4 are enforced. If not, their violations are only counted.
    is_strict: bool = True
    # Whether the model reads the new tokens but generates only base tokens.
    is_read_only: bool = False

    @cached_property
    def ids(self) -> list[int]:
        return [row.id for row in self.rows]

    @property
    def total_rows(self) -> int:
        return max(self.base_rows, max(self.ids, default=0) + 1)

    @property
    def added_rows(self) -> int:
        return self.total_rows - self.base_rows

    @cached_property
    def _pieces_by_id(self) -> dict[int, tuple[int, ...]]:
        return {row.id: row.pieces for row in self.rows}

    def expand_ids(self, ids: Iterable[int]) -> list[int]:
        """Replace each new token in `ids` with its base pieces."""
        return [piece for token_id in ids for piece in self._pieces_by_id.get(token_id, (token_id,))]

    def to_output_ids(self, ids: Iterable[int]) -> list[int]:
        """Return the ids with which the model generates the text that the adapted tokenizer encodes as `ids`."""
        return self.expand_ids(ids) if self.is_read_only else list(ids)

    def matches_base(self, base: ModelTokenizer) -> bool:
        tokens = base.tokens
        if base.is_unigram:
            return all(base.tokenize_entry(row.token) == row.pieces for row in self.rows)
        return all(max(row.pieces) < len(tokens) and base.join_tokens(row.pieces) == row.token for row in self.rows)

    def save(self, directory: Path, base: ModelTokenizer) -> None:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        write_json(directory / EDIT_FILE, {"format_version": FORMAT_VERSION, **fields})
        write_text(directory / EDIT_TABLE_FILE, self._format_csv(base))

    @classmethod
    def load(cls, directory: Path) -> "VocabularyEdit":
        stored = read_versioned_json(directory / EDIT_FILE, FORMAT_VERSION)
        rows = tuple(ChangedRow(**row | {"pieces": tuple(row["pieces"])}) for row in stored["rows"])
        merges = tuple((left, right) for left, right in stored["merges"])
        flags = stored["is_strict"], stored.get("is_read_only", False)
        return cls(stored["base_rows"], rows, merges, stored["pre_tokenizer"], *flags)

    @classmethod
    def load_or_empty(cls, tokenizer: ModelTokenizer) -> "VocabularyEdit":
        """Return the edit stored beside `tokenizer`, or an edit without rows if vocab-ray did not write it."""
        directory = tokenizer.files.directory
        return cls.load(directory) if (directory / EDIT_FILE).exists() else cls(tokenizer.embedding_rows, (), ())

    def _format_csv(self, base: ModelTokenizer) -> str:
        stream = io.StringIO()
        writer = csv.writer(stream)
        writer.writerow(["id", "token", "base pieces", "count", "retired token", "reason"])
        for row in self.rows:
            pieces = " ".join(_format_cell(base.token_bytes[piece]) for piece in row.pieces)
            retired = "" if row.retired is None else _format_cell(base.token_bytes[row.id])
            token = _format_cell(base.token_to_bytes(row.token))
            writer.writerow([row.id, token, pieces, row.count, retired, row.reason])
        return "\ufeff" + stream.getvalue()  # Excel needs the byte-order mark to read UTF-8


def escape_token(token: bytes) -> str:
    """Decode `token`, with control characters and partial UTF-8 characters as escape sequences."""
    text = token.decode(errors="backslashreplace")
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _format_cell(token: bytes) -> str:
    """Add brackets, which show spaces and keep a spreadsheet from parsing "=…" or "-…" as a formula."""
    return f"[{escape_token(token)}]"
