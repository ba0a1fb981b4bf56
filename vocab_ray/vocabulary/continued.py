"""Continued BPE training on the domain's text, for the `words` and `phrases` methods."""

from collections.abc import Iterator, Sequence

import numpy as np
import regex

from vocab_ray.vocabulary.evidence import BpeTrainingData
from vocab_ray.vocabulary.merging import BOUNDARY, BpeTrainer, Merge, Pieces, SymbolStream
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_SEVERAL_WORDS = regex.compile(r"[\p{L}\p{M}][^\p{L}\p{M}]|\S ")


def continue_bpe(data: BpeTrainingData, rules: TokenRules, terms: Sequence[Pieces]) -> Iterator[Merge]:
    """Yield merges in rank order, starting with those that build `terms`."""
    base, symbols, weights = rules.base, data.stream.symbols, data.stream.weights
    corpus_end = len(symbols)
    if terms:
        # Each term is appended with more weight than the whole corpus, so that BPE builds it first.
        weights = np.ones(len(symbols), np.int64) if weights is None else weights
        extra = np.array([symbol for term in terms for symbol in (*(piece + 1 for piece in term), BOUNDARY)], np.int32)
        symbols, weights = np.append(symbols, extra), np.append(weights, [1 + weights.sum()] * len(extra))
    occurrences: dict[str, int] = {}

    def is_allowed(pieces: Pieces, positions: np.ndarray) -> bool:
        token, start = base.join_tokens(pieces), int(positions[0])
        text = _decode_symbols(base, symbols, start, start + len(pieces))
        if token in base.token_to_id or token in occurrences or not rules.is_valid_token(text):
            return False
        if (
            base.tokenize_entry(token) != pieces
        ):  # the pieces are from two pre-tokens, which the text alone does not show
            return False
        corpus_positions = positions[: positions.searchsorted(corpus_end)] if terms else positions
        if len(corpus_positions) == len(positions) and not (
            rules.passes_privacy_rules(text)
            and data.has_min_group_count(positions, rules.min_documents)
            and (not _SEVERAL_WORDS.search(text) or data.has_independent_contexts(positions, len(pieces)))
        ):
            return False
        occurrences[token] = data.count_occurrences(corpus_positions)
        return True

    min_weight = data.unit_weight * min(rules.min_documents, 2)
    for merge in BpeTrainer(SymbolStream(symbols, weights), len(base.tokens), min_weight).learn_merges(is_allowed):
        yield Merge(merge.left, merge.right, merge.weight, occurrences[base.join_tokens(merge.pieces)])


def _decode_symbols(base: ModelTokenizer, symbols: np.ndarray, start: int, end: int) -> str:
    """Decode `symbols[start:end]`, extended to whole characters because the rules cannot classify a partial one."""

    def is_inside_character(position: int) -> bool:
        symbol = symbols.item(position)
        return symbol != BOUNDARY and base.token_bytes[symbol - 1][0] & 0xC0 == 0x80

    while is_inside_character(start) and symbols[start - 1] != BOUNDARY:
        start -= 1
    while is_inside_character(end):
        end += 1
    return b"".join([base.token_bytes[symbol - 1] for symbol in symbols[start:end].tolist()]).decode(errors="ignore")
