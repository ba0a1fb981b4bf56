"""Time `summarize` and the HTTP server against the bare engine, then load-test with valid and invalid requests.

The bare engine is the one that both use, preloaded and given prebuilt prompts. CPU seconds include all
child processes: with one thread per process, they are the time that one otherwise idle core would take.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil

import vocab_ray
from vocab_ray.cluster.memory import reuse_freed_memory
from vocab_ray.data.pairs import Pair, read_pairs, write_pairs
from vocab_ray.data.settings import PairSettings
from vocab_ray.generation.engines.interface import complete_requests
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.summarization.prompts import PromptBuilder
from vocab_ray.summarization.task import load_task

CLIENTS = 16
PARTS = ["engine", "commands", "endpoint", "load"]
# Each body with its route and the status that it must get.
LOAD_TEST_CASES = [
    ("v1/completions", b'{"prompt": "The patient", "max_tokens": 2}', 200),
    ("summarize", b'{"text": ""}', 400),
    ("summarize", b"\xff{", 400),
]


@contextmanager
def run_server(flags: list[str]) -> Iterator[Callable[[str, bytes], int]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def post(route: str, body: bytes) -> int:
        try:
            with urlopen(f"http://127.0.0.1:{port}/{route}", body) as response:
                return response.status
        except HTTPError as error:
            return error.code

    command = [sys.executable, "-m", "vocab_ray", "serve", *flags, f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith("Serving") for line in process.stderr or ()):
                raise SystemExit("The server did not start.")
            yield post
        finally:
            process.terminate()
            process.communicate()


def get_cpu_seconds() -> Counter[str]:
    """Return the CPU time of this process with its finished children, and of each running descendant by title."""
    seconds = Counter({"benchmark": sum(os.times()[:4])})
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds[Path(child.cmdline()[0]).name] += sum(child.cpu_times()[:2])
    return seconds


def print_throughput(name: str, count: int, function: Callable[[], object]) -> None:
    start_cpu_seconds, start = get_cpu_seconds(), time.perf_counter()
    function()
    seconds, cpu_seconds = time.perf_counter() - start, get_cpu_seconds() - start_cpu_seconds
    shares = ", ".join(f"{title} {value:.1f}" for title, value in cpu_seconds.most_common() if value >= 0.1)
    print(f"| {name} | {count} | {seconds:.1f} | {cpu_seconds.total():.1f} | {shares} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pairs", required=True)
    parser.add_argument("--task", default="ebm")
    parser.add_argument("--documents", type=int, default=48)
    parser.add_argument("--max-characters", type=int, default=400)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    task, generator = (
        load_task(options.task),
        GeneratorSpec.from_model(options.model, EngineSettings(batch_size=CLIENTS)),
    )
    pairs = read_pairs(options.pairs, PairSettings(), task.columns)[: options.documents]
    settings = {"task": options.task, "max_characters": options.max_characters, "batch_size": CLIENTS}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (settings | {"model": options.model}).items()]
    prompt_builder = PromptBuilder(task, [encoder := generator.load_prompt_encoder()], options.max_characters)
    requests = [
        (str(index), prompt_builder.build_request(prompt_builder.fit_demonstration(pair, None), encoder.is_chat))
        for index, pair in enumerate(pairs)
    ]

    print("| | Summaries | Seconds | CPU seconds | By process |\n|---|---|---|---|---|")
    if "engine" in options.only:
        with closing(generator.open_engine()) as engine, reuse_freed_memory():  # Ray's workers reuse memory too
            list(complete_requests(engine, requests[-1:]))  # warms it up
            print_throughput("Bare engine", len(pairs), lambda: list(complete_requests(engine, requests)))
    if "commands" in options.only:
        time_commands(options.model, pairs, settings, flags)
    if {"endpoint", "load"} & set(options.only):
        time_server(pairs, flags, options.only)


def time_commands(model: str, pairs: list[Pair], settings: dict[str, object], flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_pairs(pairs, Path(file := f"{directory}/pairs.parquet"))
        GeneratorSpec.from_model(model, EngineSettings()).open_engine().close()  # imports the libraries
        call = partial(vocab_ray.summarize, model, file, f"{directory}/1.jsonl", **settings)
        print_throughput("vocab_ray.summarize, libraries already imported", len(pairs), call)
        script = f"import vocab_ray; vocab_ray.summarize({model!r}, {file!r}, '{directory}/2.jsonl', **{settings!r})"
        command = ["-m", "vocab_ray", "summarize", *flags, f"--pairs={file}", f"--out={directory}/3.jsonl"]
        for name, arguments in ("vocab_ray.summarize in a script", ["-c", script]), ("vocab-ray summarize", command):
            run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
            print_throughput(name, len(pairs), run)


def time_server(pairs: list[Pair], flags: list[str], parts: list[str]) -> None:
    bodies = [json.dumps({"text": pair["source"], "query": pair.get("query")}).encode() for pair in pairs]
    with run_server(flags) as post, ThreadPoolExecutor(CLIENTS) as clients:

        def summarize(body: bytes) -> None:
            if (status := post("summarize", body)) != 200:
                raise SystemExit(f"A document got status {status}.")

        summarize(bodies[-1])
        if "endpoint" in parts:
            print_throughput("Endpoint, idle", 0, lambda: time.sleep(20))
            print_throughput(f"Endpoint, {CLIENTS} clients", len(bodies), lambda: list(clients.map(summarize, bodies)))
        if "load" not in parts:
            return
        print_throughput("Endpoint, one at a time", len(bodies[::6]), lambda: list(map(summarize, bodies[::6])))
        too_long = json.dumps({"prompt": "word " * 100_000}).encode()
        start, cases = time.perf_counter(), [*LOAD_TEST_CASES, ("v1/completions", too_long, 400)] * 250
        matches = Counter(clients.map(lambda case: post(*case[:2]) == case[2], cases))
        print(f"\n{matches[True]} of 1,000 requests got the expected status, in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
