"""MinHash signatures of texts, ignoring letter case, whitespace and punctuation.

Shingles are byte windows, not words, so scripts without spaces need no segmentation.
"""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rensa import RMinHash
from xxhash import xxh3_64_intdigest

from vocab_ray.storage.records import (
    batch_records,
)

SLOT_COUNT = 128
# A shorter text has too few shingles for a similarity estimate, and matches only an equal text.
MIN_SIGNED_BYTES = 100
_SHINGLE_BYTES = 16
_BATCH_BYTES = 2**18  # fits the CPU cache
_IGNORED_BYTES = (string.whitespace + string.punctuation).encode()
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Signatures:
    """`hashes` and `sizes` describe each normalized text. `slots` has a row for each text where `is_signed`."""

    hashes: np.ndarray
    sizes: np.ndarray
    is_signed: np.ndarray
    slots: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["Signatures"]) -> "Signatures":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def compute_signatures(texts: Sequence[str] | pa.Array) -> Signatures:
    """Return the signatures of `texts`, each of which depends on its own text alone."""
    if isinstance(texts, pa.Array):
        return _sign_array(texts)
    batches = batch_records(texts, len(texts)) if texts else [[]]
    return Signatures.concatenate([_sign_array(pa.array(batch, pa.large_string())) for batch in batches])


def _sign_array(array: pa.Array) -> Signatures:
    batch_numbers = np.cumsum(pc.binary_length(array).to_numpy()) // _BATCH_BYTES
    bounds = [0, *(np.flatnonzero(np.diff(batch_numbers)) + 1).tolist(), len(array)]
    return Signatures.concatenate([_sign_batch(array[start:end]) for start, end in pairwise(bounds)])


def _sign_batch(texts: pa.Array) -> Signatures:
    lowercase = pc.utf8_lower(texts).cast(pa.large_binary()).to_pylist()
    normalized = [text.translate(None, _IGNORED_BYTES) for text in lowercase]
    hashes = np.fromiter(map(xxh3_64_intdigest, normalized), np.uint64, len(normalized))
    sizes = np.fromiter(map(len, normalized), np.int64, len(normalized))
    is_signed = sizes >= MIN_SIGNED_BYTES
    if not is_signed.any():
        return Signatures(hashes, sizes, is_signed, np.empty((0, SLOT_COUNT), np.uint32))
    shingles, offsets = _hash_shingles(b"".join(compress(normalized, is_signed)), np.cumsum(sizes[is_signed]))
    rows = RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets, SLOT_COUNT, 0).to_rows()
    return Signatures(hashes, sizes, is_signed, np.array(rows, np.uint32))


def _hash_shingles(data: bytes, text_ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of about a quarter of the shingles of the texts in `data`, and each text's offset in them.

    A shingle's first three bytes decide whether it is sampled, so an insertion does not shift the sample.
    """
    values = np.frombuffer(data, np.uint8)
    is_sampled = (values[:-2] * np.uint8(157) + values[1:-1]) * np.uint8(109) + values[2:] * np.uint8(59) < 64
    crossing = (text_ends[:, None] - np.arange(1, _SHINGLE_BYTES)).ravel()
    is_sampled[crossing[crossing < len(is_sampled)]] = False
    is_sampled[text_ends - _SHINGLE_BYTES] = True  # no text may have an empty sample
    starts = np.flatnonzero(is_sampled)
    windows = np.ndarray(len(data) - _SHINGLE_BYTES + 1, f"V{_SHINGLE_BYTES}", data, strides=(1,))
    first_halves, second_halves = windows[starts].view("<u8").reshape(-1, 2).T
    hashes = first_halves * _MULTIPLIER
    hashes ^= hashes >> np.uint64(32)
    hashes += second_halves
    return hashes, np.append(0, np.searchsorted(starts, text_ends)).astype(np.uint64)
