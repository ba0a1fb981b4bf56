"""Metrics for code, labels and short answers, each from 0 to 100 for one pair."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

_MAX_CODE_CHARACTERS = 100_000


@lru_cache(maxsize=4096)
def format_python_code(text: str) -> str:
    """Format Python code with Black, without running it. Return any other text unchanged."""
    import black

    try:
        return black.format_str(text, mode=black.Mode()).strip() if len(text) < _MAX_CODE_CHARACTERS else text
    except Exception:  # Black's parser raises many exception types
        return text


def compute_exact_match(prediction: str, reference: str) -> float:
    return 100.0 * (prediction == reference or format_python_code(prediction) == format_python_code(reference) != "")


def compute_bleu(prediction: str, reference: str) -> float:
    """Return sacreBLEU's smoothed sentence score of the formatted code."""
    from sacrebleu import sentence_bleu

    return min(sentence_bleu(format_python_code(prediction), [format_python_code(reference)]).score, 100.0)


def compute_character_f1(prediction: str, reference: str) -> float:
    """Return F1 over characters, as JSQuAD does, since Japanese has no spaces."""
    first, second = (Counter("".join(text.split())) for text in (prediction, reference))
    return 200 * (first & second).total() / max(first.total() + second.total(), 1)


def _parse_numbers(texts: Sequence[str]) -> np.ndarray:
    def parse_number(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            return np.nan

    values = np.array([parse_number(text) for text in texts])
    is_number = np.isfinite(values)
    return np.where(is_number, values, values[is_number].mean() if is_number.any() else 0)


def compute_correlation_terms(predictions: Sequence[str], references: Sequence[str], *, use_ranks: bool) -> list[float]:
    """Return one term per pair, whose mean is 100 times the correlation. Non-numbers are imputed as the mean."""
    from scipy.stats import rankdata

    sides = [rankdata(values) if use_ranks else values for values in map(_parse_numbers, (predictions, references))]
    first, second = ((values - values.mean()) / (values.std() or 1) for values in sides)
    return (100 * first * second).tolist()
