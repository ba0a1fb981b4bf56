"""Saving against generation quality: `adapt` with each variant, its acceptance check, and summaries against references.

Runs and summaries are kept under --out, so an interrupted comparison continues. The table and the plot cover every
finished run there.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import vocab_ray
from vocab_ray.acceptance.cases import AcceptanceCases, build_cases
from vocab_ray.acceptance.outputs import compute_checkpoint_outputs
from vocab_ray.acceptance.verdict import MAX_COPYING_RATIO, TOLERANCES
from vocab_ray.data.pairs import read_pairs, write_pairs
from vocab_ray.data.settings import PairSettings
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.storage.model_files import find_model

RESULT_FILE, SUMMARY_FILES = "quality.json", ("base.parquet", "adapted.parquet")
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "write": {"new_tokens": "write"},
    "words": {"method": "words"},
    "next-token": {"training": "next-token", "method": "phrases"},
}


def write_summaries(model_directory: Path, cases: AcceptanceCases, path: Path) -> None:
    if not path.exists():
        summaries = compute_checkpoint_outputs(model_directory, cases)["pair_summaries"]
        rows = zip(cases.pairs, summaries, strict=True)
        write_pairs([{"source": p.source, "summary": p.reference, "prediction": text} for p, text in rows], path)


def run_variant(directory: Path, pairs: str, pair_count: int, **options: Any) -> None:
    """Adapt, then summarize the pairs that `--acceptance-pairs` would sample, with the base and with the export."""
    result = vocab_ray.adapt(out=directory, keep_out=pairs, **options)
    if pair_count:
        files = find_model(options["model"], with_weights=True)
        all_pairs = read_pairs([pairs], PairSettings(), ["source", "summary"])
        cases = build_cases(load_tokenizer(files), [], pair_count, all_pairs)
        for name, model_directory in zip(SUMMARY_FILES, (files.directory, directory / "model"), strict=True):
            write_summaries(model_directory, cases, directory / name)
    (directory / RESULT_FILE).write_text(json.dumps(result))


def load_scored_result(directory: Path, encoder: str) -> dict[str, Any]:
    result, paths = json.loads((directory / RESULT_FILE).read_text()), [directory / name for name in SUMMARY_FILES]
    if "summaries" not in result and all(path.exists() for path in paths):
        result["summaries"] = vocab_ray.score(paths, metrics=["rouge_l", "bertscore"], encoder=encoder)
        (directory / RESULT_FILE).write_text(json.dumps(result))
    return result


def plot_quality(results: dict[str, Any], path: Path) -> None:
    figure = Figure((12, 3.6), layout="constrained")
    panels = [
        ("copying", "ratio", "Copying: bits per byte ÷ base", MAX_COPYING_RATIO),
        ("agreement", "difference", "Agreement − control", TOLERANCES["agreement"]),
        ("repetition", "difference", "Repetition − base", TOLERANCES["repetition"]),
    ]
    for axes, (key, statistic, label, limit) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        axes.axhline(limit, color="gray", linestyle="--", label="limit")
        for name, result in results.items():
            measure, saved = result["acceptance"]["measures"][key], result["vocabulary"]["tokens_saved_percent"]
            (point,) = axes.plot(saved, measure[statistic], "o", label=name)
            axes.vlines(saved, *measure["interval"], color=point.get_color())
        axes.set(xlabel="Tokens saved, %", ylabel=label, xlim=(0, axes.get_xlim()[1] + 2))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def print_result(name: str, result: dict[str, Any]) -> None:
    acceptance, saved = result["acceptance"], result["vocabulary"]["tokens_saved_percent"]
    print(f"{name}: {saved:.1f}% saved, {acceptance['verdict']} on {acceptance['documents']} documents")
    for key, measure in (acceptance["measures"] | result["bits_per_byte"]).items():
        interval = " to ".join(f"{bound:.3f}" for bound in measure["interval"])
        print(f"  {key}: base {measure['base']:.3f}, adapted {measure['adapted']:.3f}, interval {interval}")
    print(f"  summaries: {json.dumps(result.get('summaries'))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--pairs", required=True, help="documents with reference summaries, kept out of training")
    parser.add_argument("--general-corpus")
    parser.add_argument("--out", type=Path, required=True, help="one directory for each model and corpus")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=["default"])
    parser.add_argument("--budget", type=int, default=1000)
    parser.add_argument("--train-tokens", type=int, default=160_000)
    parser.add_argument("--eval-tokens", type=int)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--acceptance-documents", type=int, default=200)
    parser.add_argument("--pair-count", type=int, default=200, help="0 skips the summaries against references")
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased")
    options = vars(parser.parse_args())
    out, variants, seeds, pairs, pair_count, encoder = map(
        options.pop, ("out", "variants", "seeds", "pairs", "pair_count", "encoder")
    )
    for variant, seed in ((variant, seed) for seed in seeds for variant in variants):
        directory = out / f"{variant}-{options['budget']}-rows-{options['train_tokens']}-tokens-seed-{seed}"
        run_variant(directory, pairs, pair_count, seed=seed, **options, **VARIANTS[variant])
    paths = sorted(out.glob(f"*/{RESULT_FILE}"))
    results = {path.parent.name: load_scored_result(path.parent, encoder) for path in paths}
    for name, result in results.items():
        print_result(name, result)
    plot_quality(results, out / "quality.png")


if __name__ == "__main__":
    main()
