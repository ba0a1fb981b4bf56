"""Splitting text into word-sized spans at boundaries that no base token crosses, to tokenize each distinct span once.

Finding these boundaries with array operations is ten times as fast as running the tokenizer over a corpus.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import regex

from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_OTHER, _LETTER, _DIGIT, _PUNCTUATION, _APOSTROPHE, _SPACE, _LINE_END, _NON_ASCII = range(8)
_CLASS_COUNT = 8
_BLOCK_BYTES = 2**19  # fits the CPU cache


def _classify_byte(byte: int) -> int:
    character = chr(byte)
    if byte >= 128:
        return _NON_ASCII
    if character.isalnum():
        return _DIGIT if character.isdigit() else _LETTER
    default = _PUNCTUATION if character.isprintable() else _OTHER
    return {" ": _SPACE, "'": _APOSTROPHE, "\n": _LINE_END}.get(character, default)


_BYTE_TO_CLASS = bytes(map(_classify_byte, range(256)))
# Class pairs between which every pre-tokenizer starts a new match, provided that no token crosses them.
_CANDIDATE_BOUNDARIES = [
    *((before, _SPACE) for before in (_LETTER, _DIGIT, _PUNCTUATION, _APOSTROPHE, _NON_ASCII)),
    *((before, after) for before in (_LETTER, _DIGIT) for after in (_PUNCTUATION, _LINE_END)),
    (_LETTER, _DIGIT),
    (_PUNCTUATION, _DIGIT),
    (_DIGIT, _LETTER),
]
_CLAUSE_MARKS, _CLAUSE_LETTERS = "。、，；！？", [("ぁ", "ん"), ("ァ", "ヶ"), ("一", "龥")]
_WIDE_SPACES = [space.encode() for space in regex.findall(r"\s", "".join(map(chr, range(128, 0x3001))))]


def _compute_class_pairs(data: bytes) -> np.ndarray:
    classes = np.frombuffer(data.translate(_BYTE_TO_CLASS), np.uint8)
    return classes[:-1] * np.uint8(_CLASS_COUNT) + classes[1:]


@dataclass(frozen=True)
class SpanSplitter:
    is_boundary: bytes  # for each pair of byte classes, whether a span ends between them
    splits_clauses: bool  # whether one also ends before Chinese and Japanese punctuation
    prefix: str  # what the tokenizer prepends to a text

    @classmethod
    def from_tokenizer(cls, tokenizer: ModelTokenizer) -> "SpanSplitter":
        joined_tokens = b"\0".join(tokenizer.ordinary_token_bytes)
        for space in _WIDE_SPACES:
            joined_tokens = joined_tokens.replace(space + b" ", b"  ")
        crossing_counts = np.bincount(_compute_class_pairs(joined_tokens), minlength=256)
        is_boundary = np.zeros(256, np.uint8)
        for before, after in _CANDIDATE_BOUNDARIES:
            is_boundary[before * _CLASS_COUNT + after] = not crossing_counts[before * _CLASS_COUNT + after]
        probe_bytes = b"".join(tokenizer.token_bytes[index] for index in tokenizer.encode(["a"])[0])
        prefix = " " if probe_bytes.startswith(b" ") else ""
        return cls(is_boundary.tobytes(), _can_split_clauses(tokenizer, joined_tokens), prefix)

    @classmethod
    def create_generic(cls) -> "SpanSplitter":
        """Return a splitter that uses every candidate boundary, for word statistics that need no token ids."""
        is_boundary = bytes(divmod(pair, _CLASS_COUNT) in _CANDIDATE_BOUNDARIES for pair in range(256))
        return cls(is_boundary, splits_clauses=True, prefix="")

    def split_texts(self, texts: pa.StringArray) -> tuple[pa.DictionaryArray, np.ndarray]:
        """Return the spans of `texts` in order, and the number of spans in each text."""
        if self.prefix:
            texts = pa.array([self.prefix + text for text in texts.to_pylist()], pa.string())
        offsets = np.frombuffer(texts.buffers()[1], np.int32)[texts.offset :][: len(texts) + 1]
        buffer = texts.buffers()[2].slice(int(offsets[0]), int(offsets[-1] - offsets[0]))
        offsets, raw = offsets - offsets[0], np.frombuffer(buffer, np.uint8)
        is_start = np.ones(len(raw) + 1, bool)
        for start in range(1, len(raw), _BLOCK_BYTES):
            block = raw[start - 1 : start + _BLOCK_BYTES]
            class_pairs = _compute_class_pairs(block.tobytes()).tobytes()
            is_boundary = np.frombuffer(class_pairs.translate(self.is_boundary), bool)
            is_start[start : start + len(is_boundary)] = is_boundary
            after_wide = np.flatnonzero((block[:-1] >= 128) & is_boundary) + start
            is_start[after_wide[_is_after_wide_space(raw, after_wide)]] = False
            if self.splits_clauses:
                wide = np.flatnonzero(block[1:] >= 0xE3) + start
                is_start[wide[_is_clause_end(raw, wide)]] = True
        is_start[offsets] = True
        starts = np.flatnonzero(is_start).astype(np.int32)
        spans = pa.StringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), buffer)
        return spans.dictionary_encode(), np.diff(np.searchsorted(starts, offsets))


def _can_split_clauses(tokenizer: ModelTokenizer, joined_tokens: bytes) -> bool:
    if not tokenizer.is_byte_level:
        return not regex.search(rf"\p{{L}}[{_CLAUSE_MARKS}]", joined_tokens.decode(errors="replace"))
    split = tokenizer.build_no_prefix_tokenizer().pre_tokenizer.pre_tokenize_str
    return all(split(f"{last}{mark}字")[0][1] == (0, 1) for _, last in _CLAUSE_LETTERS for mark in _CLAUSE_MARKS)


def _read_trigrams(raw: np.ndarray, positions: np.ndarray) -> np.ndarray:
    first, second, third = (raw.take(positions + offset, mode="wrap").astype(np.int32) for offset in range(3))
    return first << 16 | second << 8 | third


def _encode_as_int(character: str) -> int:
    return int.from_bytes(character.encode())


def _is_clause_end(raw: np.ndarray, positions: np.ndarray) -> np.ndarray:
    before = _read_trigrams(raw, positions - 3)
    ranges = (map(_encode_as_int, bounds) for bounds in _CLAUSE_LETTERS)
    is_letter = np.any([(first <= before) & (before <= last) for first, last in ranges], axis=0)
    return is_letter & np.isin(_read_trigrams(raw, positions), [_encode_as_int(mark) for mark in _CLAUSE_MARKS])


def _is_after_wide_space(raw: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Mark the `positions` after a non-ASCII space, whose bytes have the same class as a non-ASCII letter's."""
    trigrams = _read_trigrams(raw, positions - 3)
    spaces = [int.from_bytes(space) for space in _WIDE_SPACES]
    return np.isin(trigrams, spaces) | np.isin(trigrams & 0xFFFF, spaces)
