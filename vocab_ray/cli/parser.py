"""The argument parser. Its options come from the settings classes, which the Python functions also use."""

import argparse
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

import vocab_ray
from vocab_ray.commands import options
from vocab_ray.data.settings import CorpusSettings, EncodingSettings
from vocab_ray.pipeline.settings import AdaptOptions, ServeOptions
from vocab_ray.settings import Settings, format_flag, get_settings_classes

Arguments = dict[str, dict[str, Any]]  # the keywords of `add_argument`, by flag


class Command(NamedTuple):
    summary: str
    arguments: Arguments  # the function's named parameters
    options_model: type


def _declare_value(flag: str, help_text: str, **keywords: Any) -> Arguments:
    return {flag: {"required": True, "help": help_text, **keywords}}


def _declare_list(flag: str, help_text: str, **keywords: Any) -> Arguments:
    return _declare_value(flag, help_text, nargs="+", action="extend", **keywords)


_CORPUS_HELP = "files, directories, globs or URIs (text, JSONL, CSV, TSV, Excel, Parquet), or a `datasets` name"
_MODEL = _declare_value("--model", "a hub name or a directory")
_MODELS = _declare_list("--model", "hub names or directories; several are compared")
_GENERATOR = _declare_value("--model", "a hub name or a directory, or the model's name at --endpoint")
_CORPUS = _declare_list("--corpus", _CORPUS_HELP)
_PAIRS_HELP = "tables with the columns source and, where needed, summary, query and id"
_PAIRS = _declare_list("--pairs", _PAIRS_HELP)
_PREDICTIONS = _declare_list("--predictions", "a table of summaries for each system")
_OUTPUT = _declare_value("--out", "output directory: new, empty, or an earlier run's")
_RECIPE: Arguments = {"recipe": {"help": "a YAML file, such as jobs/small.yaml"}}

COMMANDS = {
    "demo": Command(
        "adapt a small real model to clinical text, and write its report",
        {"--out": {"default": argparse.SUPPRESS, "help": "output directory (default: vocab-ray-demo)"}},
        options.DemoOptions,
    ),
    "audit": Command(
        "measure how a tokenizer splits a corpus, and forecast whether adapting it is worth it",
        _MODELS | _declare_list("--corpus", _CORPUS_HELP, required=False),
        options.AuditOptions,
    ),
    "vocab": Command("write an adapted tokenizer, without training", _MODEL | _CORPUS | _OUTPUT, options.VocabOptions),
    "adapt": Command("write an adapted, trained model and its report", _MODEL | _CORPUS | _OUTPUT, AdaptOptions),
    "finetune": Command(
        "fine-tune a model on pairs or conversations",
        _MODEL | _declare_list("--pairs", f"{_PAIRS_HELP}, or tables of conversations") | _OUTPUT,
        options.FineTuneOptions,
    ),
    "verify": Command(
        "check the invariants of an adapted tokenizer or model",
        {"folder": {"help": "the adapted tokenizer or model"}}
        | _declare_value("--base", "its base model: a hub name or a directory")
        | _declare_list("--corpus", "also check a sample of this text", required=False),
        CorpusSettings,
    ),
    "split": Command("write high-OOV and random train/test splits", _MODEL | _PAIRS | _OUTPUT, options.SplitOptions),
    "summarize": Command(
        "generate a summary of each document",
        _GENERATOR | _PAIRS | _declare_value("--out", "new .parquet or .jsonl file to write"),
        options.SummarizeOptions,
    ),
    "score": Command("score summaries against their references and sources", _PREDICTIONS, options.ScoreOptions),
    "judge": Command("rate summaries from 1 to 5 with a model", _GENERATOR | _PREDICTIONS, options.JudgeOptions),
    "sheet": Command(
        "write a blinded workbook in which people rate summaries",
        _PREDICTIONS | _declare_value("--out", "new .xlsx file to write"),
        options.SheetOptions,
    ),
    "ratings": Command(
        "aggregate the ratings in filled workbooks",
        _declare_list("--sheets", "one for each rater") | _declare_value("--key", "the .key.json that `sheet` wrote"),
        EncodingSettings,
    ),
    "definitions": Command(
        "evaluate how well a model's hidden states retrieve each term's definition",
        _MODELS | _declare_list("--pairs", "tables of terms and definitions, .obo files, WordNet or UMLS directories"),
        options.DefinitionsOptions,
    ),
    "run": Command("adapt, summarize and compare, as a recipe specifies", _RECIPE, options.RecipeOptions),
    "sweep": Command("search a recipe's budgets, methods and rates, and recommend one", _RECIPE, options.RecipeOptions),
    "serve": Command("serve OpenAI's API and a summarizer or a judge, until interrupted", _MODEL, ServeOptions),
    "compare": Command(
        "measure an adapted model's speed, memory and quality against its base",
        _MODEL
        | _declare_value("--base", "the model to compare it with")
        | _declare_list("--pairs", "tables with the column source and optionally summary, or text files"),
        options.CompareOptions,
    ),
    "publish": Command(
        "send a model to the Hugging Face Hub or MLflow's registry, or convert it to GGUF",
        {"model": {"help": "the output directory of `adapt` or `finetune`, or its model/"}},
        options.PublishOptions,
    ),
}


def add_settings_arguments(parser: argparse.ArgumentParser, settings_class: type[Settings]) -> list[argparse.Action]:
    """Add a flag for each field. Values stay strings and absent flags stay absent, for pydantic to resolve."""
    group = parser.add_argument_group(settings_class.__doc__)
    actions = []
    for name, field in settings_class.model_fields.items():
        types = [field.annotation, *get_args(field.annotation)]
        keywords: dict[str, Any] = {"default": argparse.SUPPRESS, "help": str(field.description).replace("%", "%%")}
        if bool in types:
            keywords["action"] = argparse.BooleanOptionalAction if field.default is None else "store_true"
        else:
            choices = ",".join(str(value) for hint in types if get_origin(hint) is Literal for value in get_args(hint))
            keywords["metavar"] = f"{{{choices}}}" if choices else "N" if int in types else name.split("_")[-1].upper()
            if get_origin(field.annotation) is tuple:
                keywords |= {"action": "extend", "nargs": "+"}
            if field.default not in (None, ()):
                keywords["help"] += f" (default: {field.default})"
        actions.append(group.add_argument(format_flag(name), **keywords))
    return actions


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vocab-ray: {message}; see `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vocab-ray", description="Adapt a language model's vocabulary to a domain.")
    parser.add_argument("--version", action="version", version=vocab_ray.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        for flag, keywords in command.arguments.items():
            subparser.add_argument(flag, **keywords)
        subparser.add_argument("--json", action="store_true", help="print the result as one JSON object")
        for settings_class in get_settings_classes(command.options_model).values():
            add_settings_arguments(subparser, settings_class)
    return parser
