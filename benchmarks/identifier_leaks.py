"""Patients with an identifier, or part of one, in a new token, for generated notes without an id column.

Corpora are Parquet files with a `text` column, and supply the bodies of the notes.
"""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import vocab_ray
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.patient_notes import STYLES, find_leaks, generate_notes

_BODY_CHARACTERS = 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=[s for s in STYLES if "japanese" not in s])
    parser.add_argument("--methods", nargs="+", default=["words", "phrases", "paper"])
    parser.add_argument("--patients", type=int, default=60)
    parser.add_argument("--notes", type=int, nargs="+", default=[8, 120], help="notes per patient")
    options = parser.parse_args()
    base = ModelTokenizer.from_file(find_model(options.model, with_weights=False))
    texts = pq.read_table(options.corpus)["text"].to_pylist()
    starts = range(0, 20 * _BODY_CHARACTERS, _BODY_CHARACTERS)
    bodies = [text[start : start + _BODY_CHARACTERS] for start in starts for text in texts if len(text) > start]
    print("| Style | Notes per patient | Method | Rows | Leaking tokens | Patients | Longest |\n" + "|---" * 7 + "|")
    for style, note_count, method in product(options.styles, options.notes, options.methods):
        notes = generate_notes(bodies, style, options.patients, note_count)
        with tempfile.TemporaryDirectory() as directory:
            corpus, output_directory = Path(directory, "notes.parquet"), Path(directory, "out")
            pq.write_table(pa.table({"text": [note.text for note in notes]}), corpus)
            vocab_ray.vocab(options.model, corpus, output_directory, method=method, weights=False)
            rows = VocabularyEdit.load(output_directory).rows
        leaks = find_leaks((base.token_to_bytes(row.token).decode(errors="ignore") for row in rows), notes)
        patients = {note.patient_index for note in notes if any(token in note.text for token in leaks)}
        longest = sorted(leaks, key=len, reverse=True)[:5]
        cells = (style, note_count, method, len(rows), len(leaks), len(patients), longest)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
