"""Running trials under Ray Tune."""

import logging
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

from vocab_ray.cluster.connection import Cluster
from vocab_ray.cluster.train import MAX_RESTART_COUNT, get_ray_storage_options
from vocab_ray.errors import VocabRayError
from vocab_ray.storage import remote

# The CLI handles Ctrl-C, and the trials write their own records.
_ENVIRONMENT = {"TUNE_DISABLE_SIGINT_HANDLER": "1", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}


def run_trials(
    cluster: Cluster,
    run_trial: Callable[[int, Callable[[], None]], None],
    trial_indices: Sequence[int],
    should_stop: Callable[[int], bool],
    *,
    max_concurrent_trials: int | None,
    use_gpu: bool,
    storage_directory: Path,
) -> None:
    """Call `run_trial(index, report)` for each index. Each `report()` calls `should_stop(index)` on the driver."""
    cluster.connect()
    from ray import tune

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)

    def run_trainable(config: dict[str, int]) -> None:
        run_trial(config["index"], lambda: tune.report(config))

    cpus = (
        1
        if use_gpu
        else cluster.get_cpus_per_worker(min(max_concurrent_trials or len(trial_indices), len(trial_indices)))
    )
    tuner = tune.Tuner(
        tune.with_resources(run_trainable, {"cpu": cpus, "gpu": int(use_gpu)}),
        param_space={"index": tune.grid_search(list(trial_indices))},
        # A process that has used a GPU keeps some of its memory; on a CPU, starting one is the larger cost.
        tune_config=tune.TuneConfig(max_concurrent_trials=max_concurrent_trials, reuse_actors=not use_gpu),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex,
            stop=lambda _, result: "index" in result and should_stop(result["index"]),
            failure_config=tune.FailureConfig(max_failures=MAX_RESTART_COUNT),
            verbose=0,
            **get_ray_storage_options(storage_directory),
        ),
    )
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        errors = tuner.fit().errors
    remote.remove_path(storage_directory)
    if errors:
        cause = str(errors[0]).strip().splitlines()[-1]
        raise VocabRayError(f"{len(errors)} trial(s) failed {MAX_RESTART_COUNT + 1} times, one with: {cause}")
