"""New pieces for a unigram tokenizer, from a unigram model of the domain or from a word list (Kajiura et al.).

The domain model's best pieces are not the best additions: the base has most of them, or encodes them as two. So all of
them are added to the base's, and each round prunes those that save the fewest tokens.
"""

import io
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from tokenizers import models

from vocab_ray.errors import VocabRayError
from vocab_ray.storage.files import read_lines
from vocab_ray.vocabulary.evidence import EncodedSpans
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.scripts import UNSPACED_LETTER
from vocab_ray.vocabulary.settings import VocabularySettings
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MIN_CANDIDATES, _CANDIDATES_PER_ROW = 16_000, 4
_MAX_SPANS = 200_000
_MAX_PIECE_LENGTH = 32
_SHRINK_FACTOR = 0.6
_SCORE_MARGIN = 0.01


@dataclass(frozen=True)
class Piece:
    text: str
    count: int
    score: float


def _normalize_piece(base: ModelTokenizer, text: str) -> str:
    normalizer = base.backend.normalizer
    return ((normalizer.normalize_str(text) if normalizer else text) or text).replace(" ", "▁")


def read_included_pieces(base: ModelTokenizer, rules: TokenRules, settings: VocabularySettings) -> list[str]:
    terms = read_lines(settings.include) if settings.include else []
    pieces = [_normalize_piece(base, term if UNSPACED_LETTER.match(term) else f" {term}") for term in terms]
    for piece in pieces:
        if "▁" in piece[1:] or rules.exclusions.matches_text(piece):
            raise VocabRayError(
                f"The term {piece.lstrip('▁')!r} is excluded, or is several words and so cannot be one piece."
            )
    return [piece for piece in dict.fromkeys(pieces) if piece not in base.token_to_id]


def read_word_list(base: ModelTokenizer, rules: TokenRules, settings: VocabularySettings) -> list[str]:
    """Read `--word-list`, ignoring the score that follows a tab in SentencePiece's vocabulary files."""
    lines = read_lines(settings.word_list) if settings.word_list else []
    words = dict.fromkeys(_normalize_piece(base, line.partition("\t")[0].strip()) for line in lines)
    if invalid_word := next((word for word in words if "▁" in word[1:]), None):
        raise VocabRayError(f"{settings.word_list} lists {invalid_word!r}, but a piece cannot contain a space.")
    return [word for word in words if not rules.exclusions.matches_text(word)]


