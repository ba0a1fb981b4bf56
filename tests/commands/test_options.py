"""The options models, and the files generated from them."""

import importlib
import inspect
import subprocess
import sys
from typing import get_args, get_type_hints

import pytest

import vocab_ray
from scripts import generate_options
from vocab_ray import VocabRayError
from vocab_ray.cli.parser import COMMANDS
from vocab_ray.commands.options import SheetOptions
from vocab_ray.settings import get_settings_classes, parse_options, parse_section
from vocab_ray.summarization.settings import SampleSettings


def test_generated_files_are_current():
    advice = "run `python -m scripts.generate_options`"
    assert generate_options.KEYWORDS_PATH.read_text() == generate_options.render_keywords(), advice
    assert generate_options.REFERENCE_PATH.read_text() == generate_options.render_reference(), advice


@pytest.mark.parametrize("name", COMMANDS)
def test_public_function_matches_its_flags_and_documents_its_arguments(name):
    assert name in vocab_ray.__all__
    function = getattr(importlib.import_module(f"vocab_ray.commands.{name}"), name)
    parameters = list(inspect.signature(function).parameters)
    assert parameters == [*(flag.removeprefix("--") for flag in COMMANDS[name].arguments), "options"]
    for label in (*parameters, "Args", "Returns", "Raises"):
        assert f"{label}:" in function.__doc__
    if name != "adapt":  # its overloads declare the keywords
        (keywords,) = get_args(get_type_hints(function)["options"])
        for settings_class in get_settings_classes(COMMANDS[name].options_model).values():
            assert settings_class.model_fields.keys() <= keywords.__optional_keys__


def test_parse_options_routes_each_option_to_its_settings():
    options = parse_options(SheetOptions, {"documents": "3", "id_column": "key"})
    assert options.sample == SampleSettings(documents=3)
    assert options.pairs.id_column == "key"


@pytest.mark.parametrize(
    ("content", "message"),
    [({"document": 3}, "did you mean documents"), ({"documents": 0}, "documents cannot be 0"), ([], "key: value")],
)
def test_parse_section_names_location_and_problem(content, message):
    with pytest.raises(VocabRayError, match=f"^judge: .*{message}"):
        parse_section(SampleSettings, content, "judge")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "vocab_ray", "adapt", "--help"]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.split("|")[-1].strip() for line in completed.stderr.splitlines()}
    assert "pydantic" in modules
    assert not modules & {"torch", "transformers", "ray", "pyarrow", "numpy", "mlflow"}
