"""One `TokenSelector` for each `--method` on a BPE tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from vocab_ray.data.corpus import Corpus
from vocab_ray.vocabulary.continued import continue_bpe
from vocab_ray.vocabulary.evidence import BpeTrainingData, EncodedSpans
from vocab_ray.vocabulary.merging import Merge, Pieces
from vocab_ray.vocabulary.paper import DomainBpe
from vocab_ray.vocabulary.pruning import prune_intermediate_merges
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.settings import Method
from vocab_ray.vocabulary.spans import SpanSplitter

# Word sequences are nearly all distinct, so phrases are learned from a sample of this size.
PHRASE_SAMPLE_BYTES = 32 * 2**20

# The merges that one token adds, in rank order. Each takes an embedding row.
type TokenMerges = list[Merge]


@dataclass(frozen=True)
class CountedCorpus:
    corpus: Corpus
    splitter: SpanSplitter
    spans: EncodedSpans

    @cached_property
    def domain_bpe(self) -> DomainBpe:
        return DomainBpe(self.spans)


class TokenSelector(ABC):
    """Learns new tokens, starting with `terms`. The constructor runs in a thread, while the spans are encoded."""

    is_strict = True  # whether invariants 3 and 4 hold by construction
    rows_per_token = 1  # on average; sets how many reusable ids are searched for
    releases_gil = False  # whether `audit` gains from running it beside the other methods

    def __init__(self, corpus: CountedCorpus, rules: TokenRules, terms: Sequence[Pieces]) -> None:
        self._corpus, self._rules, self._terms = corpus, rules, terms

    @abstractmethod
    def learn_tokens(self, retired_ids: Collection[int]) -> Iterator[TokenMerges]:
        """Lazily yield the candidates that contain none of `retired_ids`, best first."""

    def select_tokens(
        self, candidates: Iterator[TokenMerges], budget: int, capacity: int
    ) -> tuple[list[TokenMerges], int]:
        """Return at most `budget` tokens in at most `capacity` rows, and the budget as `capacity` limits it."""
        tokens: list[TokenMerges] = []
        for merges in islice(candidates, budget):
            if (capacity := capacity - len(merges)) < 0:
                return tokens, len(tokens)
            tokens.append(merges)
        return tokens, budget


class WordSelector(TokenSelector):
    """Continues the base's BPE inside words."""

    def __init__(self, corpus: CountedCorpus, rules: TokenRules, terms: Sequence[Pieces]) -> None:
        super().__init__(corpus, rules, terms)
        term_texts = [b"".join(rules.base.token_bytes[piece] for piece in term).decode() for term in terms]
        self._is_masked = corpus.spans.get_mask(term_texts)

    def _build_data(self, blocked_ids: Collection[int]) -> BpeTrainingData:
        return self._corpus.spans.build_word_data(self._rules, blocked_ids, self._is_masked)

    def learn_tokens(self, retired_ids: Collection[int]) -> Iterator[TokenMerges]:
        data = self._build_data(self._rules.unmergeable_ids.union(retired_ids))
        yield from ([merge] for merge in continue_bpe(data, self._rules, self._terms))

    def select_tokens(
        self, candidates: Iterator[TokenMerges], budget: int, capacity: int
    ) -> tuple[list[TokenMerges], int]:
        budget = min(budget, capacity)
        merges = prune_intermediate_merges(chain.from_iterable(candidates), budget, frozenset(self._terms))
        return [[merge] for merge in merges], budget


class PhraseSelector(WordSelector):
    """Continues the base's BPE across words."""

    def __init__(self, corpus: CountedCorpus, rules: TokenRules, terms: Sequence[Pieces]) -> None:
        super().__init__(corpus, rules, terms)
        documents = corpus.corpus.sample_training_documents(PHRASE_SAMPLE_BYTES)
        self._sample = corpus.spans.split_sample(documents, corpus.splitter)

    def _build_data(self, blocked_ids: Collection[int]) -> BpeTrainingData:
        return self._corpus.spans.build_phrase_data(self._rules, self._sample, blocked_ids, self._is_masked)


class PaperSelector(TokenSelector):
    """Takes the most frequent English tokens of a separate BPE. The budget does not count intermediate tokens."""

    is_strict, rows_per_token, releases_gil = False, 2, True
    is_english_only = True

    def learn_tokens(self, retired_ids: Collection[int]) -> Iterator[TokenMerges]:
        blocked_ids = self._rules.unmergeable_ids.union(retired_ids)
        yield from self._corpus.domain_bpe.learn_tokens(self._rules, self._terms, blocked_ids, self.is_english_only)


class UnfilteredPaperSelector(PaperSelector):
    is_english_only = False


SELECTORS: dict[Method, type[TokenSelector]] = {
    "words": WordSelector,
    "phrases": PhraseSelector,
    "paper": PaperSelector,
    "paper-unfiltered": UnfilteredPaperSelector,
}
