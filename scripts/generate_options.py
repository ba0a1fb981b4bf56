"""Generate the keyword TypedDicts and docs/options.md from the settings classes.

Run `python -m scripts.generate_options` after changing a settings field.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator

from vocab_ray.cli.parser import COMMANDS, add_settings_arguments
from vocab_ray.settings import PathOrName, PathsOrNames, Settings, get_settings_classes
from vocab_ray.summarization.settings import Metric

ROOT = Path(__file__).parents[1]
KEYWORDS_PATH = ROOT / "vocab_ray" / "commands" / "keywords.py"
REFERENCE_PATH = ROOT / "docs" / "options.md"

_NOTICE = "Generated from the settings classes by `python -m scripts.generate_options`; do not edit."
_KEYWORDS_HEADER = f'''"""The keyword arguments of the public functions, for editors and type checkers.

{_NOTICE}
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from vocab_ray.settings import StrPath
from vocab_ray.summarization.settings import Metric
'''
_REFERENCE_HEADER = f"""<!-- {_NOTICE} -->

# Options

In [Python](python.md) and [recipes](recipes.md), options have underscores: `--train-tokens` is `train_tokens`.
Every command also takes `--json`. `...` marks an option that takes several values.
"""
_TABLE_HEADER = ["| Option | Meaning |", "|---|---|"]


def format_type(annotation: Any) -> str:
    """Return the source of the type that a field accepts, which can be wider than the type that it stores."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (PathOrName, Path):
        return "StrPath"
    if annotation == PathsOrNames:
        return "StrPath | Sequence[StrPath]"
    if annotation == Metric:
        return "Metric"
    if origin is Annotated:
        # The validator of a tuple or a dictionary also accepts a string: comma-separated values, or JSON.
        accepts_string = any(isinstance(metadata, BeforeValidator) for metadata in arguments[1:])
        return format_type(arguments[0]) + " | str" * accepts_string
    if origin in (Union, UnionType):
        return " | ".join(map(format_type, arguments))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is tuple:
        return f"Sequence[{format_type(arguments[0])}]"
    if origin is dict:
        return f"dict[{', '.join(map(format_type, arguments))}]"
    return "None" if annotation is NoneType else annotation.__name__


def _format_typed_dict(name: str, bases: list[str], fields: dict[str, str]) -> str:
    if not fields:
        return f"class {name}({', '.join(bases)}): ..."
    body = "".join(f"\n    {field}: {annotation}" for field, annotation in fields.items())
    return f"class {name}({', '.join(bases or ['TypedDict'])}, total=False):{body}"


def _define_typed_dict(settings_class: type[Settings], definitions: dict[str, str]) -> str:
    """Add the TypedDict of `settings_class`, after that of its base, to `definitions`, and return its name."""
    parent = settings_class.__base__
    bases = [] if parent is Settings else [_define_typed_dict(parent, definitions)]
    annotations = get_type_hints(settings_class, include_extras=True)
    excluded = {*parent.model_fields, "dry_run"}
    fields = {field: format_type(annotations[field]) for field in settings_class.model_fields if field not in excluded}
    name = f"_{settings_class.__name__}"
    definitions.setdefault(name, _format_typed_dict(name, bases, fields))
    return name


def render_keywords() -> str:
    definitions: dict[str, str] = {}
    command_definitions = []
    for name, command in COMMANDS.items():
        if name == "demo":  # in Python it takes the keywords of `adapt`
            continue
        classes = get_settings_classes(command.options_model).values()
        bases = [_define_typed_dict(settings_class, definitions) for settings_class in classes]
        # `adapt` declares dry_run in its overloads, where it selects the return type.
        has_dry_run = name != "adapt" and any("dry_run" in settings_class.model_fields for settings_class in classes)
        fields = {"dry_run": "bool"} if has_dry_run else {}
        command_definitions.append(_format_typed_dict(f"{name.title()}Keywords", bases, fields))
    source = "\n\n\n".join([_KEYWORDS_HEADER, *definitions.values(), *command_definitions])
    ruff_command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", KEYWORDS_PATH]
    return subprocess.run(ruff_command, input=source, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def _format_row(action: argparse.Action) -> str:
    usage = ", ".join(action.option_strings) or action.dest
    if action.option_strings and action.nargs != 0:
        usage += f" {action.metavar or action.dest.upper()}" + " ..." * (action.nargs == "+")
    return f"| `{usage}` | {action.help.replace('%%', '%')}{' (required)' * action.required} |"


def render_reference() -> str:
    """List each command's arguments. A settings class is listed once, under the command to which others link."""
    lines = [_REFERENCE_HEADER]
    first_commands: dict[type[Settings], str] = {}
    for name, command in sorted(COMMANDS.items(), key=lambda item: item[0] == "demo"):
        parser = argparse.ArgumentParser()
        actions = [parser.add_argument(flag, **keywords) for flag, keywords in command.arguments.items()]
        lines += [f"## {name}", "", f"{command.summary[0].upper()}{command.summary[1:]}.", ""]
        lines += [*_TABLE_HEADER, *map(_format_row, actions)]
        links = []
        for settings_class in get_settings_classes(command.options_model).values():
            if (first_command := first_commands.setdefault(settings_class, name)) == name:
                lines.append(f"| **{settings_class.__doc__}** | |")
                lines += map(_format_row, add_settings_arguments(parser, settings_class))
            else:
                links.append(f"[{settings_class.__doc__}](#{first_command})")
        lines += ["", f"It also takes the groups {', '.join(links)}.", ""] if links else [""]
    return "\n".join(lines)


if __name__ == "__main__":
    KEYWORDS_PATH.write_text(render_keywords(), encoding="utf-8")
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
