"""The files of a base model that an export carries over.

They are selected by allowlists of exact names, because any other file in a model directory may be the user's data.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from vocab_ray.storage.model_files import LABELS_DIRECTORY, TEMPLATES_DIRECTORY, TOKENIZER_FILES, ModelFiles

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", f"{TEMPLATES_DIRECTORY}/*.jinja")
_SETTINGS_FILES = (
    "generation_config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "audio_tokenizer_config.json", "SYSTEM_PROMPT.txt", *TEMPLATE_FILES,
)  # fmt: skip
_TOKENIZER_CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "tokenizer.model.v*",
)
_LICENSE_WORD = r"(LICEN[CS]E|NOTICES?|COPYING|(ACCEPTABLE[-_])?(USE|USAGE)[-_]POLICY)"
# In a local directory, NOTICE_OF_APPEAL.txt is a document.
_LOCAL_LICENSE = re.compile(
    rf"(?i:(MODEL|CODE|THIRD[-_]PARTY)[-_])?{_LICENSE_WORD}(?i:[-_.](MODEL|CODE|WEIGHTS|APACHE|MIT))?(\.(txt|md|rst))?"
)
_HUB_LICENSE = re.compile(rf".*{_LICENSE_WORD}.*", re.IGNORECASE)


def find_files(base: ModelFiles, patterns: Iterable[str]) -> list[str]:
    paths = (path for pattern in patterns for path in base.directory.glob(pattern) if path.is_file())
    return sorted({path.relative_to(base.directory).as_posix() for path in paths})


def select_license_files(names: Iterable[str], *, is_from_hub: bool) -> list[str]:
    return list(filter((_HUB_LICENSE if is_from_hub else _LOCAL_LICENSE).fullmatch, names))


def list_companion_files(base: ModelFiles) -> list[str]:
    """Return the files that depend on neither the weights nor the vocabulary, and so are copied unchanged."""
    licenses = select_license_files(find_files(base, ["*"]), is_from_hub=base.is_from_hub)
    # `auto_map` names the modules that `trust_remote_code=True` loads. They are copied and never run.
    configs = (base.read_config_file(name) for name in ("config.json", *_SETTINGS_FILES[1:4]))
    classes = (name for config in configs for name in config.get("auto_map", {}).values())
    modules = [f"{name.partition('.')[0]}.py" for name in classes if re.fullmatch(r"\w+\.\w+", str(name))]
    return sorted({*licenses, *find_files(base, [*_SETTINGS_FILES, *modules])})


def list_tokenizer_files(base: ModelFiles) -> list[str]:
    """Return the files to copy for an export whose vocabulary is that of `base`."""
    names = (*TOKENIZER_FILES, *_TOKENIZER_CONFIG_FILES, *TEMPLATE_FILES)
    label_names = (f"{LABELS_DIRECTORY}/{name}" for name in names)
    return find_files(base, [*names, *label_names, "vocabulary_edit.json", "vocabulary_edit.csv"])


def copy_base_files(base: ModelFiles, names: Iterable[str], output_directory: Path) -> None:
    for name in names:
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(base.directory / name, output_directory / name)
