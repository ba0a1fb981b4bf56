"""A pre-tokenizer that lets tokens span words without moving any base boundary.

A looser pattern would let base merges apply across old boundaries and lengthen some texts. This one matches the base's
own pre-tokens, and concatenates neighbours only at boundaries that no base token crosses.
"""

import string
from collections.abc import Iterable
from itertools import groupby

import regex

from vocab_ray.errors import VocabRayError
from vocab_ray.vocabulary.marks import build_mark_boundary_pattern, splits_at_marks
from vocab_ray.vocabulary.tokenizer import ModelTokenizer, TokenizerSpec, flatten_components

# What ByteLevel applies when `use_regex` is set: GPT-2's pattern.
_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Bounds a chunk, so that time stays linear on text without digits or line ends.
_MAX_PRE_TOKENS = 128


def find_lookup_only_ids(base: ModelTokenizer) -> list[int]:
    """Return the ids that only `ignore_merges` lookup produces. Inside a longer chunk they would be split."""
    if not base.spec["model"].get("ignore_merges"):
        return []
    ids = [i for i in range(len(base.tokens)) if i not in base.added_ids and base.decode_token(i)]
    with base.disable_whole_word_lookup():
        unmerged = base.find_round_trip_failures(ids)
    return sorted(set(unmerged) - set(base.find_round_trip_failures(unmerged)))


def build_phrase_pre_tokenizer(
    base: ModelTokenizer, isolated_ids: Iterable[int], *, joins_words: bool = True
) -> TokenizerSpec | None:
    """Return the pre-tokenizer, or None if the base does not split at spaces. Each of `isolated_ids` stays a chunk.

    Without `joins_words`, it joins only the parts of a word that the base splits at combining marks.
    """
    pattern_and_steps = _split_pre_tokenizer(base)
    if pattern_and_steps is None:
        return None
    pattern, (*outer, byte_level) = pattern_and_steps
    boundaries = [_build_boundary_pattern(base)] if joins_words else []
    boundaries += [build_mark_boundary_pattern(base)] if splits_at_marks(base) else []
    pre_token, boundary = f"(?>{pattern})", f"(?:{'|'.join(boundaries)})"
    words = sorted(base.token_bytes[index].decode() for index in isolated_ids)
    not_isolated = rf"(?!{_build_trie_pattern(words)})" if words else ""
    chunk = f"{not_isolated}{pre_token}(?:{boundary}{not_isolated}{pre_token}){{0,{_MAX_PRE_TOKENS - 1}}}|{pre_token}"
    split = {"type": "Split", "pattern": {"Regex": chunk}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [*outer, split, byte_level | {"use_regex": False}]}


def _split_pre_tokenizer(base: ModelTokenizer) -> tuple[str, list[TokenizerSpec]] | None:
    """Return the pattern that splits words and the other steps, or None if nothing splits at spaces."""
    steps = flatten_components(base.spec["pre_tokenizer"])
    if not base.is_byte_level:
        if not all(_is_without_splits(step, base) for step in steps):
            raise _create_unsupported_error(base)
        return None
    *outer, byte_level = steps
    if byte_level["type"] != "ByteLevel" or byte_level["add_prefix_space"]:
        raise _create_unsupported_error(base)
    if byte_level.get("use_regex", True):
        pattern = _BYTE_LEVEL_PATTERN
    elif outer and _is_isolating_split(outer[-1]):
        pattern = outer.pop()["pattern"]["Regex"]
    else:
        raise _create_unsupported_error(base)
    return pattern, [*outer, byte_level]


def has_phrase_pre_tokenizer(base: ModelTokenizer) -> bool:
    """Return whether `--method phrases` supports the tokenizer."""
    try:
        _split_pre_tokenizer(base)
    except VocabRayError:
        return False
    return not base.is_unigram


def _create_unsupported_error(base: ModelTokenizer) -> VocabRayError:
    return VocabRayError(
        f"The pre-tokenizer of {base.files.name} does not support --method phrases; use --method words."
    )


def _is_without_splits(step: TokenizerSpec, base: ModelTokenizer) -> bool:
    if step["type"] == "Metaspace":
        return not step.get("split", True)
    # Gemma splits at spaces after its normalizer has replaced them all.
    normalizer = base.backend.normalizer
    return step.get("pattern") == {"String": " "} and bool(normalizer) and " " not in normalizer.normalize_str("a b")


def _is_isolating_split(step: TokenizerSpec) -> bool:
    # Keeping only the matches is equivalent for the usual patterns, which match every character.
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    return step["type"] == "Split" and "Regex" in step["pattern"] and keeps_matches


def _build_boundary_pattern(base: ModelTokenizer) -> str:
    """Build a zero-width pattern for the boundaries at which two base pre-tokens may share a chunk."""
    # A partial character could be any character, so it counts as a letter.
    text = b"\n".join(base.ordinary_token_bytes).decode(errors="replace").replace("\ufffd", "\u00aa")
    before_space = set(regex.findall(r"[^\s\p{N}](?= )", text))
    after_letter = set(regex.findall(r"(?<=[\p{L}\p{M}])[!-/:-@\[-`{-~]", text))
    excluded = "".join(_escape_character(mark) for mark in sorted(before_space) if mark.isascii())
    if not all(mark.isascii() for mark in before_space):
        excluded += r"\x{80}-\x{10ffff}"
    marks = "".join(_escape_character(mark) for mark in string.punctuation if mark not in after_letter)
    return rf"(?:(?<=[^\s\p{{N}}{excluded}])(?= )" + (rf"|(?<=\p{{L}})(?=[{marks}]))" if marks else ")")


def _escape_character(character: str) -> str:
    return "\\" + character if character in string.punctuation else character


def _build_trie_pattern(words: list[str]) -> str:
    """Build a trie-shaped pattern from sorted `words`, so that matching does not try each word in turn."""
    branches = []
    for first, group in groupby(words, key=lambda word: word[:1]):
        suffixes = [word[1:] for word in group]
        if not first:
            continue
        # A word that ends here is whole only if no letter follows.
        ending = [r"(?!\p{L})" if first.isalpha() else ""] if "" in suffixes else []
        tails = ending + ([_build_trie_pattern(suffixes)] if any(suffixes) else [])
        branches.append(_escape_character(first) + (tails[0] if len(tails) == 1 else f"(?:{'|'.join(tails)})"))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
