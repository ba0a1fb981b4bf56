"""Resolving a model's name to a local directory, and downloading its files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Literal

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.progress import log_progress
from vocab_ray.storage import remote
from vocab_ray.storage.files import SourceNames, compute_fingerprint, normalize_names, read_json

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json", "vocab.json",
    "vocab.txt",
)  # fmt: skip
WEIGHT_INDEX_FILE = "model.safetensors.index.json"
TEMPLATES_DIRECTORY = "additional_chat_templates"
LABELS_DIRECTORY = "labels"  # in a read-only export, the tokenizer of the text that the model generates
T5_CONTEXT_LENGTH = 512
_SMALL_FILES = [
    "*.json", "*.txt", "*.model", "*.jinja", "*.py", "*LICEN[CS]E*", "*[Ll]icen[cs]e*", "*NOTICE*", "*POLICY*",
    "COPYING*",
]  # fmt: skip
_SINGLE_SHARD = "model.safetensors"
# Multi-token prediction heads that the index does not list.
_SIDE_SHARDS = ("mtp.safetensors", "model_mtp.safetensors", "model-mtp.safetensors")
_WEIGHTS, _TORCH_WEIGHTS = ["model*.safetensors", *_SIDE_SHARDS], "pytorch_model.bin"
type WeightFormat = Literal["safetensors", "any"] | None
# The weight files to request, in turn, until the format is satisfied.
_DOWNLOAD_ATTEMPTS: dict[WeightFormat, list[list[str]]] = {
    None: [[]],
    "safetensors": [_WEIGHTS],
    "any": [_WEIGHTS, [_TORCH_WEIGHTS]],
}
_CONFIG_ALIASES = {
    "hidden_size": ("n_embd", "d_model"),
    "max_position_embeddings": ("n_positions",),
    "num_hidden_layers": ("n_layers", "num_layers"),
}
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    directory: Path
    revision: str | None = None  # the commit of a hub model

    @classmethod
    def from_directory(cls, directory: Path) -> "ModelFiles":
        return cls(str(directory.resolve()), directory.resolve())

    def read_config_file(self, name: str) -> dict[str, Any]:
        return read_json(self.directory / name) if (self.directory / name).exists() else {}

    @property
    def config(self) -> dict[str, Any]:
        return self.read_config_file("config.json")

    def get_config_value(self, name: str) -> Any:
        """Return a value of the text model's config by its standard name, or None, without importing transformers."""
        config = self.config.get("text_config", self.config)
        return next((config[key] for key in (name, *_CONFIG_ALIASES.get(name, ())) if config.get(key)), None)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def is_from_hub(self) -> bool:
        return self.revision is not None

    def download(self, *, weights: WeightFormat = None) -> "ModelFiles":
        """Return the files on this node, after downloading at the same revision whatever it lacks.

        Args:
            weights: None for the tokenizer and configuration only, "safetensors", or "any", which also accepts
                pytorch_model.bin: the common medical and legal encoders have nothing else. It is read without
                running any code.
        """
        remote.download_files(self.directory, exclude_suffix=None if weights else ".safetensors")
        files = self
        for patterns in _DOWNLOAD_ATTEMPTS[weights]:
            is_complete = files.has_tokenizer and files._has_weights_in(weights)
            if files.is_from_hub and (not is_complete or (weights and files._lacks_side_shard())):
                files = _download_snapshot(self.name, patterns, self.revision)
        if weights and not (files.config and files._has_weights_in(weights)):
            expected = "weights" if weights == "any" else "safetensors weights (pickles are never loaded)"
            raise VocabRayError(f"The model {self.name} lacks config.json or {expected}.")
        return files

    def validate_weights(self) -> None:
        """Raise if there are no weights, without downloading them from an object store."""
        remote_names = remote.list_file_sizes(self.directory) if remote.get_uri(self.directory) else {}
        if not any(name.endswith(".safetensors") for name in remote_names):
            self.download(weights="safetensors")

    def _has_weights_in(self, weights: WeightFormat) -> bool:
        return not weights or self.has_weights or (weights == "any" and (self.directory / _TORCH_WEIGHTS).exists())

    @property
    def _file_list_path(self) -> Path:
        """Where huggingface_hub caches the list of a revision's files. `from_pretrained` does not write it."""
        return self.directory.parents[1] / "trees" / f"{self.revision}.json"

    def _lacks_side_shard(self) -> bool:
        names = read_json(self._file_list_path).get("files", {}) if self._file_list_path.exists() else {}
        return any(name in names and not (self.directory / name).exists() for name in _SIDE_SHARDS)

    @property
    def public_name(self) -> str:
        """The name for files that get shared, which is never a local path."""
        return self.name if self.is_from_hub else self.directory.name

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self.directory.glob(pattern)) for pattern in TOKENIZER_FILES)

    @property
    def has_weights(self) -> bool:
        return all((self.directory / name).exists() for name in self.list_shard_names())

    def read_weight_map(self) -> dict[str, str]:
        """Return the index's shard for each key. As in transformers, an unsharded file takes precedence."""
        weight_map = self.read_config_file(WEIGHT_INDEX_FILE).get("weight_map", {})
        shard_names = set(weight_map.values())
        if any(Path(name).name != name for name in shard_names):
            raise VocabRayError(f"{WEIGHT_INDEX_FILE} of {self.name} names a shard outside its directory.")
        return {} if _SINGLE_SHARD not in shard_names and (self.directory / _SINGLE_SHARD).exists() else weight_map

    def list_shard_names(self) -> list[str]:
        side_shards = [name for name in _SIDE_SHARDS if (self.directory / name).exists()]
        return sorted({*(self.read_weight_map().values() or [_SINGLE_SHARD]), *side_shards})

    def get_version(self) -> str:
        if self.revision:
            return self.revision
        if remote.get_uri(self.directory):
            return compute_fingerprint(remote.list_remote_files(self.directory))
        files = [path for path in sorted(self.directory.iterdir()) if path.is_file() and not path.name.startswith(".")]
        return compute_fingerprint([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def find_model(model: str | os.PathLike[str], *, with_weights: bool) -> ModelFiles:
    """Download only what is missing from disk, so that a cached model needs no network.

    A hub name may end in `@REVISION`. The result is pinned to one commit, at which every later download happens.
    """
    name = os.path.expanduser(model)
    if os.path.isdir(name) or "://" in name:
        files = ModelFiles.from_directory(remote.resolve_path(name)).download()
    elif _HUB_NAME.fullmatch(name) and not os.path.exists(name):
        repository, _, revision = name.partition("@")
        files = _download_snapshot(repository, _WEIGHTS if with_weights else [], revision or None)
    else:
        raise VocabRayError(f"The model {name} is neither a directory nor a hub name such as owner/model.")
    if not files.has_tokenizer:
        raise VocabRayError(f"The model {name} has no tokenizer files.")
    return files.download(weights="safetensors") if with_weights else files


def find_models(models: SourceNames) -> dict[str, ModelFiles]:
    """Label each local model with the shortest unique suffix of its path, and each hub model with its name."""
    all_files = [find_model(name, with_weights=False) for name in normalize_names(models)]
    if not all_files or len({files.directory for files in all_files}) < len(all_files):
        raise VocabRayError("Give one or more models, each once.")
    if len({files.name for files in all_files}) < len(all_files):
        raise VocabRayError("Two revisions of one hub model have the same label; download one to a directory.")
    for depth in count(1):
        by_label = {f.name if f.is_from_hub else "/".join(f.directory.parts[-depth:]): f for f in all_files}
        if len(by_label) == len(all_files):
            break
    return by_label


def find_encoder(model: str | os.PathLike[str]) -> ModelFiles:
    return find_model(model, with_weights=False).download(weights="any")


def _download_snapshot(name: str, weight_patterns: list[str], revision: str | None = None) -> ModelFiles:
    from huggingface_hub import snapshot_download

    def get_snapshot(patterns: list[str], commit: str | None, *, local_files_only: bool) -> ModelFiles:
        # `*` matches `/`. Subdirectories hold other formats, except for the named chat templates.
        ignored = [f"*/{pattern}" for pattern in patterns if pattern != "*.jinja"]
        options: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ignored}
        directory = Path(snapshot_download(name, revision=commit, local_files_only=local_files_only, **options))
        return ModelFiles(name, directory, directory.name)  # the hub's cache names a snapshot after its commit

    def is_usable(files: ModelFiles) -> bool:
        return files.has_tokenizer and (files.has_weights or not weight_patterns)

    def download_snapshot(commit: str | None) -> ModelFiles:
        files = get_snapshot(_SMALL_FILES + weight_patterns, commit, local_files_only=False)
        if weight_patterns and files.read_weight_map() and not files.has_weights:
            get_snapshot(files.list_shard_names(), files.revision, local_files_only=False)
        if any(files.directory.glob("vocabulary_edit.*")):
            snapshot_download(name, revision=files.revision, allow_patterns=f"{LABELS_DIRECTORY}/*")
        return files

    cached = None
    with suppress(OSError, ValueError):
        cached = get_snapshot(["config.json"], revision, local_files_only=True)
        # `from_pretrained` caches only what it reads, and no file list against which a snapshot could be checked.
        if is_usable(cached) and cached._file_list_path.exists():
            return get_snapshot(_SMALL_FILES + weight_patterns, cached.revision, local_files_only=True)
    if not (cached and is_usable(cached)):
        with _translate_hub_errors(name):
            return download_snapshot(revision)
    with suppress(VocabRayError), _translate_hub_errors(name):
        if download_snapshot(cached.revision)._file_list_path.exists():
            return cached
    _log_unchecked_cache(name)
    return cached


@cache
def _log_unchecked_cache(name: str) -> None:
    log_progress(f"The hub is unreachable, so the cached copy of {name} may lack files, such as its licence")


@contextmanager
def _translate_hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    with translate_errors(f"The model {name} is not on disk and cannot be fetched"):
        try:
            yield
        except errors.GatedRepoError:
            raise VocabRayError(
                f"The model {name} is gated: accept its terms at huggingface.co/{name}, then run `hf auth login`."
            ) from None
        except errors.RepositoryNotFoundError:
            raise VocabRayError(
                f"There is no directory or hub model named {name} (a private one needs a login)."
            ) from None
