"""Rules on the content of new tokens. A tokenizer is shared, so it must not contain names from private records."""

import unicodedata
from collections.abc import Iterable
from copy import copy
from pathlib import Path
from typing import Self

import regex

from vocab_ray.errors import VocabRayError
from vocab_ray.storage.files import read_lines
from vocab_ray.vocabulary.marks import SCRIPT_CHARACTER, splits_at_marks
from vocab_ray.vocabulary.phrases import build_phrase_pre_tokenizer, find_lookup_only_ids, has_phrase_pre_tokenizer
from vocab_ray.vocabulary.scripts import UNSPACED_LETTER
from vocab_ray.vocabulary.settings import Method, RuleSettings
from vocab_ray.vocabulary.tokenizer import ModelTokenizer, TokenizerSpec

# Longer strings are boilerplate, and would quote the corpus.
_MAX_TOKEN_CHARACTERS = 64
_WORD = regex.compile(r"[\p{L}\p{M}]+|\p{N}+")
_MARK = regex.compile(r"\p{M}")
_DIGIT = regex.compile(r"\p{N}")
_NOT_IN_PHRASES = regex.compile(r"\p{N}|[^\S ]")
# Korean has spaces, but joins particles to a name.
_UNSPACED_SCRIPT = regex.compile(rf"{UNSPACED_LETTER.pattern}|\p{{Hangul}}")
# A token that starts inside a word may be the tail of a capitalised one.
_CAPITALISED = regex.compile(r"^[\p{Ll}\p{M}]|(?<![\p{L}\p{M}])[\p{Lu}\p{Lt}]")
# SentencePiece has no pre-tokenizer that defines word boundaries.
_ONE_WORD = regex.compile(r" ?(?:[\p{L}\p{M}]+|\p{N}+|[^\s\p{L}\p{N}]+)| +")


def _fold_text(text: str) -> str:
    """Normalize Unicode form and letter case, so that every spelling of a name compares equal."""
    return unicodedata.normalize("NFKC", text).casefold()


class Exclusions:
    def __init__(self, file: Path | None) -> None:
        terms = read_lines(file) if file else []
        self._words = {word for term in terms for word in _WORD.findall(_fold_text(term))}
        self._unspaced = [word for word in self._words if _UNSPACED_SCRIPT.search(word)]

    def __bool__(self) -> bool:
        return bool(self._words)

    def matches_text(self, text: str) -> bool:
        text = _fold_text(text)
        return not self._words.isdisjoint(_WORD.findall(text)) or any(word in text for word in self._unspaced)


class TokenRules:
    def __init__(self, base: ModelTokenizer, method: Method, settings: RuleSettings) -> None:
        base.validate_editable()
        if base.is_unigram and method != "words":
            raise VocabRayError(f"--method {method} needs a BPE tokenizer, and {base.files.name} has a unigram one.")
        self.settings, self.script = settings, settings.script
        self.base, self.method, self.min_documents = base, method, settings.min_documents
        self.exclusions = Exclusions(settings.exclude)
        self._spans_words, self._join_capitalised = method == "phrases", settings.join_capitalised
        self.pre_tokenizer: TokenizerSpec | None = None
        # The base ids that no new token may contain.
        self.unmergeable_ids = base.added_ids.union(base.fallback_ids)
        if self._spans_words:
            lookup_only_ids = find_lookup_only_ids(base)
            self.pre_tokenizer = build_phrase_pre_tokenizer(base, lookup_only_ids)
            texts = (token.decode(errors="ignore") for token in base.token_bytes)
            self.unmergeable_ids |= {
                *lookup_only_ids,
                *(index for index, text in enumerate(texts) if _NOT_IN_PHRASES.search(text)),
            }
        self.splits_at_marks = splits_at_marks(base)
        self._splitter = base.build_no_prefix_tokenizer(self.pre_tokenizer)
        # A tokenizer that splits numbers into digits keeps doing so.
        self._joins_digits = any(str(number) in base.token_to_id for number in range(10, 100))

    def extend_for_terms(self, terms: Iterable[str]) -> Self:
        """Return rules under which `words` joins across combining marks, if one of `terms` needs that."""
        if self.method != "words" or not self.splits_at_marks or self.pre_tokenizer:
            return self
        split_terms = [t for t in terms if SCRIPT_CHARACTER.search(t) and not self.is_valid_token(" " + t)]
        if not (split_terms and has_phrase_pre_tokenizer(base := self.base)):
            return self
        isolated_ids = [i for i in find_lookup_only_ids(base) if SCRIPT_CHARACTER.search(str(base.decode_token(i)))]
        rules = copy(self)
        rules.pre_tokenizer = build_phrase_pre_tokenizer(base, isolated_ids, joins_words=False)
        rules.unmergeable_ids = self.unmergeable_ids.union(isolated_ids)
        rules._splitter = base.build_no_prefix_tokenizer(rules.pre_tokenizer)
        return rules

    def split_pre_tokens(self, text: str) -> list[str]:
        """Split a fragment of a text as the adapted tokenizer does."""
        normalized = self._splitter.normalizer.normalize_str(text)
        return [pre_token for pre_token, _ in self._splitter.pre_tokenizer.pre_tokenize_str(normalized)]

    def is_valid_token(self, text: str) -> bool:
        """Check that the adapted tokenizer could produce `text` as one token, and that the method allows it."""
        if len(text) > _MAX_TOKEN_CHARACTERS or len(self.split_pre_tokens(text)) != 1:
            return False
        if self._spans_words:
            return not _NOT_IN_PHRASES.search(text)
        if not self._joins_digits and _DIGIT.search(text):
            return False
        return self.base.is_byte_level or bool(_ONE_WORD.fullmatch(text))

    def explain_invalid_term(self, term: str) -> str:
        """Return why `term` cannot be one token."""
        if len(term) >= _MAX_TOKEN_CHARACTERS:
            return f"no token is longer than {_MAX_TOKEN_CHARACTERS} characters"
        if _DIGIT.search(term):
            return "no phrase contains a digit, and the tokenizer splits words at digits"
        if not (self._spans_words or _WORD.fullmatch(term)):
            return "only phrases span words and hyphens"
        if not self.base.fallback_ids.keys().isdisjoint(self.base.encode([term])[0]):
            return "the base encodes one of its characters as bytes, which never merge"
        if self.splits_at_marks and _MARK.search(term):
            return "the base splits it beside a combining mark, where joining it would change the base's own pieces"
        return "it contains a boundary or a base token that cannot be joined without changing the base's own pieces"

    def passes_privacy_rules(self, text: str) -> bool:
        """Apply the rules that need no corpus statistics. `IdentifierDetector` applies the others."""
        if _DIGIT.search(text) or (self.exclusions and self.exclusions.matches_text(text)):
            return False
        return self._join_capitalised or len(_CAPITALISED.findall(text)) <= 1
