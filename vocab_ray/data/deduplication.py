"""Clusters of near-duplicate texts, from MinHash signatures and locality-sensitive hashing.

One similarity threshold cannot tell a note that was copied forward and edited from two notes on one template: both
share most of their text. So shingles that many texts share are boilerplate, and the rest decides.
"""

from collections.abc import Sequence

import numpy as np

from vocab_ray.data.minhash import SLOT_COUNT, Signatures, compute_signatures

# Near-duplicates share this much of their text outside boilerplate, as a Jaccard similarity and in bytes...
_MIN_CONTENT_SIMILARITY, _MIN_CONTENT_BYTES, _MIN_CONTENT_SLOTS = 0.25, 150, 12
# ...or are almost equal, boilerplate included, or are similar and differ by about one edit.
_ALMOST_EQUAL_SIMILARITY = 0.95
_SINGLE_EDIT_SIMILARITY, _SINGLE_EDIT_BYTES = 0.7, 64
_COMPARISON_BATCH_SIZE = 2**14


def compute_boilerplate_limit(total_count: int) -> int:
    """Return how many of `total_count` texts or groups may share content before it counts as boilerplate."""
    return min(max(total_count // 8, 8), 200)


def label_components(node_count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the lowest node of each node's connected component, given edges from `left` to `right`.

    Importing scipy.sparse.csgraph for this would take longer than clustering 250 MB of text does.
    """
    roots = np.arange(node_count)
    while (is_crossing := roots[left] != roots[right]).any():
        left, right = roots[left[is_crossing]], roots[right[is_crossing]]
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(ancestors := roots[roots], roots):
            roots = ancestors
    return roots


def merge_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return labels that are equal for items connected through equal labels in `first` or in `second`."""
    left, right = (np.unique(labels, return_inverse=True)[1] for labels in (first, second))
    return label_components(2 * len(left), left, right + len(left))[left]


class NearDuplicateIndex:
    """`clusters` has a label for each text. The partition does not depend on the order of the texts."""

    def __init__(self, signatures: Signatures) -> None:
        self._hashes, first_indices, distinct_indices = np.unique(
            signatures.hashes, return_index=True, return_inverse=True
        )
        signed = np.flatnonzero(signatures.is_signed[first_indices])
        # In order of size, so that a note that grows daily is compared with the next day's.
        self._signed = signed[np.argsort(signatures.sizes[first_indices[signed]], kind="stable")]
        text_indices = first_indices[self._signed]
        self._sizes = signatures.sizes[text_indices]
        self._slots = signatures.slots[np.cumsum(signatures.is_signed)[text_indices] - 1]
        self._is_boilerplate = _find_boilerplate(self._slots)
        self._labels = np.arange(len(self._hashes)) + len(signed)
        self._labels[self._signed] = self._cluster_signed_texts()
        self.clusters: np.ndarray = self._labels[distinct_indices]

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> "NearDuplicateIndex":
        return cls(compute_signatures(texts))

    def find_duplicates(self, text: str) -> np.ndarray:
        """Return a mask of the indexed texts that are in one cluster with a near-duplicate of `text`."""
        query = compute_signatures([text])
        labels = [self._labels[self._hashes == query.hashes[0]]]
        if query.is_signed[0]:
            rows = np.flatnonzero((self._slots == query.slots).any(axis=1))
            labels.append(self._labels[self._signed[rows[self._match_rows(rows, query.slots, query.sizes)]]])
        return np.isin(self.clusters, np.concatenate(labels))

    def _match_rows(self, rows: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` is a near-duplicate of the text with the corresponding `slots` and size."""
        is_equal = self._slots[rows] == slots
        equal_count = np.count_nonzero(is_equal, axis=1)
        boilerplate_count = np.count_nonzero(is_equal & self._is_boilerplate[rows], axis=1)
        content_count, similarity = equal_count - boilerplate_count, equal_count / SLOT_COUNT
        union_bytes = (self._sizes[rows] + sizes) / (1 + similarity)
        shares_content = (
            (content_count >= _MIN_CONTENT_SIMILARITY * (SLOT_COUNT - boilerplate_count))
            & (content_count >= _MIN_CONTENT_SLOTS)
            & (content_count / SLOT_COUNT * union_bytes >= _MIN_CONTENT_BYTES)
        )
        is_single_edit = (similarity >= _SINGLE_EDIT_SIMILARITY) & (
            (1 - similarity) * union_bytes <= _SINGLE_EDIT_BYTES
        )
        return shares_content | is_single_edit | (similarity >= _ALMOST_EQUAL_SIMILARITY)

    def _cluster_signed_texts(self) -> np.ndarray:
        """Compare only neighbours in each bucket, so that a large bucket costs no more per text than a small one."""
        labels = np.arange(len(self._slots))
        for band in self._slots.view(np.uint64).T:  # two slots a band
            order = np.argsort(band, kind="stable")
            is_candidate = (np.diff(band[order]) == 0) & (np.diff(labels[order]) != 0)
            left, right = order[:-1][is_candidate], order[1:][is_candidate]
            is_match = np.empty(len(left), bool)
            for start in range(0, len(left), _COMPARISON_BATCH_SIZE):
                batch = slice(start, start + _COMPARISON_BATCH_SIZE)
                is_match[batch] = self._match_rows(left[batch], self._slots[right[batch]], self._sizes[right[batch]])
            if is_match.any():
                labels = label_components(len(labels), labels[left[is_match]], labels[right[is_match]])[labels]
        return labels


def _find_boilerplate(slots: np.ndarray) -> np.ndarray:
    """Return a mask of the values in `slots` that too many rows share."""
    limit, is_boilerplate = compute_boilerplate_limit(len(slots)), np.empty(slots.shape, bool)
    for index, column in enumerate(slots.T):
        ordered = np.sort(column)
        is_boilerplate[:, index] = np.isin(column, np.unique(ordered[limit:][ordered[limit:] == ordered[:-limit]]))
    return is_boilerplate
