"""Time and peak memory of `vocab` and `audit`, beside the paper's first step: training a 256,000-entry BPE.

Every figure is a whole process, from start to exit. Corpora are Parquet files with a `text` column.
"""

import argparse
import statistics
import string
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measuring import measure

BASELINE = """
import sys
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
batches = (b["text"].to_pylist() for path in sys.argv[1:] for b in pq.ParquetFile(path).iter_batches(256))
tokenizer.train_from_iterator(batches, trainers.BpeTrainer(vocab_size=256_000, show_progress=False))
"""
PYTHON_CALL = "import sys, vocab_ray; vocab_ray.vocab(sys.argv[1], sys.argv[4:], sys.argv[2], method=sys.argv[3])"


def enlarge_corpus(corpora: Sequence[str], copy_count: int, directory: Path) -> list[str]:
    """Write `copy_count` copies. Each enciphers a quarter of its documents with its own key, to add new words."""
    letters, path = string.ascii_lowercase, directory / "enlarged.parquet"
    with pq.ParquetWriter(path, pa.schema({"text": pa.string()}), compression="lz4") as writer:
        for copy in range(copy_count):
            cipher = bytes.maketrans(letters.encode(), (letters[copy % 26 :] + letters[: copy % 26]).encode())
            for batch in (batch for corpus in corpora for batch in pq.ParquetFile(corpus).iter_batches(512)):
                texts = [text.encode() for text in batch["text"].to_pylist()]
                copies = [b"%d %s" % (copy, t if i % 4 else t.translate(cipher)) for i, t in enumerate(texts)]
                writer.write_table(pa.table({"text": pa.array(copies).cast(pa.string())}))
    return [str(path)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--corpora", nargs="+", required=True)
    parser.add_argument("--times", type=int, default=1, help="enlarge the corpus this many times")
    parser.add_argument("--repeats", type=int, default=3, help="rounds; the median is shown")
    parser.add_argument("--only", nargs="+", help="rows whose names start with these")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        corpora = (
            options.corpora
            if options.times == 1
            else enlarge_corpus(options.corpora, options.times, Path(scratch_directory))
        )
        inputs, out = ["--model", options.model, "--corpus", *corpora], f"{scratch_directory}/out"
        commands = {"baseline": ["-c", BASELINE, *corpora], "audit": ["-m", "vocab_ray", "audit", *inputs]}
        for method in ("words", "phrases"):
            commands[f"CLI {method}"] = ["-m", "vocab_ray", "vocab", *inputs, "--out", out, "--method", method]
            commands[f"Python {method}"] = ["-c", PYTHON_CALL, options.model, out, method, *corpora]
        names = [name for name in commands if name.startswith(tuple(options.only or [""]))]
        rounds = [{name: measure(commands[name]) for name in names} for _ in range(options.repeats)]
    print("| Command | Seconds | Times the baseline's speed | Peak GB |\n|---|---|---|---|")
    seconds = {name: statistics.median(results[name][0] for results in rounds) for name in names}
    for name in names:
        speed = f"{seconds['baseline'] / seconds[name]:.1f}" if "baseline" in names else ""
        print(f"| {name} | {seconds[name]:.1f} | {speed} | {max(results[name][1] for results in rounds):.2f} |")


if __name__ == "__main__":
    main()
