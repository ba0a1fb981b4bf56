"""Progress goes to stderr, so that stdout holds only results."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_capture_buffers: list[list[str]] = []


def log_progress(message: str) -> None:
    if _capture_buffers:
        _capture_buffers[-1].append(message)
    else:
        tqdm.write(message, file=sys.stderr)


@contextmanager
def capture_progress() -> Iterator[list[str]]:
    """Collect progress messages in a list, for tasks on another node, whose stderr the user does not see."""
    _capture_buffers.append([])
    try:
        yield _capture_buffers[-1]
    finally:
        _capture_buffers.pop()


def create_progress_bar(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Create a bar that appears only in a terminal, and only after 1 second."""
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, delay=1, disable=None, **options)
