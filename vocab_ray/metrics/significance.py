"""Bootstrap confidence intervals over documents."""

from collections.abc import Sequence

import numpy as np

from vocab_ray.results import PairedDifference

_RESAMPLE_COUNT = 2000
_MAX_BLOCK_VALUES = 2**16


def compute_bootstrap_means(values: np.ndarray) -> np.ndarray:
    """Return the column means of each resample of the rows. All columns share a resample, so they are paired."""
    rng = np.random.default_rng(0)
    block_size = max(_MAX_BLOCK_VALUES // values.size, 1)
    sizes = [min(block_size, _RESAMPLE_COUNT - start) for start in range(0, _RESAMPLE_COUNT, block_size)]
    return np.concatenate([values[rng.integers(len(values), size=(size, len(values)))].mean(1) for size in sizes])


def compute_confidence_interval(samples: np.ndarray) -> list[float]:
    return np.quantile(samples, [0.025, 0.975]).tolist()


def compute_paired_difference(
    values: Sequence[float | None], baseline: Sequence[float | None]
) -> PairedDifference | None:
    """Return the mean difference where both have a score, its 95% interval and the Wilcoxon signed-rank p-value."""
    from scipy.stats import wilcoxon

    differences = np.array(
        [a - b for a, b in zip(values, baseline, strict=True) if a is not None and b is not None], float
    )
    if len(differences) < 2:
        return None
    low, high = compute_confidence_interval(compute_bootstrap_means(differences))
    return {
        "difference": float(differences.mean()),
        "interval": [low, high],
        "is_clear": low > 0 or high < 0,
        "wilcoxon_p": float(wilcoxon(differences).pvalue) if differences.any() else 1.0,
    }
