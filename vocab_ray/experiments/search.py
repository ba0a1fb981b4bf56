"""A sweep's search space, pruning rule and selection of the best trial."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from vocab_ray.settings import Settings, format_suggestion

SEARCHABLE_OPTIONS = (
    "budget", "method", "slots", "max_growth", "lora_rank", "lora_alpha", "learning_rate", "row_learning_rate",
)  # fmt: skip
FINISHED_OUTCOMES = ("complete", "stopped early")
_MAX_TRIALS = 1000
_SAVINGS_TOLERANCE_PERCENT = 0.05


class SearchSettings(Settings):
    space: dict[str, list[Any]]
    trials: int | None = Field(None, ge=1, le=_MAX_TRIALS)
    at_once: int | None = Field(None, ge=1)
    margin: float = Field(0.01, ge=0)
    max_ratio: float | None = Field(None, gt=0)
    seed: int = Field(0, ge=0)

    @field_validator("space")
    @classmethod
    def _validate_space(cls, space: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for name in space.keys() - SEARCHABLE_OPTIONS:
            raise ValueError(f"{name} cannot be searched{format_suggestion(name, SEARCHABLE_OPTIONS)}".rstrip("."))
        if not space or not all(space.values()) or math.prod(map(len, space.values())) > 1000 * _MAX_TRIALS:
            raise ValueError("give a list of values for each option, and under a million combinations")
        return space

    def sample_trial_options(self) -> list[dict[str, Any]]:
        """Return the grid, or a random sample of `trials` points. A larger sample contains every smaller one."""
        grid = [dict(zip(self.space, values, strict=True)) for values in product(*self.space.values())]
        order = Random(self.seed).sample(range(len(grid)), len(grid))
        return [grid[index] for index in sorted(order[: self.trials or _MAX_TRIALS])]


@dataclass(frozen=True)
class TrialCurve:
    tokens_saved_percent: float
    tokens: Sequence[int]
    ratios: Sequence[float]  # to the base model's bits per byte

    def is_dominated_by(self, other: "TrialCurve", margin: float) -> bool:
        """Return whether `other` saves as many tokens and has a ratio lower by `margin` at the same token count.

        Higher savings always raise the initial loss, so a trial that saves fewer tokens is not comparable.
        """
        if (
            other.tokens_saved_percent < self.tokens_saved_percent - _SAVINGS_TOLERANCE_PERCENT
            or not other.tokens
            or other.tokens[-1] < self.tokens[-1]
        ):
            return False
        return bool(np.interp(self.tokens[-1], other.tokens, other.ratios) < self.ratios[-1] - margin)


def select_best_trial(trials: Sequence[Mapping[str, Any]], max_ratio: float | None) -> Mapping[str, Any] | None:
    """Return the trial with the highest savings within `max_ratio`, or else the lowest ratio, among the best verdicts.

    Without `max_ratio`, a trial that passed has no limit, and one without a verdict has a limit of 1.
    """
    finished = [trial for trial in trials if trial["outcome"] in FINISHED_OUTCOMES]
    passed = [trial for trial in finished if trial["acceptance"]["verdict"] == "passed"]
    candidates = passed or [trial for trial in finished if trial["acceptance"]["verdict"] != "failed"]
    limit = max_ratio or (math.inf if passed else 1)
    if eligible := [trial for trial in candidates if trial["ratio"] <= limit]:
        return max(eligible, key=lambda trial: (round(trial["tokens_saved_percent"], 1), -trial["ratio"]))
    return min(candidates or finished, key=lambda trial: trial["ratio"], default=None)
