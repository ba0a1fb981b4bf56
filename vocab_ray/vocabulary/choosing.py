"""Building a `VocabularyEdit` from a counted corpus and settings."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, islice, tee
from typing import Self

import pyarrow as pa

from vocab_ray.data.corpus import Corpus
from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress
from vocab_ray.storage.files import read_lines
from vocab_ray.vocabulary.edit import ADDED, PADDING, ChangedRow, VocabularyEdit
from vocab_ray.vocabulary.evidence import EncodedSpans
from vocab_ray.vocabulary.merging import Merge, Pieces
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.selectors import SELECTORS, CountedCorpus, TokenSelector
from vocab_ray.vocabulary.settings import DEFAULT_BUDGET, VocabularySettings
from vocab_ray.vocabulary.slots import ReusableId, ReusableIdFinder, UndertrainedTokenSource, read_listed_ids
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import ModelTokenizer
from vocab_ray.vocabulary.unigram import PieceLearner, read_included_pieces, read_word_list


def _read_include_file(settings: VocabularySettings) -> list[str]:
    return read_lines(settings.include) if settings.include else []


def read_included_terms(base: ModelTokenizer, rules: TokenRules, settings: VocabularySettings) -> list[Pieces]:
    """Return the base ids, as in running text, of each `--include` term that is not yet a single token."""
    terms: dict[Pieces, None] = {}
    rules = rules.extend_for_terms(lines := _read_include_file(settings))
    for term in lines:
        if rules.exclusions.matches_text(term):
            raise VocabRayError(f"The term {term!r} is in both --include and --exclude.")
        forms = (form for form in (" " + term, term) if rules.is_valid_token(form))
        pieces = tuple(base.encode_fragments(list(islice(forms, 1)))[0].tolist())
        if not pieces or (len(pieces) > 1 and not rules.unmergeable_ids.isdisjoint(pieces)):
            reason = rules.explain_invalid_term(term)
            raise VocabRayError(f"The term {term!r} cannot be one token under --method {rules.method}: {reason}.")
        terms[pieces] = None
    return [pieces for pieces in terms if len(pieces) > 1]


def validate_vocabulary_settings(base: ModelTokenizer, rules: TokenRules, settings: VocabularySettings) -> None:
    """Run the validation that does not need the corpus."""
    if base.is_unigram:
        read_included_pieces(base, rules, settings)
        read_word_list(base, rules, settings)
    elif settings.slots == "composite" or settings.word_list:
        raise VocabRayError(f"--slots composite and --word-list need a unigram tokenizer; {base.files.name} has BPE.")
    else:
        read_included_terms(base, rules, settings)
    if settings.slots_file:
        read_listed_ids(base, settings.slots_file)


def resolve_budget(rules: TokenRules, settings: VocabularySettings, default_budget: int = DEFAULT_BUDGET) -> int:
    """Return `--budget`, or else the size of `--word-list`, or else `default_budget` raised to fit `--include`."""
    base = rules.base
    if settings.budget is not None:
        return settings.budget
    if not base.is_unigram:
        return max(default_budget, sum(len(term) - 1 for term in read_included_terms(base, rules, settings)))
    included, listed = read_included_pieces(base, rules, settings), read_word_list(base, rules, settings)
    return len(included) + len(listed) if listed else max(default_budget, len(included))


class VocabularyBuilder:
    """Builds the edits of any number of methods from one pass over the counts."""

    def __init__(self, corpus: CountedCorpus) -> None:
        self._base, self._corpus, self.spans = corpus.spans.base, corpus, corpus.spans

    @classmethod
    def from_counts(cls, corpus: Corpus, counts: pa.Table, splitter: SpanSplitter, rules: TokenRules) -> Self:
        return cls(CountedCorpus(corpus, splitter, EncodedSpans(counts, rules)))

    def create_selector(self, rules: TokenRules, terms: Sequence[Pieces] = ()) -> TokenSelector:
        return SELECTORS[rules.method](self._corpus, rules, terms)

    def build_edit(
        self, settings: VocabularySettings, rules: TokenRules, detector: UndertrainedTokenSource | None
    ) -> VocabularyEdit:
        return self.build_edits([settings], rules, detector)[0]

    def build_edits(
        self,
        variants: Sequence[VocabularySettings],
        rules: TokenRules,
        detector: UndertrainedTokenSource | None,
        default_budget: int = DEFAULT_BUDGET,
    ) -> list[VocabularyEdit]:
        """Build an edit for each of `variants`, which may differ only in `budget`, `slots` and `max_growth`.

        Tokens are learned once, and contain no base token that any of the variants retires.
        """
        budgets = [resolve_budget(rules, settings, default_budget) for settings in variants]
        if self._base.is_unigram:
            return [self._build_unigram_edit(*pair, rules) for pair in zip(variants, budgets, strict=True)]
        rules = rules.extend_for_terms(_read_include_file(variants[0]))
        terms = read_included_terms(self._base, rules, variants[0])
        row_factor = SELECTORS[rules.method].rows_per_token
        with ThreadPoolExecutor(1) as pool:
            pending_selector = pool.submit(self.create_selector, rules, terms)
            token_counts = self.spans.token_counts.copy()
            token_counts[[piece for term in terms for piece in term]] += token_counts.max() + 1
            finder = ReusableIdFinder(self._base, token_counts, detector, rules.script)
            policies = {settings.slots for settings in variants}
            reusable = {policy: finder.find_reusable_ids(policy, row_factor * max(budgets)) for policy in policies}
        selector = pending_selector.result()
        retired_ids = {row.id for rows in reusable.values() for row in rows if row.reason != PADDING}
        candidate_streams, edits = tee(selector.learn_tokens(retired_ids), len(variants)), []
        for settings, budget, candidates in zip(variants, budgets, candidate_streams, strict=True):
            rows = reusable[settings.slots][: row_factor * budget]
            tokens, budget = selector.select_tokens(candidates, budget, _compute_capacity(settings, rows, budget))
            merges = list(chain.from_iterable(tokens))
            has_all_terms = {merge.pieces for merge in merges}.issuperset(terms)
            _validate_token_count(rules, budget, len(tokens), len(terms), has_all_terms)
            is_strict = selector.is_strict and settings.slots in ("dead", "none")
            edits.append(self.build_edit_from_merges(merges, rows, rules, is_strict=is_strict))
        return edits

    def build_edit_from_merges(
        self, merges: Sequence[Merge], reusable: Sequence[ReusableId], rules: TokenRules, *, is_strict: bool
    ) -> VocabularyEdit:
        base = self._base
        rows = tuple(
            self._build_row(slot, base.join_tokens(merge.pieces), merge.pieces, merge.count)
            for merge, slot in zip(merges, self._iterate_slots(reusable), strict=False)
        )
        pairs = tuple((base.join_tokens(merge.left), base.join_tokens(merge.right)) for merge in merges)
        return VocabularyEdit(base.embedding_rows, rows, pairs, rules.pre_tokenizer if rows else None, is_strict)

    def _build_unigram_edit(self, settings: VocabularySettings, budget: int, rules: TokenRules) -> VocabularyEdit:
        base = self._base
        included, listed = read_included_pieces(base, rules, settings), read_word_list(base, rules, settings)
        finder = ReusableIdFinder(base, self.spans.token_counts, script=rules.script)
        reusable = finder.find_reusable_ids(settings.slots, budget)
        budget = min(budget, _compute_capacity(settings, reusable, budget))
        retired_ids = [row.id for row in reusable if row.reason != PADDING]
        learner = PieceLearner(self.spans, rules, retired_ids, [*included, *listed])
        pieces = learner.learn_pieces(budget, included, listed) if budget else []
        _validate_token_count(rules, budget, budget if listed else len(pieces), len(included), len(included) <= budget)
        rows, min_score = [], min(base.scores)
        for piece, slot in zip(pieces, self._iterate_slots(reusable), strict=False):
            inherited_score = min_score if slot.reason in (ADDED, PADDING) else base.scores[slot.id]
            score = inherited_score if settings.scores == "inherit" else piece.score
            rows.append(self._build_row(slot, piece.text, base.tokenize_entry(piece.text), piece.count, score))
        return VocabularyEdit(base.embedding_rows, tuple(rows), (), is_strict=False)

    def _iterate_slots(self, reusable: Sequence[ReusableId]) -> Iterator[ReusableId]:
        return chain(reusable, (ReusableId(index, ADDED) for index in count(self._base.embedding_rows)))

    def _build_row(
        self, slot: ReusableId, token: str, pieces: Pieces, occurrences: int, score: float | None = None
    ) -> ChangedRow:
        retired = None if slot.reason in (ADDED, PADDING) else self._base.tokens[slot.id]
        return ChangedRow(slot.id, token, pieces, occurrences, retired, slot.reason, score)


def _compute_capacity(settings: VocabularySettings, reusable: Sequence[ReusableId], budget: int) -> int:
    """Return the maximum number of rows that new tokens can take."""
    capacity = sys.maxsize if settings.max_growth is None else len(reusable) + settings.max_growth
    if budget and not capacity:
        raise VocabRayError(f"--slots {settings.slots} frees no row and --max-growth is 0; try --slots rare.")
    return capacity


def _validate_token_count(
    rules: TokenRules, budget: int, token_count: int, term_count: int, has_all_terms: bool
) -> None:
    """Reject a `token_count` of 0. `budget` is a cap, so any other count below it is only reported."""
    if not has_all_terms:
        raise VocabRayError(f"The {term_count:,} included terms do not fit in {budget:,} rows; raise --budget.")
    if budget and not token_count:
        raise VocabRayError(
            f"The corpus supports no new token: no candidate occurs in {rules.min_documents} or more documents or "
            "groups (--min-documents) and passes the privacy rules. Give more text, list terms in --include, "
            "or use --text-unit line or passage if a text file holds many documents."
        )
    if token_count < budget:
        log_progress(
            f"The corpus supports {token_count:,} new tokens, fewer than the budget of {budget:,}; using those"
        )
