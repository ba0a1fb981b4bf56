"""`verify`: check the invariants of an adapted tokenizer or model."""

import os
from typing import Unpack

from vocab_ray.commands.keywords import VerifyKeywords
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.data.sources import find_sources
from vocab_ray.errors import VocabRayError
from vocab_ray.model.checks import run_model_checks
from vocab_ray.model.loading import load_model_on_device
from vocab_ray.model.undertrained import UndertrainedTokenDetector
from vocab_ray.pipeline.stages.corpus import read_corpus
from vocab_ray.pipeline.stages.vocabulary import serialize_checks
from vocab_ray.results import VerifyResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage.base_record import BaseRecord
from vocab_ray.storage.files import SourceNames
from vocab_ray.storage.model_files import find_model
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.vocabulary.checks import InvariantCheck, TokenizerComparison
from vocab_ray.vocabulary.edit import EDIT_FILE, VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_SAMPLE_BYTES = 8 * 2**20
_WEIGHT_FILES = ("*.safetensors*", "pytorch_model*")


def verify(
    folder: StrPath, base: StrPath, corpus: SourceNames | None = None, **options: Unpack[VerifyKeywords]
) -> VerifyResult:
    """Check the invariants of an adapted tokenizer or model against its base.

    Args:
        folder: The adapted tokenizer or model: a hub name or a directory.
        base: The model that it was made from. A hub name resolves to the revision that `folder` records.
        corpus: Text of which a sample is also checked.
        **options: See `vocab-ray verify --help`, or docs/options.md.

    Returns:
        Each check, and whether all `passed`. A violated invariant is a result, not an exception.

    Raises:
        VocabRayError: An option or input is invalid, or `folder` was made from another base.
    """
    settings = parse_options(CorpusSettings, options)
    files = find_model(folder, with_weights=False)
    if (record := BaseRecord.load(files.directory)) and record.revision and base == record.name:
        base = base if os.path.exists(base) else f"{base}@{record.revision}"
    base_tokenizer = ModelTokenizer.from_pretrained(find_model(base, with_weights=False))
    documents = []
    if corpus:
        with create_temporary_directory() as scratch_directory:
            corpus_data = read_corpus(find_sources(corpus, settings), settings, scratch_directory)
            sample = corpus_data.sample_training_documents(_SAMPLE_BYTES)
            documents = [text for batch in sample for text in batch["text"].to_pylist()]
    edit = VocabularyEdit.load(files.directory) if (files.directory / EDIT_FILE).exists() else None
    if edit and not edit.matches_base(base_tokenizer):
        raise VocabRayError(f"{files.name} was not made from {base_tokenizer.files.name}; give its base with --base.")
    has_weights = any(any(files.directory.glob(pattern)) for pattern in _WEIGHT_FILES)
    if files.is_from_hub and files.config:
        files, has_weights = find_model(folder, with_weights=True), True

    def confirm_undertrained(ids: list[int]) -> list[int]:
        """Test `ids` on the base model's weights, when no edit file records why they were replaced."""
        if not (ids and base_tokenizer.files.has_weights):
            return []
        base_model = load_model_on_device(base_tokenizer.files.directory)
        return UndertrainedTokenDetector(base_model, base_tokenizer).confirm_candidates(ids)

    try:
        adapted = ModelTokenizer.from_pretrained(files)
        checks = TokenizerComparison(base_tokenizer, adapted, edit, documents, confirm_undertrained).run_checks()
        if has_weights:
            checks += run_model_checks(load_model_on_device(files.directory), adapted, base_tokenizer)
    except VocabRayError as error:
        checks = [InvariantCheck(1, f"Stock transformers loads it ({error})", 1, 1)]
    return {"passed": all(check.passed for check in checks), "checks": serialize_checks(checks)}
