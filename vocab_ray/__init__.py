"""Adapt a language model's vocabulary to a domain. Each command is a function here, with its options as keywords."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from vocab_ray.errors import VocabRayError, restore_causes
from vocab_ray.gc_tuning import raise_gc_threshold

if TYPE_CHECKING:
    from vocab_ray.commands.adapt import adapt
    from vocab_ray.commands.audit import audit
    from vocab_ray.commands.compare import compare
    from vocab_ray.commands.definitions import definitions
    from vocab_ray.commands.demo import demo
    from vocab_ray.commands.finetune import finetune
    from vocab_ray.commands.judge import judge
    from vocab_ray.commands.publish import publish
    from vocab_ray.commands.ratings import ratings
    from vocab_ray.commands.run import run
    from vocab_ray.commands.score import score
    from vocab_ray.commands.serve import serve
    from vocab_ray.commands.sheet import sheet
    from vocab_ray.commands.split import split
    from vocab_ray.commands.summarize import summarize
    from vocab_ray.commands.sweep import sweep
    from vocab_ray.commands.verify import verify
    from vocab_ray.commands.vocab import vocab

__version__ = "0.1.0"
__all__ = [
    "VocabRayError",
    "adapt",
    "audit",
    "compare",
    "definitions",
    "demo",
    "finetune",
    "judge",
    "publish",
    "ratings",
    "run",
    "score",
    "serve",
    "sheet",
    "split",
    "summarize",
    "sweep",
    "verify",
    "vocab",
]

# Users hold patient and court records. These libraries read these variables when they are first imported.
for _variable in ("HF_HUB_DISABLE_TELEMETRY", "MLFLOW_DISABLE_TELEMETRY"):
    os.environ.setdefault(_variable, "true")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "false")


def __getattr__(name: str) -> Any:
    """Import each command on first use: torch alone takes longer to import than `vocab` takes to run."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with raise_gc_threshold():
        module = importlib.import_module(f"vocab_ray.commands.{name}")
    command = globals()[name] = restore_causes()(raise_gc_threshold()(getattr(module, name)))
    command.__module__ = __name__  # where pickle looks for it
    return command
