"""Which pieces of a unigram model can be replaced (Kajiura et al., sections 3.3 and 4)."""

from collections.abc import Iterable, Iterator

import regex

from vocab_ray.vocabulary.scripts import compile_script_pattern
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_NUMERALS_AND_SYMBOLS = regex.compile(r"▁?[^\p{L}\p{M}▁]{2,}")


def is_decomposable(base: ModelTokenizer, index: int) -> bool:
    """Check that a piece can be split into known characters. A score of 0 marks a sentinel, byte or special token."""
    piece, is_ordinary = base.tokens[index], base.scores[index] < 0 and index not in base.added_ids
    return is_ordinary and len(piece) > 1 and all(character in base.token_to_id for character in piece)


def find_decomposable_ids(base: ModelTokenizer) -> list[int]:
    """Return the decomposable ids, lowest score first."""
    ids = [index for index in range(len(base.tokens)) if is_decomposable(base, index)]
    return sorted(ids, key=lambda index: (base.scores[index], -index))


def _find_splits(base: ModelTokenizer, piece: str) -> list[tuple[str, str]]:
    splits = ((piece[:index], piece[index:]) for index in range(1, len(piece)))
    return [(left, right) for left, right in splits if left in base.token_to_id and right in base.token_to_id]


def is_numeral_or_symbol(piece: str) -> bool:
    return bool(_NUMERALS_AND_SYMBOLS.fullmatch(piece))


def select_composite_ids(base: ModelTokenizer, ids: Iterable[int]) -> Iterator[int]:
    """Yield the `ids` that can be removed together: runs of numerals or symbols, and pairs of 2 kept pieces."""
    removed: set[str] = set()
    required: set[str] = set()
    for index in ids:
        if (piece := base.tokens[index]) in required:
            continue
        if not is_numeral_or_symbol(piece):
            if not (splits := [halves for halves in _find_splits(base, piece) if removed.isdisjoint(halves)]):
                continue
            required.update(max(splits, key=lambda halves: sum(base.scores[base.token_to_id[half]] for half in halves)))
        removed.add(piece)
        yield index


def count_replaceable_pieces(base: ModelTokenizer, script: str | None) -> dict[str, int]:
    """Count the pieces in each category of the paper's Table 1."""
    is_in_script, ids = compile_script_pattern(script).search, find_decomposable_ids(base)
    symbols = {index for index in ids if is_numeral_or_symbol(base.tokens[index])}
    words = [index for index in ids if index not in symbols and is_in_script(base.tokens[index])]
    composite = sum(1 for _ in select_composite_ids(base, words))
    return {
        "vocabulary": len(base.tokens),
        "in_script": sum(bool(is_in_script(piece)) for i, piece in enumerate(base.tokens) if i not in base.added_ids),
        "composite": composite,
        "numerals_and_symbols": len(symbols),
        "replaceable": composite + len(symbols),
    }
