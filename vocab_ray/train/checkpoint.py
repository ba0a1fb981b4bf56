"""The state of a training run. It names only completely written files, so a killed run can always resume."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vocab_ray.storage import remote
from vocab_ray.storage.files import read_versioned_json, write_json

FORMAT_VERSION = 1
_STATE_FILE = "state.json"
_RUNNING_TOTALS = ("step", "tokens", "bytes", "seconds")


@dataclass
class TrainingState:
    step: int = 0
    # One point for each evaluation: step, tokens, bytes, seconds, loss, bits_per_byte.
    curve: list[dict[str, Any]] = field(default_factory=list)
    best_step: int = 0
    probe_nats: list[float] = field(default_factory=list)  # under the best checkpoint
    outcome: str | None = None  # "complete", "stopped early" or "diverged"
    # For each GPU fast path that was tried: None if it is in use, or else why it is not.
    fast_paths: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def load(cls, directory: Path) -> "TrainingState":
        if not remote.download_files(directory / _STATE_FILE).exists():
            return cls()
        stored = read_versioned_json(directory / _STATE_FILE, FORMAT_VERSION)
        del stored["format_version"]
        return cls(**stored)

    def save(self, directory: Path) -> None:
        write_json(directory / _STATE_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})
        remote.upload_files(directory / _STATE_FILE)

    def get_checkpoint_directory(self, directory: Path) -> Path:
        return directory / f"checkpoint-{self.step}"

    def get_best_weights_path(self, directory: Path) -> Path:
        return directory / f"best-{self.best_step}.safetensors"

    @property
    def evaluations_since_best(self) -> int:
        return sum(point["step"] > self.best_step for point in self.curve)


def concatenate_curves(rounds: Sequence[TrainingState]) -> list[dict[str, Any]]:
    """Join the curves of all rounds, without each later round's first point, which repeats a checkpoint."""
    curve = list(rounds[0].curve)
    for state in rounds[1:]:
        curve += [point | {key: point[key] + curve[-1][key] for key in _RUNNING_TOTALS} for point in state.curve[1:]]
    return curve
