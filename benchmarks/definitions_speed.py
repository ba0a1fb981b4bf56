"""Time embedding against sentence-transformers, and exact ranking of random vectors."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from vocab_ray.metrics.retrieval import VectorFile, compute_ranks


def time_embedding(options: argparse.Namespace) -> None:
    from sentence_transformers import SentenceTransformer

    from vocab_ray.cluster.executor import Executor
    from vocab_ray.data.settings import TermSettings
    from vocab_ray.data.terms import read_terms
    from vocab_ray.evaluation.embeddings import embed_in_batches
    from vocab_ray.storage.model_files import find_encoder

    files = find_encoder(options.model)
    texts = [text for term in read_terms(options.terms, TermSettings())[: options.pairs] for text in term]
    methods = {
        "sentence-transformers": lambda: SentenceTransformer(options.model).encode(texts, normalize_embeddings=True),
        "vocab-ray": lambda: np.vstack([*embed_in_batches(files, texts, Executor())]),
    }
    SentenceTransformer(options.model)  # neither is timed for a download or an import
    vectors = []
    for name, method in methods.items():
        start = time.perf_counter()
        vectors.append(method())
        print(f"{name}: {len(texts):,} texts in {time.perf_counter() - start:.1f} s")
    print(f"Lowest cosine between the two: {(vectors[0] * vectors[1]).sum(1).min():.6f}")


def time_ranking(options: argparse.Namespace) -> None:
    rng, sizes = np.random.default_rng(0), np.diff([*range(0, options.pairs, 4096), options.pairs])
    with tempfile.TemporaryDirectory() as directory:
        terms, definitions = (
            VectorFile(
                Path(directory, name), (rng.standard_normal((size, options.width), np.float32) for size in sizes)
            )
            for name in ("terms", "definitions")
        )
        start = time.perf_counter()
        count = sum(map(len, compute_ranks(terms, definitions, np.arange(options.pairs))))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{count:,} pairs of width {options.width}: {time.perf_counter() - start:.0f} s, {peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    (subparser := subparsers.add_parser("embedding")).set_defaults(run=time_embedding)
    subparser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    subparser.add_argument("--terms", required=True)
    subparser.add_argument("--pairs", type=int, default=4000)
    (subparser := subparsers.add_parser("ranking")).set_defaults(run=time_ranking)
    subparser.add_argument("--pairs", type=int, default=290_000)
    subparser.add_argument("--width", type=int, default=768)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
