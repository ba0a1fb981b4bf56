"""base_model.json: the model that a directory was made from, and its tokenizer files that were left out."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from vocab_ray.storage.base_files import find_files
from vocab_ray.storage.files import read_versioned_json, write_json
from vocab_ray.storage.model_files import TOKENIZER_FILES, ModelFiles

FORMAT_VERSION = 1
BASE_RECORD_FILE = "base_model.json"


def list_omitted_files(base: ModelFiles, directory: Path) -> list[str]:
    names = find_files(base, [*TOKENIZER_FILES, "merges.txt", "tokenizer.model.v*"])
    return [name for name in names if not (directory / name).exists()]


@dataclass(frozen=True)
class BaseRecord:
    name: str
    revision: str | None  # the commit of a hub model
    omitted_files: list[str]  # they could not give the ids of tokenizer.json

    @classmethod
    def create(cls, base: ModelFiles, directory: Path) -> Self:
        return cls(base.public_name, base.revision, list_omitted_files(base, directory))

    def save(self, directory: Path) -> None:
        write_json(directory / BASE_RECORD_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return None for a directory that another tool or an earlier release wrote."""
        if not (directory / BASE_RECORD_FILE).exists():
            return None
        stored = read_versioned_json(directory / BASE_RECORD_FILE, FORMAT_VERSION)
        return cls(stored["name"], stored["revision"], stored["omitted_files"])
