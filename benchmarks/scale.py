"""Time and peak memory on large inputs and on ten times as much, through the command line and Python.

Each run is a whole process. The text is random words of the demo's definitions, so that no document is a copy.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from every_command import build_cli_arguments
from measuring import measure

from vocab_ray.commands.demo import load_phenotypes
from vocab_ray.data.columns import MAX_ROW_CHARACTERS
from vocab_ray.data.pairs import write_pairs
from vocab_ray.storage.records import spool_records

MEMORY_CAP_BYTES = 2 * 10**9


@cache
def load_words() -> np.ndarray:
    return np.array(" ".join(text for _, text in load_phenotypes()).split(), object)


def generate_texts(count: int, word_count: int = 480) -> Iterator[str]:
    """Yield texts of about 7 bytes a word."""
    rng, words = np.random.default_rng(0), load_words()
    return (" ".join(words[rng.integers(len(words), size=word_count)].tolist()) for _ in range(count))


def write_document(scale: int) -> Path:
    with open(path := Path("document.txt"), "w") as file:
        file.writelines(f"{text}\n" for text in generate_texts(7500 * scale))
    return path


def write_small_files(scale: int) -> Path:
    (directory := Path("notes")).mkdir()
    for index, text in enumerate(generate_texts(5000 * scale, 30)):
        (directory / f"{index}.txt").write_text(text)
    return directory


def write_json_list(scale: int) -> Path:
    with open(path := Path("list.json"), "w") as file:
        for index, text in enumerate(generate_texts(7500 * scale)):
            file.write(("," if index else '{"data": [') + json.dumps({"id": index, "text": text}))
        file.write("]}")
    return path


def write_table(row_count: int) -> Path:
    rows = ({"source": text, "summary": text[:200], "prediction": text[100:300]} for text in generate_texts(row_count))
    write_pairs(spool_records(rows), path := Path("pairs.jsonl"))
    return path


def write_copies(scale: int) -> Path:
    texts = [*generate_texts(200, 30), *["No acute findings. " * 10] * 1000 * scale]
    write_pairs([{"source": text, "summary": text[:20]} for text in texts], path := Path("copies.jsonl"))
    return path


def build_cases(model: str) -> dict[str, tuple[str, str, Callable[[int], Path], dict[str, Any]]]:
    """Return each case's command, the option that names its input, the writer of that input, and other options."""
    vocab = {"model": model, "out": "OUT", "budget": 1000, "method": "words"}
    metrics, split = {"metrics": "rouge_l,novel_words,unsupported_numbers"}, {"model": model, "out": "OUT"}
    return {
        "document": ("vocab", "corpus", write_document, vocab),
        "files": ("vocab", "corpus", write_small_files, vocab),
        "json": ("vocab", "corpus", write_json_list, vocab),
        "predictions": ("score", "predictions", lambda scale: write_table(5000 * scale), metrics),
        "pairs": ("split", "pairs", lambda scale: write_table(1300 * scale), split),
        "copies": ("split", "pairs", write_copies, split),
    }


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def format_measurement(arguments: list[str]) -> str:
    start_seconds = get_child_cpu_seconds()
    seconds, peak = measure(arguments)
    return f"{get_child_cpu_seconds() - start_seconds:.1f} s CPU, {seconds:.1f} s, {peak:.2f} GB"


def measure_refusals(model: str) -> None:
    """Give `audit` one row of five times the limit, under a cap on its data segment."""
    for name, template in {"a.jsonl": '{"text": "%s"}', "a.json": '[{"text": "%s"}]', "a.csv": "text\n%s"}.items():
        Path(name).write_text(template % ("word " * MAX_ROW_CHARACTERS))
        start_time, start_seconds = time.perf_counter(), get_child_cpu_seconds()
        result = subprocess.run(
            [sys.executable, "-m", "vocab_ray", "audit", f"--model={model}", f"--corpus={name}"],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES)),
        )
        times = f"{get_child_cpu_seconds() - start_seconds:.1f} s CPU, {time.perf_counter() - start_time:.1f} s"
        print(f"{name}: exit status {result.returncode} after {times}: {result.stderr.splitlines()[-1]}", flush=True)
        Path(name).unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a hub name or an absolute path")
    parser.add_argument("--only", nargs="+", help="these cases, or `refusals`")
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10], help="sizes of input")
    options = parser.parse_args()
    print("| Input | Command | Size | Command line | Python |\n|---|---|---|---|---|")
    for name, (command, option, write_input, arguments) in build_cases(options.model).items():
        for scale in options.times if name in (options.only or [name]) else ():
            with tempfile.TemporaryDirectory() as scratch:
                os.chdir(scratch)
                path = write_input(scale)
                size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
                keywords = arguments | {option: str(path)}
                cli = format_measurement(build_cli_arguments(command, keywords, "cli"))
                python = format_measurement(["-c", f"import vocab_ray; vocab_ray.{command}(**{keywords!r})"])
                print(f"| {name} | {command} | {size / 1e6:.1f} MB | {cli} | {python} |", flush=True)
    if "refusals" in (options.only or ["refusals"]):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            measure_refusals(options.model)


if __name__ == "__main__":
    main()
