"""Detection of spans that may identify a person. They are masked before learning, so no token derives from them.

Document counts cannot do this: a patient's name occurs in each of that patient's notes, and a doctor's in thousands.
"""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vocab_ray.vocabulary.contexts import count_contexts
from vocab_ray.vocabulary.counting import UNIT_WEIGHT, SpanCounts
from vocab_ray.vocabulary.rules import Exclusions
from vocab_ray.vocabulary.settings import RuleSettings

_MAX_REQUIRED_CONTEXTS = 5
# A span with fewer contexts than required is repetitive if it also has fewer than this many per occurrence.
_MIN_CONTEXTS_PER_OCCURRENCE = 0.7
_MIN_LOWERCASE_SHARE = 0.3
# "Act" is nearly always capitalised in judgments, but "act" has far more contexts than a mistyped name.
_COMMON_WORD_CONTEXTS, _COMMON_WORD_LOWERCASE_SHARE = 28, 0.01
_MAX_TITLE_SHARE = 0.1
_MIN_LOWERCASE_PAIR_RATIO = 0.002
_SHORT_UPPERCASE = r"^\p{Lu}(?:\p{Lu}.?.?|.\p{Lu}.?)$"
# Statistics miss "May" and "March", which are verbs too, and every month in a lower-case corpus.
_MONTH = r"^(?:May|MAY|March|MARCH|(?i:january|february|april|june|july|august|(?:septem|octo|novem|decem)ber))$"
# In Japanese and Chinese a span is a clause, so a clause with an honorific is masked whole.
_HONORIFIC = r"[\p{Han}\p{Katakana}\p{Hangul}](?:さん|くん|ちゃん|様|氏|殿|先生|女士|씨|님)"
_LABELLED_HAN_NAME = r"(?:患者|患者名|氏名|名前|姓名)[:：]\p{Zs}*(?P<name>\p{Han}{1,3}\p{Zs}?\p{Han}{1,3})(?:\PL|$)"
_NOT_CASED_LETTERS = r"[^\p{Lu}\p{Ll}\p{Lt}\p{M}]+"
# Matches "Li", "SMITH" and "deVries", but not "A", "mmHg" or "mRNA".
_CAPITALISED = r"^[\p{Lu}\p{Lt}].|\p{Lu}(?:\p{Ll}{2}|\p{L}{3})"


def _match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _fold_words(words: pa.Array) -> np.ndarray:
    """Return an index per word that ignores letter case and accents, as user names do."""
    folded = pc.replace_substring_regex(pc.utf8_normalize(pc.utf8_lower(words), "NFKD"), r"\p{M}", "")
    return folded.dictionary_encode().indices.to_numpy()


def _find_labelled_han_names(spans: pa.Array) -> np.ndarray | bool:
    """Mark the spans that contain the first or last 2 characters of a name that follows a label such as 氏名."""
    matches = pc.extract_regex(spans, _LABELLED_HAN_NAME).drop_null()
    names = ("".join(name.split()) for name in matches.field("name").to_pylist())
    bigrams = {(part[0], part[1]) for name in names for part in (name[:2], name[-2:])}
    return bool(bigrams) and np.array([not bigrams.isdisjoint(pairwise(span)) for span in spans.to_pylist()])


