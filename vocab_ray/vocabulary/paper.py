"""The `paper` methods (Balde et al., section 2.3 and appendix A.2).

Train a separate BPE on the domain, take its most frequent tokens that the base lacks, and build each from its base
tokens, left to right.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np
import regex
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from vocab_ray.vocabulary.evidence import EncodedSpans
from vocab_ray.vocabulary.merging import Merge, Pieces
from vocab_ray.vocabulary.rules import TokenRules

_DOMAIN_VOCABULARY_SIZE = 256_000
# The trainer reads text, not counts. Above this many spans, it reads a systematic sample.
_MAX_TRAINING_SPANS = 4_000_000
_ENGLISH_WORD = regex.compile(" ?[A-Za-z]+")
_WORDS = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+"


class DomainBpe:
    def __init__(self, spans: EncodedSpans) -> None:
        self._spans = spans
        counts = np.where(spans.is_masked, 0, spans.table.counts)
        sample_rate = min(1, _MAX_TRAINING_SPANS / max(counts.sum(), 1))
        repeats = np.diff((np.cumsum(counts) * sample_rate).astype(np.int64), prepend=0)
        domain = Tokenizer(models.BPE())
        domain.normalizer = spans.base.backend.normalizer if spans.base.is_byte_level else None
        split = [pre_tokenizers.Split("\0", "removed"), pre_tokenizers.Split(Regex(_WORDS), "isolated")]
        domain.pre_tokenizer = pre_tokenizers.Sequence(split)
        lines = ((text + "\0") * repeat for text, repeat in zip(spans.texts, repeats.tolist(), strict=True) if repeat)
        domain.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=_DOMAIN_VOCABULARY_SIZE, show_progress=False))

        self._span_indices = spans.find_token_spans(domain, np.flatnonzero(counts), domain.get_vocab_size())
        self._frequency = np.array([counts[indices].sum() for indices in self._span_indices], np.int64)
        self._domain = domain

    def _rank_tokens(self, rules: TokenRules, is_english_only: bool) -> Iterator[tuple[Pieces, int]]:
        ranked_ids = np.argsort(-self._frequency, kind="stable")[: np.count_nonzero(self._frequency)].tolist()
        texts = [str(self._domain.id_to_token(index)) for index in ranked_ids]
        pieces, offsets = self._spans.base.encode_fragments(texts)
        for rank in np.flatnonzero(np.diff(offsets) > 1).tolist():
            text, index = texts[rank], ranked_ids[rank]
            if (
                (_ENGLISH_WORD.fullmatch(text) or not is_english_only)
                and rules.passes_privacy_rules(text)
                and self._spans.groups.has_min_group_count(self._span_indices[index], rules.min_documents)
            ):
                yield tuple(pieces[offsets[rank] : offsets[rank + 1]].tolist()), int(self._frequency[index])

    def learn_tokens(
        self, rules: TokenRules, terms: Sequence[Pieces], blocked_ids: Collection[int], is_english_only: bool
    ) -> Iterator[list[Merge]]:
        """Yield each token's merges, with those of its new intermediate tokens first."""
        base = self._spans.base
        built: dict[str, Pieces] = {}
        for pieces, frequency in chain(((term, 0) for term in terms), self._rank_tokens(rules, is_english_only)):
            prefixes = {base.join_tokens(pieces[:end]): pieces[:end] for end in range(2, len(pieces) + 1)}
            has_conflict = any(
                token in base.token_to_id or built.get(token, ids) != ids for token, ids in prefixes.items()
            )
            texts = (base.token_to_bytes(token).decode(errors="ignore") for token in prefixes)
            is_excluded = bool(rules.exclusions) and any(map(rules.exclusions.matches_text, texts))
            if not (has_conflict or is_excluded or any(piece in blocked_ids for piece in pieces)):
                yield [Merge(ids[:-1], ids[-1:], frequency) for token, ids in prefixes.items() if token not in built]
                built |= prefixes
