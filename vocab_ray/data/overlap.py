"""Detecting a text again after it was re-wrapped, re-cased, quoted in another or split into passages.

Texts are compared by their sentences, without whitespace and punctuation.
"""

import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from vocab_ray.data.deduplication import NearDuplicateIndex

_IGNORED_BYTES = (string.whitespace + string.punctuation).translate(str.maketrans("", "", ".!?")).encode()
_SENTENCE_END_TABLE = bytes.maketrans(b"!?", b"..")
_MIN_SENTENCE_BYTES = 24
# A sentence in more near-duplicate clusters than this is boilerplate, and identifies no text.
_MAX_CLUSTERS_PER_SENTENCE = 20
_MIN_SHARED_FRACTION = 0.5


@dataclass(frozen=True)
class _SentenceHashes:
    text_hash: int
    sentences: dict[int, int]  # hash: length
    size: int

    @classmethod
    def from_text(cls, text: str) -> "_SentenceHashes":
        parts = text.casefold().replace("。", ".").encode().translate(_SENTENCE_END_TABLE, _IGNORED_BYTES).split(b".")
        sentences = {xxh3_64_intdigest(part): len(part) for part in parts if len(part) >= _MIN_SENTENCE_BYTES}
        return cls(xxh3_64_intdigest(b"".join(parts)), sentences, sum(map(len, set(parts))))


class OverlapDetector:
    def __init__(self, texts: Sequence[str]) -> None:
        self._min_sizes: dict[int, int] = {}
        self._text_hashes: set[int] = set()
        self._sentence_clusters: dict[int, set[int]] = defaultdict(set)
        clusters = NearDuplicateIndex.from_texts(texts).clusters.tolist()
        for cluster, hashes in zip(clusters, map(_SentenceHashes.from_text, texts), strict=True):
            self._min_sizes[cluster] = min(hashes.size, self._min_sizes.get(cluster, hashes.size))
            self._text_hashes.add(hashes.text_hash)
            for sentence in hashes.sentences:
                self._sentence_clusters[sentence].add(cluster)

    def has_overlap(self, text: str) -> bool:
        """Check whether `text` contains much of an indexed text, or consists mostly of part of one."""
        hashes, shared_sizes = _SentenceHashes.from_text(text), Counter[int]()
        for sentence, length in hashes.sentences.items():
            if len(clusters := self._sentence_clusters.get(sentence, ())) <= _MAX_CLUSTERS_PER_SENTENCE:
                shared_sizes.update(dict.fromkeys(clusters, length))
        return hashes.text_hash in self._text_hashes or any(
            size >= _MIN_SHARED_FRACTION * min(hashes.size, self._min_sizes[cluster])
            for cluster, size in shared_sizes.items()
        )
