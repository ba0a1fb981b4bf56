"""Conversations in tables: lists of messages in the OpenAI or ShareGPT format, and prompts with responses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

import orjson

from vocab_ray.data.columns import MissingColumnError, OptionalColumn, Row, has_columns, is_blank
from vocab_ray.data.sources import SourceFile
from vocab_ray.data.tables import read_rows
from vocab_ray.errors import VocabRayError

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_SYSTEM_COLUMN = OptionalColumn("system")
# In order of preference. A layout lists its system prompt, the parts of its prompt, and last its response or messages.
_LAYOUTS: tuple[tuple[str, ...], ...] = (
    *((_SYSTEM_COLUMN, column) for column in MESSAGE_COLUMNS),
    (_SYSTEM_COLUMN, "prompt", "response"),
    (_SYSTEM_COLUMN, "prompt", "completion"),
    (_SYSTEM_COLUMN, "instruction", OptionalColumn("input"), "output"),
    (_SYSTEM_COLUMN, "instruction", OptionalColumn("input"), OptionalColumn("context"), "response"),
)
_ROLE_BY_NAME = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant",
}  # fmt: skip
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class Message:
    role: str  # system, user or assistant
    content: str
    is_answer: bool = False  # whether training scores it


class ConversationText(str):
    """The joined contents of `messages`. Counting, deduplication and the hold-out treat it as any other document."""

    messages: Sequence[Message]

    @classmethod
    def from_messages(cls, messages: Sequence[Message]) -> Self:
        text = cls(join_contents(messages))
        text.messages = messages
        return text

    def serialize_turns(self) -> bytes | None:
        """Return what `restore_messages` needs besides the text, or None if no message is an answer."""
        turns = [(message.role, len(message.content), message.is_answer) for message in self.messages]
        return orjson.dumps(turns) if any(message.is_answer for message in self.messages) else None


def join_contents(messages: Iterable[Message]) -> str:
    return _SEPARATOR.join(message.content for message in messages if message.content)


def restore_messages(text: str, serialized_turns: bytes) -> list[Message]:
    messages, start = [], 0
    for role, length, is_answer in orjson.loads(serialized_turns):
        messages.append(Message(role, text[start : start + length], is_answer))
        start += length and length + len(_SEPARATOR)
    return messages


def read_conversation_rows(
    file: SourceFile, other_columns: Sequence[str], encoding: str | None, missing_column: MissingColumnError
) -> Iterator[Row]:
    """Yield each row's `ConversationText`, followed by its values of `other_columns`.

    `missing_column` is the error from reading `file` as a table of texts. It is raised if no layout matches either.
    """
    # Each attempt may parse the whole file, so the layouts that match the known header come first.
    for layout in sorted(_LAYOUTS, key=lambda layout: not has_columns(missing_column.header, layout)):
        rows = read_rows(file, [*layout, *other_columns], encoding)
        try:
            first_rows = list(islice(rows, 1))
        except MissingColumnError as error:
            if error.column in other_columns:
                raise
            continue
        for number, cells in chain(first_rows, rows):
            messages = _parse_row(dict(zip(layout, cells, strict=False)), f"{file.name}, row {number}")
            yield number, [ConversationText.from_messages(messages), *cells[len(layout) :]]
        return
    raise missing_column


def _parse_row(cells: dict[str, Any], location: str) -> list[Message]:
    system = _parse_content(cells.pop(_SYSTEM_COLUMN), f"{location}, column {_SYSTEM_COLUMN!r}")
    *prompt_columns, last_column = cells
    messages: list[Message] = []
    if not prompt_columns:
        messages = parse_messages(cells[last_column], f"{location}, column {last_column!r}")
    for role, columns in (("user", prompt_columns), ("assistant", [last_column])) if prompt_columns else ():
        if isinstance(cell := cells[columns[0]], list):  # TRL's conversational prompts and completions
            messages += _parse_message_list(cell, f"{location}, column {columns[0]!r}")
        else:
            parts = (_parse_content(cells[column], f"{location}, column {column!r}") for column in columns)
            content = _SEPARATOR.join(filter(None, parts))
            messages.append(Message(role, content, role == "assistant" and bool(content)))
    has_system_message = any(message.role == "system" for message in messages)
    return [Message("system", system), *messages] if system and messages and not has_system_message else messages


def parse_messages(cell: object, location: str) -> list[Message]:
    """Parse a list of messages, or its JSON. A blank `cell` has no messages."""
    if is_blank(cell):
        return []
    if isinstance(cell, str):
        try:
            cell = orjson.loads(cell)
        except orjson.JSONDecodeError:
            raise VocabRayError(f"{location}, is not valid JSON; give a list of messages.") from None
    if not isinstance(cell, list):
        raise VocabRayError(f"{location}, holds {type(cell).__name__}, not a list of messages.")
    messages = _parse_message_list(cell, location)
    # An opening greeting has no prompt to be predicted from.
    return [Message(message.role, message.content) for message in messages[:1]] + messages[1:]


def _parse_message_list(records: list[Any], location: str) -> list[Message]:
    messages = (_parse_message(record, f"{location}, message {number}") for number, record in enumerate(records, 1))
    return [message for message in messages if message.content or message.role != "system"]


def _parse_message(record: object, location: str) -> Message:
    if not isinstance(record, dict):
        raise VocabRayError(f"{location}, is {type(record).__name__}, not an object with 'role' and 'content'.")
    # Parquet gives every message the keys of all messages, with None for those that it lacks.
    name = str(record.get("role") or record.get("from")).casefold()
    if name in _TOOL_ROLES or record.get("tool_calls") or record.get("function_call"):
        raise VocabRayError(f"{location}, is a tool call or its result, which is not supported; remove the row.")
    if not (role := _ROLE_BY_NAME.get(name)):
        raise VocabRayError(f"{location}, needs a 'role' (or 'from') that is one of {', '.join(_ROLE_BY_NAME)}.")
    if (cell := record.get("content")) is None and (cell := record.get("value")) is None:
        raise VocabRayError(f"{location}, has no 'content' (or 'value').")
    content = _parse_content(cell, location)
    return Message(role, content, role == "assistant" and bool(content) and record.get("weight") != 0)


def _parse_content(cell: object, location: str) -> str:
    if isinstance(cell, list):
        cell = "\n".join(_parse_part(part, f"{location}, part {number}") for number, part in enumerate(cell, 1))
    if isinstance(cell, dict | bytes):
        raise VocabRayError(f"{location}, holds {type(cell).__name__}, not text.")
    return "" if cell is None or cell != cell else str(cell).replace("\r\n", "\n").strip()


def _parse_part(part: object, location: str) -> str:
    if isinstance(part, dict) and (part.get("type") or "text") in _TEXT_PART_TYPES:
        part = part.get("text")
    if not isinstance(part, str):
        raise VocabRayError(f"{location}, is not text; images, audio and files are not supported.")
    return part
