"""Each document's final group, and which groups are held out."""

import numpy as np

from vocab_ray.data.deduplication import compute_boilerplate_limit, merge_labels
from vocab_ray.data.grouping import MIN_GROUP_COUNT

VALIDATION, TEST, TRAINING = range(3)
HELD_OUT_BYTES = 2 * 2**20
_HELD_OUT_BYTE_SHARE, _HELD_OUT_GROUP_SHARE = 0.05, 0.2


def compute_held_out_limit(corpus_bytes: int) -> float:
    return min(corpus_bytes * _HELD_OUT_BYTE_SHARE, HELD_OUT_BYTES)


def select_lowest_hashes(labels: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return for each item the lowest of the `hashes` with its label, which does not depend on the items' order."""
    lowest = np.full(labels.max() + 1, 2**64 - 1, np.uint64)
    np.minimum.at(lowest, labels, hashes)
    return lowest[labels]


def merge_groups(groups: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return a group hash for each document, after merging the `groups` that share a near-duplicate cluster.

    A form that is in many patients' records would merge them all. Where that many groups would merge, a group joins
    only a cluster that holds most of its documents.
    """
    merged = merge_labels(groups, clusters)
    _, first_documents, group_indices, group_sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    is_oversized = np.bincount(merged[first_documents])[merged] > compute_boilerplate_limit(len(group_sizes))
    if is_oversized.any():
        pair_codes = group_indices * (int(clusters.max()) + 1) + clusters
        _, pair_indices, pair_sizes = np.unique(pair_codes, return_inverse=True, return_counts=True)
        is_linked = ~is_oversized | (2 * pair_sizes[pair_indices] > group_sizes[group_indices])
        merged = merge_labels(groups, np.where(is_linked, clusters, -1 - group_indices))
    return select_lowest_hashes(merged, groups)


def assign_parts(groups: np.ndarray, sizes: np.ndarray, divisions: np.ndarray | None = None) -> np.ndarray:
    """Return VALIDATION, TEST or TRAINING for each document, given its group hash and its size in bytes.

    Groups are held out whole, in the order of their hashes, if they fit the limit. If too few fit, `divisions`
    (hashes of smaller units) are tried in their place, and otherwise the two smallest groups are held out.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    group_sizes = np.bincount(group_indices, sizes)
    parts = np.full(len(group_sizes), TRAINING, np.uint64)
    limit = compute_held_out_limit(sizes.sum())
    selected = _select_groups(group_sizes, limit)
    is_too_small = len(selected) < 2 or group_sizes[selected].sum() < limit / 10
    if is_too_small and divisions is not None and (divided := assign_parts(divisions, sizes)).min() < TRAINING:
        return divided
    if len(group_sizes) < MIN_GROUP_COUNT:
        return parts[group_indices]
    if len(selected) < 2:
        selected = np.argsort(group_sizes, kind="stable")[:2].tolist()
    part_sizes = {TEST: 0.0, VALIDATION: 0.0}
    for group in sorted(selected, key=lambda group: -group_sizes[group]):
        parts[group] = part = min(part_sizes, key=part_sizes.__getitem__)
        part_sizes[part] += group_sizes[group]
    return parts[group_indices]


def _select_groups(group_sizes: np.ndarray, limit: float) -> list[int]:
    # The limit on groups keeps enough of them in training when one group is most of the text.
    max_count = max(2, int(len(group_sizes) * _HELD_OUT_GROUP_SHARE))
    max_size, remaining = max(limit / 2, np.median(group_sizes)), limit
    selected: list[int] = []
    for group, size in enumerate(group_sizes):
        if size <= min(max_size, remaining):
            selected.append(group)
            remaining -= size
            if len(selected) == max_count or (len(selected) >= 2 and remaining < limit / 20):
                break
    return selected
