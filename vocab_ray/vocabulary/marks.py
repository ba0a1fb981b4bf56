"""Joining words that a pre-tokenizer splits at combining marks, as those of Llama 3 and Qwen do at each vowel sign.

Two pre-tokens are joined only where no base token crosses their boundary, so the base's merges give the same pieces.
"""

from collections import defaultdict
from functools import cache
from itertools import groupby, pairwise

import regex

from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# Hebrew, Arabic, and the scripts of South and Southeast Asia.
_CODE_POINTS = range(0x590, 0x1D00)
SCRIPT_CLASS = f"[{chr(_CODE_POINTS[0])}-{chr(_CODE_POINTS[-1])}]"
SCRIPT_CHARACTER = regex.compile(SCRIPT_CLASS)
_MARK = regex.compile(r"\p{M}")
_WORD_WITH_MARK = "कित"
# A character, or the part of one at either end of a token.
_UTF8_UNIT = regex.compile(rb"[\x00-\x7f]|[\xc0-\xff][\x80-\xbf]*|[\x80-\xbf]+")


def splits_at_marks(base: ModelTokenizer) -> bool:
    return base.is_byte_level and len(base.backend.pre_tokenizer.pre_tokenize_str(_WORD_WITH_MARK)) > 1


@cache
def _index_characters() -> dict[bytes, frozenset[str]]:
    """Map each prefix and suffix of the encoding of a letter or mark to the characters that it may be part of."""
    characters = defaultdict(set)
    for character in regex.findall(r"[\p{L}\p{M}]", "".join(map(chr, _CODE_POINTS))):
        encoded = character.encode()
        for index in range(len(encoded)):
            characters[encoded[index:]].add(character)
            characters[encoded[: index + 1]].add(character)
    return {part: frozenset(values) for part, values in characters.items()}


def _find_crossed_pairs(base: ModelTokenizer) -> dict[str, set[str]]:
    """Map each character to those that follow it inside some base token, where one of the two is a mark."""
    index, unit_pairs = _index_characters(), set[tuple[bytes, bytes]]()
    for token in base.ordinary_token_bytes:
        if not token.isascii():
            unit_pairs.update(pairwise(_UTF8_UNIT.findall(token)))
    marks, following = set(_MARK.findall("".join(map(chr, _CODE_POINTS)))), defaultdict[str, set[str]](set)
    for left, right in unit_pairs:
        for character in index.get(left, ()) if right in index else ():
            following[character] |= index[right] if character in marks else index[right] & marks
    return {character: values for character, values in following.items() if values}


def _format_class(characters: frozenset[str] | list[str]) -> str:
    runs = groupby(enumerate(sorted(characters)), key=lambda item: ord(item[1]) - item[0])
    ranges = ([character for _, character in run] for _, run in runs)
    return "[" + "".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else "".join(run) for run in ranges) + "]"


def build_mark_boundary_pattern(base: ModelTokenizer) -> str:
    """Build a zero-width pattern for the boundaries beside a mark at which two base pre-tokens may share a chunk."""
    groups = defaultdict(list)
    for character, following in sorted(_find_crossed_pairs(base).items()):
        groups[frozenset(following)].append(character)
    crossed = "|".join(f"(?<={_format_class(left)}){_format_class(right)}" for right, left in groups.items())
    beside_mark = r"(?:(?<=[\p{L}\p{M}])(?=\p{M})|(?<=\p{M})(?=\p{L}))"
    return f"(?<={SCRIPT_CLASS})(?={SCRIPT_CLASS}){beside_mark}" + (f"(?!{crossed})" if crossed else "")
