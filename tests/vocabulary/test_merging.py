from collections import Counter
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vocab_ray.vocabulary.merging import BOUNDARY, BpeTrainer, Merge, SymbolStream
from vocab_ray.vocabulary.pruning import prune_intermediate_merges

WORDS = st.lists(
    st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(1, 5)), min_size=1, max_size=12
)


def apply_merge(parts, left, right):
    merged = []
    for part in parts:
        if merged and merged[-1] == left and part == right:
            merged[-1] = left + right
        else:
            merged.append(part)
    return merged


def learn_merges(words):
    symbols = [BOUNDARY, *(symbol for word, _ in words for symbol in (*(piece + 1 for piece in word), BOUNDARY))]
    weights = [0, *(weight for word, weight in words for _ in range(len(word) + 1))]
    return BpeTrainer(SymbolStream(np.array(symbols, np.int32), np.array(weights)), 4, 1).learn_merges(lambda *_: True)


@given(WORDS)
def test_trainer_selects_the_merge_that_saves_most(words):
    state = [([(piece,) for piece in word], weight) for word, weight in words]
    for merge in learn_merges(words):
        saved = Counter()
        for parts, weight in state:
            for pair in set(pairwise(parts)):
                saved[pair] += weight * (len(parts) - len(apply_merge(parts, *pair)))
        assert merge.weight == saved[merge.left, merge.right] == max(saved.values())
        state = [(apply_merge(parts, merge.left, merge.right), weight) for parts, weight in state]
    assert all(len(parts) == 1 for parts, _ in state)


@given(WORDS, st.integers(1, 20))
def test_pruning_fills_the_rows_with_reachable_tokens(words, row_count):
    candidates, remaining = list(learn_merges(words)), learn_merges(words)
    merges = prune_intermediate_merges(remaining, row_count, frozenset())
    assert len(merges) <= row_count
    assert len(merges) == row_count or next(remaining, None) is None
    assert {merge.pieces for merge in merges} <= {merge.pieces for merge in candidates}
    # Only a token that a longer one is built from may be removed.
    initial = candidates[:row_count]
    halves = {half for merge in initial for half in (merge.left, merge.right)}
    assert {merge.pieces for merge in initial} - halves <= {merge.pieces for merge in merges}
    ranks = {(merge.left, merge.right): rank for rank, merge in enumerate(merges)}
    for merge in merges:
        parts = [(piece,) for piece in merge.pieces]
        while matches := [(ranks[pair], index) for index, pair in enumerate(pairwise(parts)) if pair in ranks]:
            index = min(matches)[1]
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
        assert parts == [merge.pieces]


def test_pruning_replaces_an_unused_intermediate_token():
    a, b, c, d = (1,), (2,), (3,), (4,)
    candidates = [Merge(a, b, 10), Merge(a + b, c, 10), Merge(b, c, 8), Merge(c, d, 5)]
    assert prune_intermediate_merges(iter(candidates), 3, frozenset()) == [
        Merge(a, b + c, 10),
        Merge(b, c, 8),
        Merge(c, d, 5),
    ]
