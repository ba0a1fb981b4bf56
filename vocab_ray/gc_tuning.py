"""Running the cyclic garbage collector less often during a command."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Collect less often: a tokenizer or `import torch` allocates a million objects that each collection scans."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