class PieceLearner:
    def __init__(
        self, spans: EncodedSpans, rules: TokenRules, retired_ids: Collection[int], user_pieces: Sequence[str]
    ) -> None:
        self._base, self._spans, self._rules = spans.base, spans, rules
        words = [piece.lstrip("▁") for piece in user_pieces]
        is_masked = spans.get_mask([*words, *(" " + word for word in words)])
        rows = np.flatnonzero((spans.lengths > 1) & (spans.table.counts > 0) & ~is_masked)
        self._rows = rows[np.argsort(-spans.table.weights[rows], kind="stable")[:_MAX_SPANS]]
        self._texts = [spans.texts[row] for row in self._rows]
        self._kept_scores = dict(self._base.spec["model"]["vocab"])
        self._min_score = min(self._kept_scores.values())
        self._split_scores: dict[str, float] = {}
        for index in retired_ids:
            del self._kept_scores[self._base.tokens[index]]

    def learn_pieces(self, budget: int, included: Sequence[str], listed: Sequence[str]) -> list[Piece]:
        """Return at most `budget` pieces, best first."""
        candidates = self._select_word_forms(listed) if listed else self._train_candidates(budget)
        pieces = [*included, *(piece for piece in candidates if piece not in included)]
        counts = self._count_pieces(dict.fromkeys(pieces[:budget] if listed else pieces, 1))[0]
        while not listed:
            counts, piece_rows = self._count_pieces(counts)
            known = self._kept_scores.keys() | counts.keys()
            savings = {
                piece: int(self._spans.table.weights[rows].sum()) * (_count_min_parts(piece, known) - 1)
                for piece, rows in piece_rows.items()
                if piece not in included and self._spans.groups.has_min_group_count(rows, self._rules.min_documents)
            }
            max_count = max(int(_SHRINK_FACTOR * len(counts)), budget)
            pieces = [*included, *sorted(savings, key=lambda piece: (-savings[piece], piece))][:max_count]
            has_converged, counts = len(pieces) == len(counts), {piece: counts[piece] for piece in pieces}
            if has_converged:
                break
        return [Piece(piece, counts[piece], score) for piece, score in self._compute_scores(counts).items()]

    def _select_word_forms(self, words: Sequence[str]) -> list[str]:
        """Return each word as listed, or with a leading space if that form is more frequent in the corpus."""
        spaced = {word: "▁" + word.lstrip("▁") for word in words}
        forms = {word: [f for f in (word, spaced[word]) if f not in self._base.token_to_id] for word in words}
        counts = self._count_pieces(dict.fromkeys(chain.from_iterable(forms.values()), 1))[0]
        best = {word: max(forms[word], key=counts.__getitem__) for word in words if forms[word]}
        return list(dict.fromkeys(form for word, form in best.items() if form == word or counts[form]))

    def _train_candidates(self, budget: int) -> list[str]:
        import sentencepiece

        if not self._texts:
            return []
        texts = (re.sub(r"[▁\s]+", " ", _normalize_piece(self._base, text)) for text in self._texts)
        words = zip(texts, self._spans.table.counts[self._rows].tolist(), strict=True)
        # The trainer considers only substrings that occur in 2 lines, whatever a line's count.
        lines = (line for word, count in words for line in [f"{word}\t{count}"] * min(count, 2))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=(model := io.BytesIO()),
            input_format="tsv",
            vocab_size=max(_MIN_CANDIDATES, _CANDIDATES_PER_ROW * budget),
            hard_vocab_limit=False,
            max_sentencepiece_length=_MAX_PIECE_LENGTH,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            num_threads=1,  # the result would depend on their number
            minloglevel=2,
        )
        domain = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        return [piece for piece in domain.id_to_piece(list(range(3, len(domain)))) if self._is_allowed(piece)]

    def _is_allowed(self, piece: str) -> bool:
        """Check the token rules, and that the base has every character, so that all text decodes as before."""
        text, known = piece.replace("▁", " "), self._base.token_to_id
        is_new = piece not in known and all(character in known for character in piece)
        return is_new and self._rules.is_valid_token(text) and self._rules.passes_privacy_rules(text)

    def _compute_scores(self, counts: Mapping[str, int]) -> dict[str, float]:
        """Score each piece by its log frequency, but above the total score of the base pieces that it replaces."""
        base, split_scores = self._base, self._split_scores
        for piece in counts.keys() - split_scores.keys():
            split_scores[piece] = sum(base.scores[part] or self._min_score for part in base.tokenize_entry(piece))
        log_probs = np.log(np.maximum(list(counts.values()), 1) / (self._spans.total_tokens + 1)).clip(self._min_score)
        return {
            p: float(np.float32(max(log_prob, split_scores[p] + _SCORE_MARGIN)))
            for p, log_prob in zip(counts, log_probs, strict=True)
        }

    def _count_pieces(self, prior_counts: Mapping[str, int]) -> tuple[dict[str, int], dict[str, np.ndarray]]:
        """Encode the spans with pieces scored from `prior_counts`, and return each piece's count and span indices."""
        entries = [*self._compute_scores(prior_counts).items(), *self._kept_scores.items()]
        tokenizer = self._base.build_no_prefix_tokenizer()
        unknown = self._base.tokens[self._base.spec["model"]["unk_id"]]
        tokenizer.model = models.Unigram(entries, [piece for piece, _ in entries].index(unknown), False)
        token_spans = self._spans.find_token_spans(tokenizer, self._rows, len(prior_counts))
        piece_rows = dict(zip(prior_counts, token_spans, strict=True))
        return {piece: int(self._spans.table.counts[rows].sum()) for piece, rows in piece_rows.items()}, piece_rows


def _count_min_parts(piece: str, known: Collection[str]) -> int:
    """Return the minimum number of other `known` pieces that concatenate to `piece`."""
    min_parts = [0]
    for end in range(1, len(piece) + 1):
        starts = range(end == len(piece), end)
        min_parts.append(
            1 + min((min_parts[start] for start in starts if piece[start:end] in known), default=len(piece))
        )
    return min_parts[-1]
