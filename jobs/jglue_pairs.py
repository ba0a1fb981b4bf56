"""Turn one of JGLUE's files into a table of pairs for the `label` task."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from vocab_ray.data.pairs import Pair, write_pairs


def convert_record(record: dict) -> Iterator[Pair]:
    if "data" in record:  # JSQuAD, with each question's first answer
        for paragraph in (paragraph for article in record["data"] for paragraph in article["paragraphs"]):
            for question in paragraph["qas"]:
                yield {
                    "query": question["question"],
                    "source": paragraph["context"],
                    "summary": question["answers"][0]["text"],
                }
    elif "choice0" in record:  # JCommonsenseQA
        choices = [record[f"choice{number}"] for number in range(5)]
        yield {"query": record["question"], "source": " / ".join(choices), "summary": choices[record["label"]]}
    elif "sentence2" in record:  # JNLI and JSTS
        label = record["label"] if isinstance(record["label"], str) else f"{record['label']:.1f}"
        yield {"query": record["sentence2"], "source": record["sentence1"], "summary": label}
    else:  # MARC-ja
        yield {"query": "positive / negative", "source": record["sentence"], "summary": record["label"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("out", type=Path, help="a .parquet file")
    options = parser.parse_args()
    with options.file.open(encoding="utf-8-sig") as lines:
        write_pairs([pair for line in lines if line.strip() for pair in convert_record(json.loads(line))], options.out)


if __name__ == "__main__":
    main()
