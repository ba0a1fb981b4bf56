"""Test sets with the highest OOV concentration, and a random one of the same size (Balde et al., section 3)."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from statistics import fmean

import numpy as np
from xxhash import xxh3_64_intdigest

from vocab_ray.data.deduplication import NearDuplicateIndex, merge_labels
from vocab_ray.data.pairs import Pair
from vocab_ray.errors import VocabRayError
from vocab_ray.metrics.concentration import compute_oov_concentration
from vocab_ray.metrics.novelty import compute_novel_word_percent
from vocab_ray.storage.records import (
    concatenate_records,
    map_records,
    select_records,
)
from vocab_ray.summarization.settings import SplitSettings
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

GIVEN_SPLIT = "given"
_VALIDATION_FRACTION, _MAX_VALIDATION_PAIRS = 0.05, 500
PairMetrics = Mapping[str, Sequence[float]]


def measure_pairs(tokenizer: ModelTokenizer, pairs: Sequence[Pair]) -> dict[str, list[float]]:
    metrics = {
        f"{side}_{name}": values
        for side in ("source", "summary")
        for name, values in compute_oov_concentration(tokenizer, map_records(itemgetter(side), pairs)).items()
    }
    return metrics | {"novel_words": [compute_novel_word_percent(pair["summary"], pair["source"]) for pair in pairs]}


def _cluster_sources(pairs: Sequence[Pair]) -> np.ndarray:
    return NearDuplicateIndex.from_texts(map_records(itemgetter("source"), pairs)).clusters


def _find_connected_components(pairs: Sequence[Pair]) -> list[list[int]]:
    """Return the indices of pairs joined by near-duplicate sources or by their group, directly or through others."""
    first_indices: dict[str | int, int] = {}
    groups = [first_indices.setdefault(pair.get("group") or index, index) for index, pair in enumerate(pairs)]
    components = defaultdict(list)
    for index, label in enumerate(merge_labels(np.array(groups), _cluster_sources(pairs)).tolist()):
        components[label].append(index)
    return list(components.values())


def _fill_test_set(components: Iterable[list[int]], size: int) -> list[int]:
    """Take whole components in order, skipping those that would exceed `size`."""
    indices: list[int] = []
    for component in components:
        if len(indices) + len(component) <= size:
            indices += component
    return sorted(indices)


def _shuffle_components(pairs: Sequence[Pair], seed: int) -> list[list[int]]:
    """Order the components by a seeded hash of their content, so that the row order has no effect."""
    components = _find_connected_components(pairs)
    if len(components) < 2:
        raise VocabRayError(
            "The pairs are all copies of one document or of one group, so they cannot be split; "
            "if they are grouped by the wrong column, name another with --group-column, or '' for none."
        )
    hashes = [xxh3_64_intdigest(pair["source"].encode(), seed) for pair in pairs]
    return sorted(components, key=lambda component: min(hashes[index] for index in component))


def _compute_test_size(components: Sequence[list[int]], fraction: float) -> int:
    sizes = list(map(len, components))
    return max(min(math.ceil(round(fraction * sum(sizes), 6)), sum(sizes) - 1), min(sizes))


def select_test_indices(pairs: Sequence[Pair], metrics: PairMetrics, settings: SplitSettings) -> dict[str, list[int]]:
    """Return the indices of each split's test pairs."""
    components = _shuffle_components(pairs, settings.seed)
    size = _compute_test_size(components, settings.test_share)
    test_indices = {"random": _fill_test_set(components, size)}
    for name, oov in ("oov_sd", metrics["source_oov"]), ("oov_rs", metrics["summary_oov"]):
        ranked = sorted(components, key=lambda component: -fmean(oov[index] for index in component))
        test_indices[name] = _fill_test_set(ranked, size)
    return test_indices


def find_test_overlap(test_pairs: Sequence[Pair], pairs: Sequence[Pair]) -> list[bool]:
    """Flag the pairs that share a test pair's group, or its query and a near-duplicate source."""
    all_pairs = concatenate_records(test_pairs, pairs)
    keys = list(zip(_cluster_sources(all_pairs).tolist(), (hash(pair.get("query")) for pair in all_pairs), strict=True))
    test_keys, test_groups = set(keys[: len(test_pairs)]), {test["group"] for test in test_pairs if test.get("group")}
    return [
        key in test_keys or pair.get("group") in test_groups
        for pair, key in zip(pairs, keys[len(test_pairs) :], strict=True)
    ]


def remove_test_overlap(test_pairs: Sequence[Pair], pairs: Sequence[Pair]) -> Sequence[Pair]:
    flags = find_test_overlap(test_pairs, pairs)
    return select_records(pairs, [index for index, is_overlap in enumerate(flags) if not is_overlap])


def build_split_metrics(metrics: PairMetrics, test_indices: Sequence[int]) -> dict[str, float]:
    means = {name: fmean(values[index] for index in test_indices) for name, values in metrics.items()}
    return {"train": len(metrics["novel_words"]) - len(test_indices), "test": len(test_indices), **means}


def select_validation_indices(pairs: Sequence[Pair], seed: int) -> set[int]:
    """Return a random sample of pairs for checkpoint selection."""
    components = _shuffle_components(pairs, seed)
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_PAIRS / len(pairs))
    return set(_fill_test_set(components, _compute_test_size(components, fraction)))
