"""Time `score` and the packages that define its metrics on the same summaries.

Each system's prediction is a different slice of the document, as long as its reference.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import vocab_ray
from vocab_ray.data.pairs import Pair, read_pairs, write_pairs
from vocab_ray.data.settings import PairSettings
from vocab_ray.storage.model_files import find_encoder


def run_rouge_score(systems: list[list[Pair]], _: argparse.Namespace) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    return 100 * fmean(
        scorer.score(row["summary"], row["prediction"])["rougeL"].fmeasure for rows in systems for row in rows
    )


def run_bert_score(systems: list[list[Pair]], options: argparse.Namespace) -> float:
    from bert_score import BERTScorer

    scorer = BERTScorer(str(find_encoder(options.encoder).directory), options.layer)
    scores = (
        scorer.score([row["prediction"] for row in rows], [row["summary"] for row in rows])[2] for rows in systems
    )
    return 100 * fmean(float(values.mean()) for values in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("metric", choices=["rouge_l", "bertscore"])
    parser.add_argument("--pairs", required=True)
    parser.add_argument("--summaries", type=int, default=2000)
    parser.add_argument("--systems", type=int, default=1)
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
    parser.add_argument("--layer", type=int, default=9)
    options = parser.parse_args()
    pairs = list(islice(cycle(read_pairs(options.pairs, PairSettings(), ["source", "summary"])), options.summaries))
    systems = [
        [
            {
                "summary": pair["summary"],
                "prediction": pair["source"][20 * system_index + index % 7 :][: len(pair["summary"])],
            }
            for index, pair in enumerate(pairs)
        ]
        for system_index in range(options.systems)
    ]
    settings = {"metrics": options.metric, "encoder": options.encoder, "encoder_layer": options.layer}

    def compute_mean_score(result: dict) -> float:
        return fmean(scores[options.metric] for scores in result.get("systems", {"": result}).values())

    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, f"{system_index}.parquet") for system_index in range(options.systems)]
        for rows, file in zip(systems, files, strict=True):
            write_pairs(rows, file)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command = [sys.executable, "-m", "vocab_ray", "score", "--json", *flags, "--predictions", *files]
        package, reference = (
            ("rouge_score", run_rouge_score) if options.metric == "rouge_l" else ("bert_score", run_bert_score)
        )
        __import__(package)  # only the command line pays for its imports
        methods: dict[str, Callable[[], float]] = {
            package: lambda: reference(systems, options),
            "vocab_ray.score": lambda: compute_mean_score(vocab_ray.score(files, **settings)),
            "vocab-ray score": lambda: compute_mean_score(json.loads(subprocess.check_output(command))),
        }
        print("| | Seconds | Mean |\n|---|---|---|")
        for name, method in methods.items():
            start = time.perf_counter()
            value = method()
            print(f"| {name} | {time.perf_counter() - start:.1f} | {value:.4f} |", flush=True)


if __name__ == "__main__":
    main()
