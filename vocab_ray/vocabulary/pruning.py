"""Reclaiming the rows of intermediate tokens, which occur only inside longer ones.

BPE builds " tachycardia" through " tachy" + "card" even if " tachycard" never occurs alone. Such a token can be removed
if every token that contains it can be built from two others, such as " tachy" + "cardia".
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from vocab_ray.vocabulary.merging import Merge, Pieces

_NO_RANK = 1 << 60


@dataclass
class _Entry:
    merge: Merge
    rank: int
    standalone_weight: int  # excludes occurrences inside longer tokens


class _MergeTable:
    def __init__(self) -> None:
        self.entries: dict[Pieces, _Entry] = {}
        self._tokens_by_pair: defaultdict[Pieces, list[Pieces]] = defaultdict(list)
        self._next_rank = 0

    def add(self, merge: Merge) -> None:
        self.entries[merge.pieces] = _Entry(merge, self._next_rank, merge.weight)
        self._next_rank += 1
        for half in (merge.left, merge.right):
            if half in self.entries:
                self.entries[half].standalone_weight -= merge.weight
        for pair in set(pairwise(merge.pieces)):
            self._tokens_by_pair[pair].append(merge.pieces)

    def _get_rank(self, left: Pieces, right: Pieces) -> int:
        entry = self.entries.get(left + right)
        return entry.rank if entry and entry.merge.left == left else _NO_RANK

    def encode(self, pieces: Pieces) -> list[Pieces]:
        parts: list[Pieces] = [(piece,) for piece in pieces]
        while len(parts) > 1:
            rank, index = min((self._get_rank(*pair), index) for index, pair in enumerate(pairwise(parts)))
            if rank == _NO_RANK:
                break
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
        return parts

    def remove(self, token: Pieces) -> bool:
        """Remove `token` and rebuild the tokens that contain it, or change nothing if one would become unreachable."""
        removed = self.entries.pop(token)
        candidates = (pieces for pieces in self._tokens_by_pair[token[:2]] if pieces in self.entries)
        dependents = [pieces for pieces in candidates if _contains_pieces(pieces, token)]
        original_merges: dict[Pieces, Merge] = {}
        for pieces in sorted(dependents, key=len):
            parts = self.encode(pieces)
            if len(parts) > 2:
                for changed, merge in original_merges.items():
                    self.entries[changed].merge = merge
                self.entries[token] = removed
                return False
            if len(parts) == 2:
                entry = self.entries[pieces]
                original_merges[pieces], entry.merge = entry.merge, replace(entry.merge, left=parts[0], right=parts[1])
        return True


def _contains_pieces(pieces: Pieces, part: Pieces) -> bool:
    return any(pieces[start : start + len(part)] == part for start in range(len(pieces) - len(part) + 1))


def prune_intermediate_merges(merges: Iterator[Merge], row_count: int, protected: frozenset[Pieces]) -> list[Merge]:
    """Return the first `row_count` merges, with rarely used intermediate tokens replaced by the next merges."""
    table = _MergeTable()
    for merge in islice(merges, row_count):
        table.add(merge)
    if not table.entries:
        return []

    # A reclaimed row saves about the last merge's weight, so a removed token must save clearly less.
    threshold = merge.weight * 0.5
    candidates = sorted((entry.standalone_weight, -len(pieces), pieces) for pieces, entry in table.entries.items())
    for standalone_weight, _, token in candidates:
        if standalone_weight < threshold and token not in protected:
            table.remove(token)
    while len(table.entries) < row_count and (next_merge := next(merges, None)):
        if len(parts := table.encode(next_merge.pieces)) == 2:
            table.add(replace(next_merge, left=parts[0], right=parts[1]))
    return [entry.merge for entry in sorted(table.entries.values(), key=lambda entry: entry.rank)]
