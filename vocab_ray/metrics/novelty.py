"""Words and numbers of a summary that are absent from its source, and words that it repeats."""

import re
from decimal import Decimal
from functools import lru_cache

import regex

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}--\p{Hiragana}--\p{Katakana}]+", regex.V1)
_NUMBER = re.compile(r"(?:\d{1,3}(?:(?:,\d\d)*,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)\]])\.\d+")
_LIST_MARKER = re.compile(r"^\s*\(?\d{1,2}[.)]\s", re.MULTILINE)
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"


def split_words(text: str) -> list[str]:
    """Split into case-folded words. Each Chinese or Japanese character counts as a word."""
    return _WORD.findall(text.casefold())


@lru_cache(maxsize=1)  # consecutive calls score the summaries of one source
def _collect_source_words(source: str) -> set[str]:
    return set(split_words(source))


@lru_cache(maxsize=1)
def _collect_source_numbers(source: str) -> set[Decimal]:
    return _extract_numbers(source)


def compute_novel_word_percent(summary: str, source: str) -> float:
    """Return the percentage of the summary's words that are absent from the source."""
    words, source_words = split_words(summary), _collect_source_words(source)
    return 100 * sum(word not in source_words for word in words) / max(len(words), 1)


def _extract_numbers(text: str) -> set[Decimal]:
    return {Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)}


def compute_unsupported_number_percent(summary: str, source: str) -> float:
    """Return the percentage of the summary's numbers that are absent from the source.

    Numbers are compared by value: 1,000.50 equals 1000.5, and "three" supports 3.
    """
    summary_numbers = _extract_numbers(_LIST_MARKER.sub("", summary))
    if missing := summary_numbers and summary_numbers - _collect_source_numbers(source):
        words = _collect_source_words(source)
        missing -= {Decimal(value) for value, word in enumerate(_NUMBER_WORDS.split()) if word in words}
    return 100 * len(missing) / max(len(summary_numbers), 1)


def compute_repetition_percent(summary: str) -> float:
    """Return the percentage of the summary's word 4-grams that repeat an earlier one."""
    words = split_words(summary)
    ngrams = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return 100 * (len(ngrams) - len(set(ngrams))) / max(len(ngrams), 1)
