"""Checking that the tokenizer files beside tokenizer.json give its ids. Each is read by some other runtime."""

from collections.abc import Sequence
from pathlib import Path

from vocab_ray.storage.files import read_json
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.spiece import SPIECE_FILES
from vocab_ray.vocabulary.tekken import TEKKEN_FILE, read_tekken_tokens
from vocab_ray.vocabulary.tokenizer import ModelTokenizer, TokenizerSpec, flatten_components

VOCAB_FILE, MERGES_FILE = "vocab.json", "merges.txt"
ALTERNATE_FILES = (*SPIECE_FILES, TEKKEN_FILE, VOCAB_FILE, MERGES_FILE)


def get_split_pattern(pre_tokenizer: TokenizerSpec | None) -> str | None:
    return next((step.get("pattern", {}).get("Regex") for step in flatten_components(pre_tokenizer)), None)


def format_merges(merges: Sequence[Sequence[str]]) -> str:
    return "#version: 0.2\n" + "".join([f"{left} {right}\n" for left, right in merges])


def find_disagreeing_files(
    base: ModelTokenizer, adapted: ModelTokenizer, edit: VocabularyEdit | None, texts: Sequence[str]
) -> dict[str, bool]:
    """Return, for each of `ALTERNATE_FILES` that `adapted` has, whether it differs from its tokenizer.json."""
    directory = adapted.files.directory
    names = [name for name in ALTERNATE_FILES if (directory / name).exists()]
    is_edited = adapted.tokens != base.tokens or bool(edit and edit.pre_tokenizer)

    def is_disagreeing(name: str) -> bool:
        path, base_path = directory / name, base.files.directory / name
        if not is_edited and base_path.exists() and path.read_bytes() == base_path.read_bytes():
            return False
        if name in SPIECE_FILES:
            return _is_spiece_disagreeing(name, base, adapted, texts)
        if name == TEKKEN_FILE:
            return _is_tekken_disagreeing(adapted, edit)
        return bool(edit and edit.pre_tokenizer) or _is_bpe_table_disagreeing(path, adapted)

    return {name: is_disagreeing(name) for name in names}


def _find_spiece_mismatches(name: str, tokenizer: ModelTokenizer, texts: Sequence[str]) -> set[int]:
    from sentencepiece import SentencePieceProcessor

    native = SentencePieceProcessor(str(tokenizer.files.directory / name))
    # XLM-R's class shifts every id by 1.
    middle_id = native.vocab_size() // 2
    shift = int(tokenizer.is_unigram and tokenizer.token_to_id.get(native.id_to_piece(middle_id)) == middle_id + 1)
    pairs = enumerate(zip(native.encode(list(texts), num_threads=1), tokenizer.encode(texts), strict=True))
    return {index for index, (native_ids, ids) in pairs if [i + shift for i in native_ids] != ids}


def _is_spiece_disagreeing(name: str, base: ModelTokenizer, adapted: ModelTokenizer, texts: Sequence[str]) -> bool:
    """Texts on which the base's own two files differ are exempt, such as those that start with a space on Mistral."""
    try:
        mismatched = [texts[index] for index in _find_spiece_mismatches(name, adapted, texts)]
        if not (mismatched and (base.files.directory / name).exists()):
            return bool(mismatched)
        return len(_find_spiece_mismatches(name, base, mismatched)) < len(mismatched)
    except RuntimeError:  # not a SentencePiece model: Llama 3's tokenizer.model is a tiktoken file
        return True


def _is_tekken_disagreeing(adapted: ModelTokenizer, edit: VocabularyEdit | None) -> bool:
    """tiktoken merges in the order of ids and looks up whole pre-tokens, so equal tables are not enough."""
    pattern, tokens = read_tekken_tokens(adapted.files.directory / TEKKEN_FILE)
    spec = read_json(adapted.files.directory / "tokenizer.json")
    expected = {index: token for index, token in enumerate(adapted.token_bytes) if index not in adapted.added_ids}
    merged_ids = [adapted.token_to_id[left + right] for left, right in adapted.spec["model"]["merges"]]
    is_ordered = merged_ids == sorted(merged_ids) and (edit is None or edit.is_strict)
    return not (is_ordered and tokens == expected and pattern == get_split_pattern(spec["pre_tokenizer"]))


def _is_bpe_table_disagreeing(path: Path, adapted: ModelTokenizer) -> bool:
    if path.name == MERGES_FILE:
        lines = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
        merges = [line.split(" ") for line in lines if not line.startswith("#version")]
        return bool(merges != adapted.spec["model"].get("merges"))
    added_tokens = {adapted.tokens[index]: index for index in adapted.added_ids}
    return bool(added_tokens | read_json(path) != adapted.token_to_id)
