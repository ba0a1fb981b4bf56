"""The recipe file: its schema, path resolution and command-line overrides."""

import glob
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from vocab_ray.errors import VocabRayError
from vocab_ray.pipeline.settings import OverrideSettings, ReportSettings
from vocab_ray.settings import PathOrName, PathsOrNames, parse_section
from vocab_ray.storage.files import read_yaml
from vocab_ray.summarization.settings import TASKS
from vocab_ray.summarization.splits import GIVEN_SPLIT

BASE_SYSTEM = "base"
# A key with nothing under it is an empty section.
Section = Annotated[dict[str, Any], BeforeValidator(lambda section: {} if section is None else section)]

_PATH_KEYS = {
    "model", "corpus", "pairs", "task", "general_corpus", "keep_out", "include", "exclude", "slots",
    "retriever", "encoder", "word_list", "test_pairs", "terms", "acceptance_pairs",
}  # fmt: skip
_RESERVED_VALUES = {*TASKS, "bm25", "dead", "none", "paper", "rare", "composite"}


class Recipe(ReportSettings):
    format_version: Literal[1] = 1
    model: PathOrName
    corpus: PathsOrNames = ()
    pairs: PathsOrNames = ()
    test_pairs: PathsOrNames = ()
    terms: PathsOrNames = ()
    out: PathOrName
    task: PathOrName | None = None
    split: Section = Field(default_factory=dict)
    splits: tuple[Literal["random", "oov_sd", "oov_rs"], ...] = Field(("random", "oov_sd", "oov_rs"), min_length=1)
    test_documents: int | None = Field(None, ge=2)
    adapt: Section = Field(default_factory=dict)
    variants: dict[str, Section] = Field(default_factory=dict)
    finetune: Section = Field(default_factory=dict)
    others: dict[str, Section] = Field(default_factory=dict)
    demonstrations: bool = True
    summarize: Section = Field(default_factory=dict)
    score: Section = Field(default_factory=dict)
    judge: Section = Field(default_factory=dict)
    sweep: Section = Field(default_factory=dict)

    @property
    def test_sets(self) -> tuple[str, ...]:
        return (GIVEN_SPLIT,) if self.test_pairs else self.splits

    @property
    def has_finetune(self) -> bool:
        return "finetune" in self.model_fields_set

    @property
    def has_demonstrations(self) -> bool:
        return bool(self.pairs) and self.demonstrations and not self.has_finetune

    @field_validator("variants", "others")
    @classmethod
    def _validate_system_names(cls, systems: dict[str, Any]) -> dict[str, Any]:
        for name in systems:
            if name == BASE_SYSTEM or not (
                name[:1].isalnum() and all(character.isalnum() or character in "-_." for character in name)
            ):
                raise ValueError(f"{name!r} must be letters, digits, - _ and . only, and not {BASE_SYSTEM}")
        return systems


def resolve_paths(value: Any, directory: Path, data_root: str | None = None, key: object = None) -> Any:
    """Resolve relative paths that exist under `directory`. Others remain relative paths or Hub names."""
    if isinstance(value, dict):
        return {name: resolve_paths(item, directory, data_root, name) for name, item in value.items()}
    if isinstance(value, list):
        return [resolve_paths(item, directory, data_root, key) for item in value]
    if key not in _PATH_KEYS or not isinstance(value, str) or value in _RESERVED_VALUES:
        return value
    if data_root and value.startswith("data/"):
        return data_root.rstrip("/") + value.removeprefix("data")
    if os.path.exists(directory / value):
        return str(directory / value)
    pattern = os.path.join(glob.escape(str(directory)), value)
    return pattern if glob.glob(pattern, recursive=True) else value


def load_recipe(file: str | os.PathLike[str], overrides: OverrideSettings, report_settings: ReportSettings) -> Recipe:
    path = Path(file).expanduser()
    if not path.is_file():
        raise VocabRayError(f"The recipe {path} does not exist.")
    content = resolve_paths(read_yaml(path), path.resolve().parent, overrides.data)
    if isinstance(content, dict):
        out = content.get("out")
        if isinstance(out, str) and "://" not in out:
            content["out"] = path.parent / os.path.expanduser(out)
        explicit_options = overrides.model_dump(exclude_unset=True, exclude={"data"}) | report_settings.model_dump(
            exclude_unset=True
        )
        content = {"out": Path("runs", path.stem), **content, **explicit_options}
    recipe = parse_section(Recipe, content, path)
    names = [name.casefold() for name in (BASE_SYSTEM, *recipe.variants, *recipe.others)]
    if len(set(names)) < len(names):
        raise VocabRayError(f"{path}: two of the variants and others have the same name.")
    return recipe
