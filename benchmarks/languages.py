"""Tokens saved and tokens per word on every tenth document, which `vocab` does not read."""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq
import regex

import vocab_ray
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_TEST_INTERVAL = 10
_WORD = regex.compile(r"\S*\p{L}\S*")


def count_tokens(model: str | Path, texts: list[str]) -> int:
    return sum(map(len, ModelTokenizer.from_file(find_model(model, with_weights=False)).encode(texts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--corpora", nargs="+", required=True, help="Parquet files with a `text` column")
    parser.add_argument("--method", default="phrases")
    parser.add_argument("--budget", type=int, default=10_000)
    parser.add_argument("--min-documents", type=int, default=5)
    options = parser.parse_args()
    settings = {"method": options.method, "budget": options.budget, "min_documents": options.min_documents}
    print("| Tokenizer | Corpus | Test documents | Rows | Saved | Tokens per word |\n|---|---|---|---|---|---|")
    for model, corpus in product(options.models, options.corpora):
        training_texts = pq.read_table(corpus)["text"].to_pylist()
        test_texts = training_texts[::_TEST_INTERVAL]
        del training_texts[::_TEST_INTERVAL]
        with tempfile.TemporaryDirectory() as directory:
            training_path, out = Path(directory, "training.jsonl"), Path(directory, "out")
            training_path.write_text("\n".join(json.dumps({"text": text}) for text in training_texts))
            row_count = vocab_ray.vocab(model, training_path, out, weights=False, **settings)["rows"]
            before, after = count_tokens(model, test_texts), count_tokens(out, test_texts)
        word_count = sum(len(_WORD.findall(text)) for text in test_texts)
        cells = (
            Path(model).name,
            Path(corpus).stem,
            str(len(test_texts)),
            f"{row_count:,}",
            f"{1 - after / before:.1%}",
        )
        print(f"| {' | '.join(cells)} | {before / word_count:.2f} to {after / word_count:.2f} |", flush=True)


if __name__ == "__main__":
    main()
