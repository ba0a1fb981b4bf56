"""ROUGE-L with stemming. On text in Latin script it equals the rouge-score package's, which drops all other letters."""

import string
import unicodedata
from collections.abc import Sequence

import regex
from nltk.stem.porter import PorterStemmer
from rapidfuzz.distance import LCSseq

_ALPHANUMERIC = (string.ascii_lowercase + string.digits).encode()
_ALPHANUMERIC_TABLE = bytes(byte if byte in _ALPHANUMERIC else 32 for byte in range(256))
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_NON_LATIN = r"[\p{L}\p{Nd}--\p{Latin}--\p{Common}]"
# A Greek letter or two in English text is a symbol, as in "TNF-α" and "μg".
_NON_LATIN_TEXT = regex.compile(rf"[{_NON_LATIN}--\p{{Greek}}]|\p{{Greek}}{{3}}", regex.V1)
_ANY_WORD = regex.compile(rf"[a-z0-9]+|[{_UNSPACED}]\p{{M}}*|(?:[{_NON_LATIN}--[{_UNSPACED}]]\p{{M}}*)+", regex.V1)
_ASCII = bytes(range(128))


class _StemIds(dict[bytes, int]):
    """A cache from each word to the integer id of its stem."""

    def __init__(self) -> None:
        self._stems: dict[str, int] = {}
        self._stem = PorterStemmer().stem

    def __missing__(self, word: bytes) -> int:
        stem = self._stem(word.decode()) if len(word) > 3 and word.isascii() else word.decode()
        self[word] = self._stems.setdefault(stem, len(self._stems))
        return self[word]


def _split_words(text: str) -> list[bytes]:
    lowered = text.lower().encode()
    if _NON_LATIN_TEXT.search(lowered.translate(None, _ASCII).decode()) and _NON_LATIN_TEXT.search(text):
        return [word.encode() for word in _ANY_WORD.findall(unicodedata.normalize("NFKC", text).lower())]
    return lowered.translate(_ALPHANUMERIC_TABLE).split()


class RougeScorer:
    def __init__(self) -> None:
        self._get_stem_id = _StemIds().__getitem__

    def __call__(self, predictions: Sequence[str], references: Sequence[str]) -> list[float]:
        """Return the F-measure of each pair, from 0 to 100."""
        scores = []
        for pair in zip(predictions, references, strict=True):
            first, second = (list(map(self._get_stem_id, _split_words(text))) for text in pair)
            scores.append(200 * LCSseq.similarity(first, second) / max(len(first) + len(second), 1))
        return scores
