"""Publishing for llama.cpp and Ollama, after comparing llama.cpp's token ids with the export's."""

import shutil
import subprocess
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson
from rapidfuzz.distance import Levenshtein

from vocab_ray.errors import VocabRayError
from vocab_ray.model.loading import load_config, load_model
from vocab_ray.progress import log_progress
from vocab_ray.publishing.gguf_file import validate_gguf_support, write_gguf
from vocab_ray.publishing.ollama import render_modelfile
from vocab_ray.publishing.release import CARD_FILE, Release
from vocab_ray.results import TokenizerAgreement
from vocab_ray.storage.base_files import copy_base_files, select_license_files
from vocab_ray.storage.files import write_directory_atomically, write_text
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.vocabulary.checks import generate_test_texts
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

MODEL_FILE = "model.gguf"
_TOKENIZE_PROGRAM = "llama-tokenize"
# llama.cpp takes a pre-tokenizer by name only. These are the distinct ones of the supported architectures.
_WORD_PRE_TOKENIZERS = ("llama-bpe", "tekken", "qwen2", "smollm", "gpt-2", "dbrx", "gpt-4o", "deepseek-v3")
_IGNORE_MERGES_PRE_TOKENIZERS = ("llama-bpe", "tekken")  # the name also sets `ignore_merges`
_PHRASE_PRE_TOKENIZER = "superbpe"  # splits only around digits


def validate_gguf_export(release: Release, directory: Path) -> None:
    if directory.is_file() or any(directory.glob("*")):
        raise VocabRayError(f"--gguf {directory} exists; give a new or empty directory.")
    validate_gguf_support(load_config(release.files.directory, release.files.name))
    if not shutil.which(_TOKENIZE_PROGRAM):
        raise VocabRayError(
            f"--gguf checks the token ids with llama.cpp; install it, with {_TOKENIZE_PROGRAM} on PATH."
        )


def export_gguf(
    release: Release, directory: Path, documents: Sequence[str], max_mismatch_percent: float
) -> tuple[TokenizerAgreement, list[str]]:
    """Write `directory`, and return the agreement on `documents` and the names of the files."""
    config = load_config(release.files.directory, release.files.name)
    tokenizer = ModelTokenizer.from_pretrained(release.files)
    log_progress(f"Comparing llama.cpp's token ids on {len(documents):,} documents")
    agreement = measure_agreement(config, tokenizer, select_pre_tokenizer(config, tokenizer), documents)
    if agreement["mismatch_percent"] > max_mismatch_percent:
        is_phrases = agreement["pre_tokenizer"] == _PHRASE_PRE_TOKENIZER
        raise VocabRayError(
            f"{agreement['mismatch_percent']:.2f}% of llama.cpp's token ids differ from the model's own, and "
            f"--max-mismatch-percent is {max_mismatch_percent:g}; "
            + "adapt with --method words, or " * is_phrases
            + "raise the limit after evaluating the model in llama.cpp."
        )
    card, licenses = release.load_card(), select_license_files(release.list_files(), is_from_hub=True)
    card.data["library_name"] = "gguf"
    card.text += (
        f"\n\n## GGUF\n\n`{MODEL_FILE}` uses llama.cpp's `{agreement['pre_tokenizer']}` pre-tokenizer, with which "
        f"{agreement['mismatch_percent']:.2f}% of {agreement['tokens']:,} token ids differ from transformers'. "
        "The figures and the code above are for the transformers checkpoint.\n"
    )
    with write_directory_atomically(directory) as partial_directory:
        model = load_model(release.files.directory)
        write_gguf(partial_directory / MODEL_FILE, config, tokenizer, agreement["pre_tokenizer"], model)
        if config.model_type == "qwen3" and agreement["pre_tokenizer"] == _PHRASE_PRE_TOKENIZER:
            log_progress("There is no Modelfile: Ollama's own qwen3 tokenizer cannot produce phrases")
        else:
            write_text(partial_directory / "Modelfile", render_modelfile(MODEL_FILE, tokenizer))
        write_text(partial_directory / CARD_FILE, card.content)
        copy_base_files(release.files, licenses, partial_directory)
    return agreement, sorted(path.name for path in directory.iterdir())


def select_pre_tokenizer(config: Any, tokenizer: ModelTokenizer) -> str:
    """Return llama.cpp's closest pre-tokenizer, on generated texts that separate them better than documents do."""
    if not tokenizer.is_byte_level:
        return "default"
    if (edit := VocabularyEdit.load_or_empty(tokenizer)).pre_tokenizer:
        return _PHRASE_PRE_TOKENIZER
    # llama.cpp applies no normalizer, and that difference is the same for every candidate.
    normalize = tokenizer.backend.normalizer.normalize_str if tokenizer.backend.normalizer else str
    texts, mismatches = list(map(normalize, generate_test_texts(tokenizer, tokenizer, edit.ids))), {}
    ignores_merges = bool(tokenizer.spec["model"].get("ignore_merges"))
    for name in sorted(
        _WORD_PRE_TOKENIZERS, key=lambda name: (name in _IGNORE_MERGES_PRE_TOKENIZERS) != ignores_merges
    ):
        mismatches[name] = measure_agreement(config, tokenizer, name, texts)["mismatch_percent"]
        if not mismatches[name]:
            break
    return min(mismatches, key=mismatches.__getitem__)


def measure_agreement(
    config: Any, tokenizer: ModelTokenizer, pre_tokenizer: str, texts: Sequence[str]
) -> TokenizerAgreement:
    """Return the edit distance between llama.cpp's ids and `tokenizer`'s, as a percentage of the latter."""
    # The program takes one prompt, so a special token separates the texts.
    separator_id = min(tokenizer.end_ids & tokenizer.added_ids)
    separator = tokenizer.tokens[separator_id]
    texts = [text.replace(separator, " ") for text in texts]
    with create_temporary_directory() as directory:
        write_gguf(directory / MODEL_FILE, config, tokenizer, pre_tokenizer)
        actual = _split_ids(tokenize_with_llama_cpp(directory / MODEL_FILE, separator.join(texts)), separator_id)
    expected = tokenizer.encode_with_special_tokens(texts)
    token_count, distance = sum(map(len, expected)), sum(map(Levenshtein.distance, expected, actual, strict=True))
    return {"pre_tokenizer": pre_tokenizer, "tokens": token_count, "mismatch_percent": 100 * distance / token_count}


def _split_ids(ids: list[int], separator_id: int) -> list[list[int]]:
    ends = [index for index, token_id in enumerate(ids) if token_id == separator_id]
    return [ids[start + 1 : end] for start, end in pairwise([-1, *ends, len(ids)])]


def tokenize_with_llama_cpp(path: Path, text: str) -> list[int]:
    command = [_TOKENIZE_PROGRAM, "--model", str(path), "--stdin", "--ids", "--no-bos", "--no-escape"]
    completed = subprocess.run(command, input=text.encode(), capture_output=True)
    if completed.returncode:
        cause = next((line for line in completed.stderr.decode(errors="replace").splitlines() if "error" in line), "")
        raise VocabRayError(f"{_TOKENIZE_PROGRAM} exited with status {completed.returncode}: {cause or 'no message'}.")
    return orjson.loads(completed.stdout)
