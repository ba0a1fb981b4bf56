"""Declaring and parsing options. One field of a `Settings` class defines a flag, a keyword and their validation.

An options model is a NamedTuple or dataclass whose fields are `Settings` classes: all that one command accepts.
"""

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from vocab_ray.errors import VocabRayError

StrPath = str | os.PathLike[str]
# A path, or something that may be one, such as a hub name or a URI.
PathOrName = Annotated[str, BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name)]
PathsOrNames = Annotated[
    tuple[PathOrName, ...],
    BeforeValidator(lambda names: [names] if isinstance(names, str | os.PathLike) else names or ()),
]

_VALUE_REPR = reprlib.Repr(maxstring=200, maxother=200)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_suggestion(name: object, known_names: Iterable[str]) -> str:
    """Return the end of a sentence that reports `name` as unknown."""
    matches = get_close_matches(str(name), list(known_names), n=1)
    return f"; did you mean {matches[0]}?" if matches else "."


def get_settings_classes(model: type) -> dict[str, type[Settings]]:
    """Return the settings classes of an options model by field name. A settings class is its own only one."""
    return {"": model} if issubclass(model, Settings) else get_type_hints(model)


def parse_options[T](model: type[T], options: Mapping[str, Any], format_name: Callable[[str], str] = format_flag) -> T:
    """Validate flat keyword `options`, and build `model`: an options model or a single settings class."""
    classes = get_settings_classes(model)
    known_names = [name for settings_class in classes.values() for name in settings_class.model_fields]
    for name in options.keys() - known_names:
        raise VocabRayError(f"There is no option {name}{format_suggestion(name, known_names)}")
    try:
        sections: dict[str, Any] = {
            field: settings_class(**{name: options[name] for name in options.keys() & settings_class.model_fields})
            for field, settings_class in classes.items()
        }
    except ValidationError as error:
        detail = error.errors()[0]
        name, rule = format_name(str(detail["loc"][0])), detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            raise VocabRayError(f"{name} is missing.") from None
        raise VocabRayError(f"{name} cannot be {_VALUE_REPR.repr(detail['input'])}: {rule}.") from None
    return sections[""] if issubclass(model, Settings) else model(**sections)


def parse_section[T](model: type[T], content: object, location: object) -> T:
    """Parse `content`, a mapping read from a file, as `parse_options` does. Errors start with `location`."""
    try:
        if not isinstance(content, dict):
            raise VocabRayError("Expected lines of the form `key: value`.")
        return parse_options(model, content, format_name=str)
    except VocabRayError as error:
        raise VocabRayError(f"{location}: {error}") from None
