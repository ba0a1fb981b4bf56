"""The files of an export that may be published, and its model card."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

from huggingface_hub import ModelCard

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.progress import log_progress
from vocab_ray.reporting.acceptance import format_verdict, format_verdict_label
from vocab_ray.results import ADAPT_METRICS_VERSION, AdaptMetrics, Verdict
from vocab_ray.settings import StrPath
from vocab_ray.storage import remote
from vocab_ray.storage.base_files import find_files, list_companion_files, list_tokenizer_files
from vocab_ray.storage.base_record import BASE_RECORD_FILE
from vocab_ray.storage.files import read_versioned_json, write_text
from vocab_ray.storage.model_files import WEIGHT_INDEX_FILE, ModelFiles
from vocab_ray.storage.output_directory import METRICS_FILE, RUN_MARKER_FILE
from vocab_ray.storage.temporary import create_temporary_directory

CARD_FILE = "README.md"
_PROBE_FILE, _TASK_FILE = "training_probe.json", "finetune_task.json"
EXPORT_FILES = ("config.json", WEIGHT_INDEX_FILE, CARD_FILE, METRICS_FILE, BASE_RECORD_FILE, _PROBE_FILE, _TASK_FILE)


@dataclass(frozen=True)
class Release:
    files: ModelFiles
    run_directory: Path | None  # None for an export that was moved out of its run
    metrics: AdaptMetrics | None  # None for an export of `finetune`

    @classmethod
    def open(cls, name: StrPath) -> Self:
        """Open an export, or the one in the output directory `name`."""
        directory = remote.resolve_path(name)
        if remote.exists(directory / RUN_MARKER_FILE):
            directory /= "model"
        if not all(remote.exists(directory / file) for file in (_PROBE_FILE, CARD_FILE)):
            raise VocabRayError(
                f"{remote.format_path(directory)} is not an export of `adapt` or `finetune`: it lacks {_PROBE_FILE} or "
                f"{CARD_FILE}."
            )
        files = ModelFiles.from_directory(directory).download(weights="safetensors")
        metrics = None
        if not (directory / _TASK_FILE).exists():
            metrics = cast(AdaptMetrics, read_versioned_json(directory / METRICS_FILE, ADAPT_METRICS_VERSION))
        # `model-kept-N` is an earlier export, which the run's stages do not describe.
        is_in_run = directory.name == "model" and remote.exists(directory.parent / RUN_MARKER_FILE)
        return cls(files, directory.parent if is_in_run else None, metrics)

    @property
    def verdict(self) -> Verdict:
        return self.metrics["acceptance"]["verdict"] if self.metrics and "acceptance" in self.metrics else "not_checked"

    def validate_verdict(self) -> None:
        if self.metrics and self.verdict == "failed":
            raise VocabRayError(
                f"The model's acceptance check {format_verdict_label(self.metrics['acceptance'])}. "
                "--allow-failed publishes it with a card that says so."
            )

    def list_files(self) -> dict[str, Path]:
        """Return the export's own files by name. Any other file in its directory may be the user's data."""
        files = self.files
        names = {*find_files(files, EXPORT_FILES), *files.list_shard_names()}
        names.update(list_companion_files(files), list_tokenizer_files(files))
        if omitted_names := sorted(set(find_files(files, ["*"])) - names):
            log_progress(f"Omitting files that are not part of an export: {', '.join(omitted_names)}")
        return {name: files.directory / name for name in sorted(names)}

    def load_card(self) -> ModelCard:
        """Load the card, which the user may have edited, and restore a failed verdict that it lacks."""
        with translate_errors(f"The metadata of {CARD_FILE} cannot be read"):
            card = ModelCard((self.files.directory / CARD_FILE).read_text(encoding="utf-8"))
        if self.metrics and self.verdict == "failed" and (verdict := format_verdict(self.metrics)) not in card.text:
            card.text = f"\n**{verdict}**\n{card.text}"
        return card


@contextmanager
def stage_files(files: Mapping[str, Path], card: ModelCard) -> Iterator[Path]:
    """Yield a temporary directory with `card` and symlinks to `files`, for libraries that take a whole directory."""
    with create_temporary_directory() as directory:
        for name, path in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).symlink_to(path)
        write_text(directory / CARD_FILE, card.content)  # replaces the symlink
        yield directory
