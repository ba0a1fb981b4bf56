"""How a stage's cache key follows from its fields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from vocab_ray.pipeline.stages.base import Stage
from vocab_ray.storage.stage_cache import StageOutput
from vocab_ray.vocabulary.settings import VocabularySettings


@dataclass(frozen=True, kw_only=True)
class ExampleStage(Stage):
    name: str = "text"
    value: Any
    worker_count: int = 1
    unkeyed_fields = ("worker_count",)

    def run(self, output_directory):
        raise NotImplementedError


def serialize(value, **fields):
    return ExampleStage(value=value, **fields).serialize_inputs()


def test_key_covers_every_field_except_the_unkeyed_ones():
    assert serialize(1) != serialize(2)
    assert serialize(1) == serialize(1, worker_count=8)


def test_key_identifies_an_earlier_stage_by_its_key():
    assert serialize(StageOutput(Path("a"), "1")) == serialize(StageOutput(Path("b"), "1"))
    assert serialize(StageOutput(Path("a"), "1")) != serialize(StageOutput(Path("a"), "2"))


@pytest.mark.parametrize("option", ["include", "slots", "word_list"])
def test_key_identifies_a_list_file_by_its_content(tmp_path, option):
    keys = []
    for name, content in [("a", "1"), ("b", "1"), ("b", "2")]:
        (tmp_path / name).write_text(content)
        keys.append(serialize(VocabularySettings(**{option: str(tmp_path / name)})))
    assert keys[0] == keys[1] != keys[2]


def test_key_rejects_a_value_without_a_stable_identity():
    with pytest.raises(TypeError):
        serialize(Path("corpus"))