class IdentifierDetector:
    """Classifies each distinct span of a counted corpus. Boolean attributes have one entry per span."""

    def __init__(self, counts: SpanCounts, settings: RuleSettings) -> None:
        self._counts = counts
        self.min_contexts = min(settings.min_documents, _MAX_REQUIRED_CONTEXTS)
        self._context_counts = count_contexts(counts.context_masks)
        expected = np.minimum(self.min_contexts, _MIN_CONTEXTS_PER_OCCURRENCE * counts.weights / UNIT_WEIGHT)
        self._is_repetitive = self._context_counts < expected
        self.is_capitalised = np.zeros(len(counts.spans), bool)
        self.is_identifier = self._is_repetitive.copy()
        if not settings.join_capitalised:
            self._mark_names()

    def _mark_names(self) -> None:
        """Set `is_capitalised` and `is_identifier` from the statistics of the words in each span."""
        counts = self._counts
        span_words = pc.split_pattern_regex(counts.spans, _NOT_CASED_LETTERS)
        is_word = pc.greater(pc.utf8_length(span_words.flatten()), 1)
        spans = pc.list_parent_indices(span_words).filter(is_word).to_numpy()
        words = span_words.flatten().filter(is_word).dictionary_encode()
        word_indices = words.indices.to_numpy()
        is_capitalised = _match_pattern(words.dictionary, _CAPITALISED)[word_indices]
        folded = _fold_words(words.dictionary)[word_indices]

        def sum_by_word(values: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
            return np.bincount(folded, values[spans] * is_selected)[folded]

        # An e-mail address in a header is no evidence that a name is a common word.
        is_evidence = ~is_capitalised & ~self._is_repetitive[spans]
        lowercase, capitalised = sum_by_word(counts.weights, is_evidence), sum_by_word(counts.weights, is_capitalised)
        has_many_contexts = sum_by_word(self._context_counts >= _COMMON_WORD_CONTEXTS, is_evidence) > 0
        min_share = np.where(has_many_contexts, _COMMON_WORD_LOWERCASE_SHARE, _MIN_LOWERCASE_SHARE)
        is_name = lowercase < min_share * (lowercase + capitalised)

        # An acronym is introduced in parentheses, as in "computed tomography (CT)".
        is_short_uppercase = _match_pattern(words.dictionary, _SHORT_UPPERCASE)[word_indices]
        is_definition = _match_pattern(counts.spans, r"^ \(\pL+$") & (self._context_counts >= _MAX_REQUIRED_CONTEXTS)
        is_acronym = is_short_uppercase & (sum_by_word(is_definition, is_short_uppercase) > 0)
        is_name &= ~is_acronym

        for has_case in (is_capitalised, ~is_capitalised):
            titled, total = sum_by_word(counts.title_counts, has_case), sum_by_word(counts.counts, has_case)
            is_name |= has_case & (titled > _MAX_TITLE_SHARE * total)
        # Beside many uses of "Mr Ng", some uses of "ng" are that name too.
        lowercase_count = sum_by_word(counts.counts, ~is_capitalised)
        is_name |= ~is_capitalised & (
            sum_by_word(counts.title_counts, is_capitalised) > _MAX_TITLE_SHARE * lowercase_count
        )
        self.is_identifier[spans[is_name | _match_pattern(words.dictionary, _MONTH)[word_indices]]] = True
        self.is_identifier |= _match_pattern(counts.spans, _HONORIFIC) | _find_labelled_han_names(counts.spans)
        self.is_capitalised[spans[is_capitalised & ~is_acronym]] = True

    def find_unattested_boundaries(self, span_indices: np.ndarray) -> np.ndarray:
        """Return the positions in running text `span_indices` whose span must not join the previous one.

        A common word can be a name too. So a capitalised span joins a neighbour only if the text also has that pair in
        lower case: "The patient" and "the Act" pass, and "Brown has" does not.
        """
        is_capitalised = self.is_capitalised.take(span_indices)
        is_checked = is_capitalised[:-1] | is_capitalised[1:]
        checked = np.flatnonzero(is_checked)
        spans = self._counts.spans
        folded = pc.utf8_lower(pc.utf8_ltrim_whitespace(spans)).dictionary_encode().indices.to_numpy()
        # Each int64 of this view overlaps 2 consecutive int32 values.
        pairs = np.ndarray(len(is_checked), np.int64, folded.take(span_indices), strides=4)
        checked_pairs = pa.array(pairs[checked]).dictionary_encode()
        matches = pc.index_in(pairs[~is_checked], checked_pairs.dictionary).drop_null().to_numpy()
        pair_indices = checked_pairs.indices.to_numpy()
        lowercase = np.bincount(matches, minlength=len(checked_pairs.dictionary))
        is_attested = lowercase >= np.maximum(self.min_contexts, _MIN_LOWERCASE_PAIR_RATIO * np.bincount(pair_indices))
        is_cut = np.zeros(len(span_indices) + 1, bool)
        is_cut[checked + 1] = ~is_attested[pair_indices]
        # Sentence-final punctuation never precedes lower case, so there the next boundary decides.
        is_punctuation = ~_match_pattern(spans, r"[\pL\pN]")
        after_punctuation = checked[is_punctuation[span_indices[checked]]] + 1
        is_cut[after_punctuation] &= is_cut[after_punctuation + 1]
        return np.flatnonzero(is_cut)


def select_printable_words(table: pa.Table, settings: RuleSettings) -> pa.Array:
    """Return the words of the span counts in `table` that a word list may show."""
    counts, exclusions = SpanCounts.from_table(table), Exclusions(settings.exclude)
    detector = IdentifierDetector(counts, settings)
    has_support = np.diff(counts.group_offsets) >= settings.min_documents
    is_word = _match_pattern(counts.spans, r"^ \pL+$")
    spans = counts.spans.filter(is_word & has_support & ~detector.is_identifier & ~detector.is_capitalised)
    return pa.array([span[1:] for span in spans.to_pylist() if not exclusions.matches_text(span)], pa.string())
