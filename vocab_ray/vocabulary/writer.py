"""Writing an edited tokenizer as a standard Hugging Face directory."""

import shutil
from dataclasses import replace
from pathlib import Path

import orjson
from tokenizers import Tokenizer

from vocab_ray.storage.base_record import BaseRecord
from vocab_ray.storage.files import read_json, write_json, write_text
from vocab_ray.storage.model_files import LABELS_DIRECTORY
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.formats import MERGES_FILE, VOCAB_FILE, format_merges, get_split_pattern
from vocab_ray.vocabulary.spiece import ScoredPiece, compute_merge_scores, find_spiece, write_spiece
from vocab_ray.vocabulary.tekken import TEKKEN_FILE, write_tekken
from vocab_ray.vocabulary.tokenizer import (
    GENERIC_TOKENIZER_CLASS,
    ModelTokenizer,
    TokenizerSpec,
    build_backend,
    configure_backend,
)

_PORTABLE_KEYS = {"tokenizer_class", "model_max_length", "padding_side", "truncation_side"}
# These describe one load of the base, and may hold local paths. `auto_map` names code for the base's vocabulary.
_LOCAL_KEYS = {
    "auto_map",
    "is_local",
    "local_files_only",
    "name_or_path",
    "tokenizer_file",
    "vocab_file",
    "special_tokens_map_file",
}


def _build_scored_pieces(
    base: ModelTokenizer, edit: VocabularyEdit, spiece_path: Path | None = None
) -> list[ScoredPiece]:
    if base.is_unigram or spiece_path is None:
        base_scores, new_scores = base.scores, {row.token: row.score or 0.0 for row in edit.rows}
    else:  # SentencePiece keeps its own scores for the old pieces
        base_scores, scores = [0.0] * len(base.tokens), compute_merge_scores(spiece_path, len(edit.merges))
        new_scores = {left + right: score for (left, right), score in zip(edit.merges, scores, strict=True)}
    pieces = dict(enumerate(zip(base.tokens, base_scores, strict=True)))
    pieces |= {row.id: (row.token, new_scores[row.token]) for row in edit.rows}
    return [pieces[index] for index in range(len(pieces))]


def _build_edited_model(base: ModelTokenizer, edit: VocabularyEdit) -> TokenizerSpec:
    model = base.spec["model"]
    if base.is_unigram:
        return model | {"vocab": _build_scored_pieces(base, edit)}
    retired = {row.retired for row in edit.rows if row.retired is not None}
    # Added tokens go into the model's own table too: the loader renumbers those it does not find there.
    vocab = base.token_to_id | {row.token: row.id for row in edit.rows}
    merges = model["merges"]
    if retired:
        for token in retired:
            del vocab[token]
        merges = [[a, b] for a, b in merges if a not in retired and b not in retired and a + b not in retired]
    return model | {"vocab": vocab, "merges": [*merges, *edit.merges]}


def _build_edited_spec(base: ModelTokenizer, edit: VocabularyEdit) -> TokenizerSpec:
    model, pre_tokenizer = _build_edited_model(base, edit), edit.pre_tokenizer or base.spec["pre_tokenizer"]
    changed_ids = set(edit.ids)
    added_tokens = [token for token in base.spec["added_tokens"] if token["id"] not in changed_ids]
    edited = {"model": model, "pre_tokenizer": pre_tokenizer, "added_tokens": added_tokens}
    return base.spec | edited | {"padding": None, "truncation": None}


def build_edited_backend(base: ModelTokenizer, edit: VocabularyEdit) -> Tokenizer:
    return configure_backend(build_backend(_build_edited_spec(base, edit)))


def write_tokenizer(base: ModelTokenizer, edit: VocabularyEdit, output_directory: Path) -> None:
    base.copy_config_files(output_directory)
    spec = _build_edited_spec(base, edit)
    (output_directory / "tokenizer.json").write_bytes(orjson.dumps(spec))
    _write_alternate_files(base, edit, spec, output_directory)
    BaseRecord.create(base.files, output_directory).save(output_directory)
    config_path = output_directory / "tokenizer_config.json"
    write_json(config_path, _build_tokenizer_config(base, edit, read_json(config_path)))
    edit.save(output_directory, base)
    if edit.is_read_only:
        _write_label_tokenizer(base, edit, output_directory)


