"""Whole-process times of this checkout beside another commit, in one run and one environment.

`adapt` and `finetune` train a tiny model for a few steps, so their times are the fixed cost of the command.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import yaml
from every_command import build_cli_arguments, write_inputs
from measuring import measure

ROOT = Path(__file__).resolve().parents[1]


def write_sweep_recipe(corpus: Path) -> dict[str, Any]:
    """Write jobs/small-sweep.yaml with shorter trials, which makes the time outside their steps a larger share."""
    recipe = yaml.safe_load((ROOT / "jobs/small-sweep.yaml").read_text())
    recipe |= {"corpus": str(corpus), "adapt": {"train_tokens": 20_000, "eval_tokens": 8000}}
    Path("sweep.yaml").write_text(yaml.safe_dump(recipe))
    return recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", required=True)
    parser.add_argument("--tokenizer", type=lambda path: Path(path).resolve(), required=True, help="for `vocab`")
    parser.add_argument("--corpus", type=lambda path: Path(path).resolve(), required=True, help="also for `sweep`")
    parser.add_argument("--only", nargs="+", default=["adapt", "finetune", "vocab"], help="these commands, or sweep")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", "--prefix=commit/", options.commit])
        subprocess.run(["tar", "-x"], input=archive, check=True)
        commands = write_inputs("EleutherAI/pythia-14m", "", 1)
        commands["adapt"] |= {"train_tokens": 2560}  # 2,048 calibration tokens and one step
        commands["vocab"] = {"model": options.tokenizer, "corpus": options.corpus, "out": "OUT"}
        commands["sweep"] = {"recipe": "sweep.yaml", "out": "OUT"}
        concurrent_trial_count = write_sweep_recipe(options.corpus)["sweep"]["at_once"]
        print(f"| Command | {options.commit} | This checkout |\n|---|---|---|")
        for command in options.only:
            cells = []
            for source_directory in (Path(scratch, "commit"), ROOT):
                os.environ["PYTHONPATH"] = str(source_directory)
                names = [f"{command}-{len(cells)}-{index}" for index in range(options.repeats)]
                times = [measure(build_cli_arguments(command, commands[command], name))[0] for name in names]
                cells.append(f"{statistics.median(times):.1f} s")
                if command == "sweep":
                    trials = json.loads(Path(names[-1], "metrics.json").read_text())["trials"]
                    step_seconds = sum(trial["seconds"] for trial in trials) / concurrent_trial_count
                    cells[-1] += f", {1 - step_seconds / times[-1]:.0%} outside training steps"
            print(f"| {command} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
