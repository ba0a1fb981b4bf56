"""The one user-facing exception, and the translation of library exceptions into it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

DEBUG_VARIABLE = "VOCAB_RAY_DEBUG"
# torch raises a plain RuntimeError when a CPU allocation, an mmap or a raw CUDA call runs out of memory.
_ALLOCATOR_MESSAGES = ("DefaultCPUAllocator", "Cannot allocate memory", "CUDA error: out of memory")


class VocabRayError(Exception):
    """A problem that the user can fix, stated in one sentence that quotes no document."""


def is_debug_enabled() -> bool:
    return os.environ.get(DEBUG_VARIABLE, "") not in ("", "0")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message, without its period: libraries' later lines may quote documents."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def _iter_chain(error: BaseException | None) -> Iterator[BaseException]:
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def find_memory_error(error: BaseException) -> BaseException | None:
    """Return the out-of-memory exception among `error` and its causes, if there is one."""
    for cause in _iter_chain(error):
        if (
            isinstance(cause, MemoryError)
            # Matched by name, so that this module imports neither torch nor Ray.
            or any(base.__name__ == "OutOfMemoryError" for base in type(cause).__mro__)
            or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
            or (isinstance(cause, RuntimeError) and any(message in str(cause) for message in _ALLOCATOR_MESSAGES))
        ):
            return cause
    return None


@contextmanager
def translate_errors(message: str, *error_types: type[Exception], advice: str = "") -> Iterator[None]:
    """Raise a library's exception as `VocabRayError("<message>: <its first line>; <advice>.")`.

    A VocabRayError and out of memory propagate unchanged. `error_types` defaults to every Exception.
    """
    try:
        yield
    except VocabRayError:
        raise
    except error_types or Exception as error:  # noqa: B030
        if find_memory_error(error):
            raise
        suffix = f"; {advice}" if advice else ""
        raise VocabRayError(f"{message}: {get_first_line(error)}{suffix}.") from None


@contextmanager
def restore_causes() -> Iterator[None]:
    """Undo every `raise ... from None` if VOCAB_RAY_DEBUG is set. Causes are hidden because they may quote text."""
    try:
        yield
    except Exception as error:
        if is_debug_enabled():
            for cause in _iter_chain(error):
                cause.__suppress_context__ = False
        raise
