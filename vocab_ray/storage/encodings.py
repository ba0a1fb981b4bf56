"""Decoding users' text files, whose encoding chardet identifies."""

import codecs
import io
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import IO

_BLOCK_BYTES, _SAMPLE_BLOCK_COUNT = 4096, 16


class AmbiguousEncodingError(UnicodeError):
    """Its message completes a sentence that starts with the file's name."""


def open_text(open_bytes: Callable[[], IO[bytes]], encoding: str | None) -> IO[str]:
    """Open a file as text in `encoding`, or else in the detected one. Invalid bytes raise UnicodeError when read."""
    if encoding is None:
        with open_bytes() as stream:
            encoding = _detect_encoding(_read_sample(stream))
    return io.TextIOWrapper(open_bytes(), "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)


def _read_sample(stream: IO[bytes]) -> bytes:
    """Return the first blocks on which encodings differ. They may follow gigabytes of ASCII."""
    blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
    return b"".join(islice((block for block in blocks if not block.isascii() or b"\0" in block), _SAMPLE_BLOCK_COUNT))


def _detect_encoding(sample: bytes) -> str:
    import chardet

    result = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=_BLOCK_BYTES * _SAMPLE_BLOCK_COUNT - 1,  # tells chardet that a full sample may end within a character
        prefer_superset=True,
        compat_names=False,
        no_match_encoding=None,
    )
    if not (encoding := result["encoding"]):
        raise AmbiguousEncodingError("is not text in any common encoding")
    # Any bytes are valid in a code page, so a wrong guess would corrupt the text without an error.
    if not encoding.startswith("utf"):
        if _is_mostly_utf8(sample):
            raise AmbiguousEncodingError("mixes UTF-8 with another encoding")
        # The confidence measures the fit to a language, and is low for a table of codes in Windows-1252 too.
        if encoding != "cp1252" and result["confidence"] <= chardet.MINIMUM_THRESHOLD:
            raise AmbiguousEncodingError("is not UTF-8, and has too little text to identify its encoding")
    return encoding


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd") > 0
