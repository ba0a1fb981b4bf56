"""Tokens saved on held-out documents, for each tokenizer, corpus and method."""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import vocab_ray


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--corpora", nargs="+", required=True)
    parser.add_argument("--methods", nargs="+", default=["words", "phrases", "paper"])
    parser.add_argument("--budget", type=int, default=10_000)
    options = parser.parse_args()
    print("| Tokenizer | Corpus | Method | Rows | Saved |\n|---|---|---|---|---|")
    for model, corpus, method in product(options.models, options.corpora, options.methods):
        with tempfile.TemporaryDirectory() as out:
            result = vocab_ray.vocab(model, corpus, out, method=method, budget=options.budget)
        cells = (Path(model).name, Path(corpus).stem, method, f"{result['rows']:,}")
        print(f"| {' | '.join(cells)} | {result['tokens_saved_percent']:.2f}% |", flush=True)


if __name__ == "__main__":
    main()
