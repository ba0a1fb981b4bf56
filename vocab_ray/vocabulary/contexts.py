"""Per-span statistics of neighbouring spans. A header repeats in many documents, but always in the same context."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

# A context mask has one bit per context hash: 32 for the left side, then 32 for the right. Masks merge by bitwise OR
# in any order, and a hash collision can only undercount contexts.
_SIDE_BITS = 32
_BLOCK_SIZE = 2**15  # spans; keeps temporary arrays in the CPU cache
_BYTE_HASHES = np.array([xxh3_64_intdigest(bytes([byte]).lower()) % 256 for byte in range(256)], np.uint8)
_IS_DIGIT = np.array([bytes([byte]).isdigit() for byte in range(256)])
# Not in upper case, where MR and MS are clinical acronyms.
_TITLES = ["mr", "mrs", "ms", "miss", "mx", "dr", "prof", "shri", "sri", "smt", "herr", "frau", "mme", "sr", "sra"]
_PARTICLES = ["van", "von", "der", "den", "de", "del", "la", "da", "di", "al", "el", "bin"]
_MAX_NAME_SPANS = 4
_FIELD_LABELS = ["name", "surname", "patient", "user", "username"]


def _hash_spans(spans: pa.StringArray) -> np.ndarray:
    """Return a case-insensitive 8-bit hash per span. It is 0 for numbers, so that timestamps add no context."""
    offsets = np.frombuffer(spans.buffers()[1], np.int32)[: len(spans) + 1]
    data = np.frombuffer(spans.buffers()[2], np.uint8)[: offsets[-1]]
    hashes = np.add.reduceat(_BYTE_HASHES[data], offsets[:-1], dtype=np.uint8)
    hashes[_IS_DIGIT[data[offsets[1:] - 1]]] = 0
    return hashes


def _hash_previous_spans(hashes: np.ndarray, document_starts: np.ndarray) -> np.ndarray:
    """Return, for each position, a 5-bit hash of the 2 spans before it in its document."""
    previous = np.roll(hashes, 1)
    previous[document_starts] = 0
    second = np.roll(previous, 1)
    second[document_starts] = 0
    return (previous + np.uint8(3) * second) >> 3


def compute_context_masks(spans: pa.DictionaryArray, lengths: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """Return the context mask of each dictionary entry. `lengths` and `is_training` have one entry per document."""
    indices, ends = spans.indices.to_numpy(), np.cumsum(lengths)
    hashes = _hash_spans(spans.dictionary).take(indices)
    left = _hash_previous_spans(hashes, ends - lengths)
    right = _hash_previous_spans(hashes[::-1], len(hashes) - ends)[::-1] + np.uint8(_SIDE_BITS)
    bits = np.zeros((len(spans.dictionary) + 1) * 2 * _SIDE_BITS, bool)
    is_held_out = np.repeat(~is_training, lengths)
    for start in range(0, len(indices), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        row_starts = indices[block].astype(np.intp) * (2 * _SIDE_BITS)
        row_starts[is_held_out[block]] = len(bits) - 2 * _SIDE_BITS  # the extra row is discarded
        bits[row_starts + left[block]] = True
        bits[row_starts + right[block]] = True
    return np.packbits(bits, bitorder="little").view(np.uint64)[:-1]


def count_contexts(masks: np.ndarray) -> np.ndarray:
    """Return a lower bound on the number of distinct contexts, on the side that has fewer."""
    return np.minimum(np.bitwise_count(masks >> _SIDE_BITS), np.bitwise_count(masks.astype(np.uint32)))


def count_after_titles(spans: pa.DictionaryArray, lengths: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """Count the training occurrences of each dictionary entry in a name after a title ("Dr.") or label ("Name:")."""
    indices, ends = spans.indices.to_numpy(), np.cumsum(lengths)
    words = pc.ascii_trim_whitespace(spans.dictionary)
    is_title = pc.is_in(words, pa.array([*_TITLES, *map(str.title, _TITLES)])).to_numpy(zero_copy_only=False)
    is_label = pc.is_in(pc.ascii_lower(words), pa.array(_FIELD_LABELS)).to_numpy(zero_copy_only=False)
    positions = np.flatnonzero((is_title | is_label).take(indices))
    documents = ends.searchsorted(positions, "right")
    is_after_title, next_indices = is_title[indices[positions]], indices.take(positions + 1, mode="clip")
    period_index, colon_index = (pc.index(spans.dictionary, mark).as_py() for mark in ".:")
    has_separator = next_indices == np.where(is_after_title, period_index, colon_index)
    positions += 1 + has_separator
    is_particle = pc.is_in(words, pa.array(_PARTICLES)).to_numpy(zero_copy_only=False)
    is_hyphenated = pc.starts_with(words, "-").to_numpy(zero_copy_only=False)
    is_counted = (is_after_title | has_separator) & is_training[documents]
    name_parts = []
    for offset in range(_MAX_NAME_SPANS):
        current, following = (indices.take(positions + offset + step, mode="clip") for step in (0, 1))
        is_counted &= positions + offset < ends[documents]
        name_parts.append(current[is_counted])
        # A name continues after a particle, at a hyphen, and after the first word that follows a label.
        is_counted &= is_particle[current] | is_hyphenated[following] | (~is_after_title & (offset == 0))
    return np.bincount(np.concatenate(name_parts), minlength=len(spans.dictionary))
