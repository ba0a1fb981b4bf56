"""Where a fresh sweep's wall time goes."""

import argparse
import tempfile
import time
from typing import Any
from unittest import mock

import yaml

import vocab_ray
from vocab_ray.cli import formatting
from vocab_ray.experiments import sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="jobs/small-sweep.yaml")
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--out", help="a new directory, to keep the sweep")
    options, timestamps, run_trials = parser.parse_args(), [], sweep.run_trials

    def time_trials(*arguments: Any, **keywords: Any) -> None:
        timestamps.append(time.perf_counter())
        run_trials(*arguments, **keywords)
        timestamps.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(sweep, "run_trials", time_trials):
        result = vocab_ray.sweep(options.recipe, corpus=options.corpus, out=options.out or scratch)
    with open(options.recipe) as recipe:
        step_seconds = sum(trial["seconds"] for trial in result["trials"]) / yaml.safe_load(recipe)["sweep"]["at_once"]
    total_seconds, tune_seconds = result["seconds"], timestamps[1] - timestamps[0]
    parts = {
        "Training steps": step_seconds,
        "The rest of the trials: starting, loading, evaluating, checkpoints, an idle core": tune_seconds - step_seconds,
        "Before and after the trials": total_seconds - tune_seconds,
    }
    print(formatting.format_sweep_result(result), "\n\n| | Seconds | Share |\n|---|---|---|")
    for name, seconds in parts.items():
        print(f"| {name} | {seconds:.0f} | {seconds / total_seconds:.0%} |")


if __name__ == "__main__":
    main()
