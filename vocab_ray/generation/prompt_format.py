"""The prompt format that a model was fine-tuned with, stored beside its weights."""

from typing import Literal, Self

from vocab_ray.settings import Settings, parse_section
from vocab_ray.storage.files import read_versioned_json
from vocab_ray.storage.model_files import ModelFiles

STORED_TASK_FILE = "finetune_task.json"


class StoredPromptFormat(Settings):
    format_version: Literal[1] = 1
    chat: bool
    context: int

    @classmethod
    def load(cls, files: ModelFiles | None) -> Self | None:
        """Read the fields of `cls` from the model's stored task, or return None if it has none."""
        if files is None or not (path := files.directory / STORED_TASK_FILE).exists():
            return None
        content = read_versioned_json(path, cls.model_fields["format_version"].default)
        return parse_section(cls, {name: content[name] for name in content.keys() & cls.model_fields}, path)
