"""The version of each cached result. Increment one whenever the same inputs would now give a different result."""

from typing import Any

from vocab_ray.storage.files import compute_fingerprint

CACHE_VERSIONS = {
    # adapt
    "corpus": 4,
    "general-corpus": 4,
    "counts": 3,
    "vocabulary": 4,
    "general": 3,
    "rehearsal": 3,
    "prose": 3,
    "baseline": 4,
    "validation": 3,
    "validation-cases": 1,
    "acceptance": 1,
    "answers": 1,
    "text": 3,
    "rows": 3,
    # adapt and finetune
    "pairs": 3,
    "training": 3,
    "model": 5,
    # run, sweep, definitions, summarize and judge
    "splits": 2,
    "demonstrations": 3,
    "outputs": 2,
    "scores": 2,
    "ranks": 2,
    "trial": 3,
    "verdict": 1,
}


def compute_cache_key(name: str, inputs: Any) -> str:
    """Hash a result's name, version and inputs. A round suffix, as in `text-1`, shares the version of `text`.

    Raises KeyError if `name` has no entry in CACHE_VERSIONS.
    """
    return compute_fingerprint(name, CACHE_VERSIONS[name.rstrip("-0123456789")], inputs)
