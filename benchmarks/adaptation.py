"""What next-token training recovers: `adapt` with each variant on one corpus, as ratios to the base's bits per byte.

Runs are kept under --out, so an interrupted comparison continues.
"""

import argparse
from bisect import bisect
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import vocab_ray
from vocab_ray.data.pairs import write_pairs
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

VARIANTS: dict[str, dict[str, Any]] = {
    "unchanged": {"budget": 0},
    "words": {"method": "words", "training": "next-token"},
    "phrases": {"method": "phrases", "training": "next-token"},
    **{f"paper-{rate}": {"training": "paper", "learning_rate": rate} for rate in (2e-5, 1e-4, 3e-4, 1e-3)},
}


def format_recovery_seconds(training: dict[str, Any]) -> str:
    """Return when the validation curve first reaches the base model, interpolated between evaluations."""
    level = training["base_bits_per_byte"]
    if training["curve"][0]["bits_per_byte"] <= level * 1.001:
        return ""  # nothing was lost
    for before, after in pairwise(training["curve"]):
        if after["bits_per_byte"] <= level < before["bits_per_byte"]:
            fraction = (before["bits_per_byte"] - level) / (before["bits_per_byte"] - after["bits_per_byte"])
            return f"{before['seconds'] + fraction * (after['seconds'] - before['seconds']):.0f}"
    return "never"


def write_corpus_prefix(options: dict[str, Any], path: Path) -> Path:
    """Write the corpus's first documents: as many as training, after the hold-out and rehearsal, reads once."""
    texts = pq.read_table(options["corpus"])["text"].to_pylist()
    lengths = [
        len(ids) for ids in ModelTokenizer.from_file(find_model(options["model"], with_weights=False)).encode(texts)
    ]
    if not path.exists():
        write_pairs(
            [{"text": text} for text in texts[: bisect(list(accumulate(lengths)), options["train_tokens"])]], path
        )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--general-corpus")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--budget", type=int, default=1000)
    parser.add_argument("--train-tokens", type=int, default=160_000)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--eval-tokens", type=int)
    parser.add_argument("--same-text", action="store_true", help="one pass each over --train-tokens of the base's")
    options = vars(parser.parse_args())
    out, variants, is_same_text = options.pop("out"), options.pop("variants"), options.pop("same_text")
    if is_same_text:
        options["corpus"] = write_corpus_prefix(options, out / "text.parquet")
    print(
        "| Variant | Saved | Domain | General | Seconds to recover | Seconds of training |\n|---|---|---|---|---|---|"
    )
    for name in variants:
        variant_options = options | VARIANTS[name]
        if is_same_text and variant_options["budget"]:
            vocab_options = {
                key: variant_options[key] for key in ("model", "corpus", "budget", "method") if key in variant_options
            }
            saved = vocab_ray.vocab(out=out / f"{name}-tokenizer", **vocab_options)["tokens_saved_percent"]
            variant_options["train_tokens"] = round(variant_options["train_tokens"] * (1 - saved / 100))
        metrics = vocab_ray.adapt(out=out / name, **variant_options)
        ratios = " | ".join(f"{metrics['bits_per_byte'][text]['ratio']:.3f}" for text in ("domain", "general"))
        times = f"{format_recovery_seconds(metrics['training'])} | {metrics['training']['seconds']:.0f}"
        print(f"| {name} | {metrics['vocabulary']['tokens_saved_percent']:.1f}% | {ratios} | {times} |", flush=True)


if __name__ == "__main__":
    main()
