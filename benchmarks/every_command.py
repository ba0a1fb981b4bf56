"""Every command and its Python function, as whole processes, on a small input and on ten times as much.

The text is the demo's, and the model is tiny so that our own costs show.
`serve` is timed by serving_speed.py, and `demo` is `adapt` and `run`.
"""

import argparse
import os
import tempfile
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import yaml
from measuring import measure

import vocab_ray
from vocab_ray.commands.demo import load_phenotypes
from vocab_ray.data.pairs import write_pairs

POSITIONAL_ARGUMENTS = ("folder", "recipe")


def write_inputs(model: str, encoder: str, scale: int) -> dict[str, dict[str, Any]]:
    """Write the inputs to the current directory, and return each command's arguments."""
    terms = load_phenotypes()
    notes = [" ".join(text for _, text in terms[start : start + 12]) for start in range(0, len(terms), 12)]
    write_pairs([{"text": f"{n}. {note}"} for n, note in enumerate(notes * scale)], Path("corpus.parquet"))
    rows = [
        {"source": text, "summary": name, "prediction": text[:60]} for name, text in islice(cycle(terms), 1000 * scale)
    ]
    for name, count in {"pairs": 1000, "some": 20, "few": 2}.items():
        write_pairs(rows[: count * scale], Path(f"{name}.parquet"))
    write_pairs([{"term": name, "definition": text} for name, text in terms[: 200 * scale]], Path("terms.parquet"))
    vocab_ray.vocab(model, "corpus.parquet", "tokenizer", budget=100, weights=False)
    vocab_ray.sheet("pairs.parquet", "rated.xlsx")
    corpus, training = {"model": model, "corpus": "corpus.parquet"}, {"train_tokens": 4096 * scale, "eval_tokens": 1000}
    recipe = corpus | {"pairs": "some.parquet", "task": "chq", "adapt": training, "variants": {"adapted": {}}}
    recipe |= {"summarize": {"retriever": "bm25"}, "score": {"metrics": ["rouge_l"]}, "splits": ["random"]}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | {"sweep": {"space": {"budget": [50, 100]}}}))
    return {
        "audit": corpus,
        "vocab": corpus | {"out": "OUT", "budget": 1000},
        "verify": {"folder": "tokenizer", "base": model, "corpus": "corpus.parquet"},
        "split": {"model": model, "pairs": "pairs.parquet", "out": "OUT"},
        "score": {"predictions": "pairs.parquet", "metrics": "rouge_l,novel_words,unsupported_numbers"},
        "sheet": {"predictions": "pairs.parquet", "out": "OUT.xlsx"},
        "ratings": {"sheets": "rated.xlsx", "key": "rated.key.json"},
        "definitions": {"model": encoder, "pairs": "terms.parquet"},
        "summarize": {"model": model, "pairs": "few.parquet", "task": "chq", "out": "OUT.parquet"},
        "compare": {"model": model, "base": model, "pairs": "few.parquet", "task": "chq", "metrics": "rouge_l"},
        "judge": {"model": model, "predictions": "few.parquet"},
        "finetune": {"model": model, "pairs": "some.parquet", "task": "chq", "epochs": 1, "out": "OUT"},
        "adapt": corpus | training | {"out": "OUT"},
        "run": {"recipe": "recipe.yaml", "out": "OUT"},
        "sweep": {"recipe": "recipe.yaml", "out": "OUT"},
    }


def build_cli_arguments(command: str, arguments: dict[str, Any], output_name: str) -> list[str]:
    flags = [
        value if key in POSITIONAL_ARGUMENTS else f"--{key.replace('_', '-')}={value}"
        for key, value in arguments.items()
    ]
    return ["-m", "vocab_ray", command, *(flag.replace("OUT", output_name) for flag in flags)]


def measure_cli_and_python(command: str, arguments: dict[str, Any]) -> list[tuple[float, float]]:
    python_call = f"import vocab_ray; vocab_ray.{command}(**{arguments!r})"
    return [
        measure(build_cli_arguments(command, arguments, f"{command}-cli")),
        measure(["-c", python_call.replace("OUT", f"{command}-python")]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a hub name or an absolute path")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--only", nargs="+", help="these commands")
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10], help="sizes of input")
    options = parser.parse_args()
    print("| Command | Size | Command line | Python |\n|---|---|---|---|")
    print(f"| --help | | {measure(['-m', 'vocab_ray', '--help'])[0]:.2f} s | |")
    for scale in options.times:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            for command, arguments in write_inputs(options.model, options.encoder, scale).items():
                if command in (options.only or [command]):
                    cells = (
                        f"{seconds:.1f} s, {peak:.2f} GB"
                        for seconds, peak in measure_cli_and_python(command, arguments)
                    )
                    print(f"| {command} | {scale} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