def _write_alternate_files(
    base: ModelTokenizer, edit: VocabularyEdit, spec: TokenizerSpec, output_directory: Path
) -> None:
    """Write the edit in each other format that the base has and that can express it."""
    base_directory = base.files.directory
    if not (base.is_byte_level or edit.pre_tokenizer) and (source := find_spiece(base_directory)):
        write_spiece(source, base.tokens, _build_scored_pieces(base, edit, source), base.added_ids, output_directory)
    if (base_directory / MERGES_FILE).exists() and not (edit.pre_tokenizer or base.is_unigram):
        (output_directory / VOCAB_FILE).write_bytes(orjson.dumps(spec["model"]["vocab"]))
        write_text(output_directory / MERGES_FILE, format_merges(spec["model"]["merges"]))
    is_appended = edit.ids == list(range(len(base.tokens), len(base.tokens) + len(edit.rows)))
    if (base_directory / TEKKEN_FILE).exists() and is_appended and edit.is_strict:
        pattern, tokens = get_split_pattern(spec["pre_tokenizer"]), [base.token_to_bytes(r.token) for r in edit.rows]
        write_tekken(base_directory / TEKKEN_FILE, str(pattern), tokens, output_directory)
    if added_tokens := base.files.read_config_file("added_tokens.json"):
        retired = {row.retired for row in edit.rows}
        write_json(output_directory / "added_tokens.json", {t: i for t, i in added_tokens.items() if t not in retired})


def _write_label_tokenizer(base: ModelTokenizer, edit: VocabularyEdit, model_directory: Path) -> None:
    """Write a tokenizer that gives `edit.to_output_ids` of the adapted tokenizer's ids.

    The base's tokenizer does not: it can produce a retired id, which is now a new token's.
    """
    (directory := model_directory / LABELS_DIRECTORY).mkdir(exist_ok=True)
    # No text matches an entry with a literal space. Removing the entries would leave gaps in the ids.
    placeholders = tuple(replace(row, token=f"<read-only {row.id}>") for row in edit.rows)
    spec = _build_edited_spec(base, replace(edit, rows=placeholders, merges=()))
    (directory / "tokenizer.json").write_bytes(orjson.dumps(spec))
    config = read_json(model_directory / "tokenizer_config.json")
    write_json(directory / "tokenizer_config.json", _select_generic_class(config))
    for name in ("special_tokens_map.json", "chat_template.jinja"):
        if (model_directory / name).exists():
            shutil.copyfile(model_directory / name, directory / name)


def _select_generic_class(config: TokenizerSpec) -> TokenizerSpec:
    # In version 4 the generic class also returns token_type_ids, which `generate` rejects.
    input_names = config.get("model_input_names", ["input_ids", "attention_mask"])
    return config | {"tokenizer_class": GENERIC_TOKENIZER_CLASS, "model_input_names": input_names}


def _build_tokenizer_config(base: ModelTokenizer, edit: VocabularyEdit, saved: TokenizerSpec) -> TokenizerSpec:
    """Return the base's tokenizer_config.json, completed with the class defaults in `saved`.

    `saved` may be in the format of transformers 5, which version 4 rejects or misreads.
    """
    defaults = {key: value for key, value in saved.items() if key.endswith("_token") or key in _PORTABLE_KEYS}
    if isinstance(extra_tokens := saved.get("extra_special_tokens"), list):
        # A conversion from SentencePiece also lists its user-defined pieces there, such as Gemma's line end.
        ordinary_tokens = {token["content"] for token in base.spec["added_tokens"] if not token["special"]}
        if special_tokens := [token for token in extra_tokens if str(token) not in ordinary_tokens]:
            defaults["additional_special_tokens"] = special_tokens
    declared = base.files.read_config_file("tokenizer_config.json")
    # A special token in `saved` is the resolved one: special_tokens_map.json may override the declared one.
    config = defaults | declared | {key: value for key, value in defaults.items() if key.endswith("_token") and value}
    if added_tokens := config.get("added_tokens_decoder"):
        changed_ids = set(map(str, edit.ids))
        config["added_tokens_decoder"] = {key: token for key, token in added_tokens.items() if key not in changed_ids}
    # A model's own tokenizer class rebuilds the pre-tokenizer on load; the generic one takes the file as it is.
    if edit.pre_tokenizer or saved["tokenizer_class"] == "TokenizersBackend":
        config = _select_generic_class(config)
    return {key: value for key, value in config.items() if key not in _LOCAL_KEYS}
