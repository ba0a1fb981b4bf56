"""Validating, measuring and installing an adapted tokenizer. torch is imported lazily, for `vocab`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from vocab_ray.errors import VocabRayError
from vocab_ray.metrics.savings import TokenSavings
from vocab_ray.progress import log_progress
from vocab_ray.results import CheckResult
from vocab_ray.storage import remote
from vocab_ray.storage.backups import compute_digests, find_backup_path
from vocab_ray.storage.base_record import BaseRecord
from vocab_ray.storage.files import read_versioned_json, write_json
from vocab_ray.vocabulary.checks import InvariantCheck, TokenizerComparison
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.formats import ALTERNATE_FILES
from vocab_ray.vocabulary.scripts import detect_script
from vocab_ray.vocabulary.slots import UndertrainedTokenSource
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MANIFEST_FILE, _MANIFEST_VERSION = ".vocab-ray-files.json", 1
# Files that change how a tokenizer loads, and so must not remain from an earlier base model.
_OPTIONAL_FILES = (
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
    "added_tokens.json",
    *ALTERNATE_FILES,
)


def serialize_checks(checks: Sequence[InvariantCheck]) -> list[CheckResult]:
    ordered = sorted(checks, key=lambda check: check.promise)
    return [cast(CheckResult, asdict(check) | {"passed": check.passed}) for check in ordered]


def validate_checks(checks: Sequence[InvariantCheck]) -> None:
    for check in checks:
        if not check.passed:
            raise VocabRayError(
                f"The result breaks promise {check.promise} and was not kept: "
                f"“{check.claim}” has {check.exceptions:,} exceptions in {check.out_of:,}."
            )


def build_vocabulary_metrics(
    base: ModelTokenizer, adapted: ModelTokenizer, edit: VocabularyEdit, held_out: Sequence[str]
) -> dict[str, Any]:
    """Validate and measure a tokenizer that was just written, after removing the files that disagree with it."""
    comparison = TokenizerComparison(base, adapted, edit, held_out)
    comparison.remove_disagreeing_files()
    validate_checks(checks := comparison.run_checks())
    hidden_size = base.files.get_config_value("hidden_size")
    matrix_count = 1 if base.files.config.get("tie_word_embeddings", True) else 2
    retired_counts = Counter(detect_script(base.decode_token(row.id)) for row in edit.rows if row.retired is not None)
    return {
        **asdict(
            TokenSavings.from_encodings(
                comparison.base_encodings[: len(held_out)], comparison.adapted_encodings[: len(held_out)]
            )
        ),
        "rows": len(edit.rows),
        "rows_added": edit.added_rows,
        "rows_by_source": dict(Counter(row.reason for row in edit.rows).most_common()),
        "retired_by_script": dict(retired_counts.most_common()),
        "parameters_added": edit.added_rows * hidden_size * matrix_count if hidden_size else None,
        "checks": serialize_checks(checks),
    }


def log_omitted_files(directory: Path) -> None:
    if (record := BaseRecord.load(directory)) and record.omitted_files:
        log_progress(f"Omitting {', '.join(record.omitted_files)}, which would give other ids than tokenizer.json")


def create_undertrained_detector(base: ModelTokenizer) -> UndertrainedTokenSource:
    from vocab_ray.model.loading import load_model_on_device
    from vocab_ray.model.undertrained import UndertrainedTokenDetector

    return UndertrainedTokenDetector(load_model_on_device(base.files.directory), base)


def install_tokenizer_files(source: Path, output_directory: Path) -> None:
    """Replace the tokenizer in `output_directory` with the one in `source`, after backing up the user's changes."""
    # Nothing loads without tokenizer.json, so it is removed first and installed last.
    new_names = sorted((path.name for path in source.iterdir()), key=lambda name: name == "tokenizer.json")
    manifest_path = remote.download_files(output_directory / _MANIFEST_FILE)
    recorded = read_versioned_json(manifest_path, _MANIFEST_VERSION)["digests"] if manifest_path.exists() else {}
    backup_directory = find_backup_path(output_directory, "kept")
    for name in dict.fromkeys(["tokenizer.json", *_OPTIONAL_FILES, *new_names]):
        path = output_directory / name
        if compute_digests(path).items() <= recorded.get(name, {}).items():
            remote.remove_path(path)
        else:
            backup_directory.mkdir(exist_ok=True)
            remote.move_directory(path, backup_directory / name)
            log_progress(
                f"{name} differs from what `vocab` recorded, so it is kept in {remote.format_path(backup_directory)}"
            )
    for name in new_names:
        remote.upload_files((source / name).replace(output_directory / name))
    digests = {name: compute_digests(output_directory / name) for name in new_names}
    write_json(manifest_path, {"format_version": _MANIFEST_VERSION, "digests": digests})
    remote.upload_files(manifest_path)
