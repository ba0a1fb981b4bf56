"""Turn a directory of documents and a directory of their summaries into one table of pairs."""

import argparse
from pathlib import Path

from vocab_ray.data.pairs import write_pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path)
    parser.add_argument("summaries", type=Path, help="its files are named as the documents, with or without _sum")
    parser.add_argument("out", type=Path, help="a .parquet file")
    options = parser.parse_args()
    sources, summaries = (
        {path.stem.removesuffix("_sum"): path.read_text(encoding="utf-8-sig") for path in directory.glob("*.txt")}
        for directory in (options.documents, options.summaries)
    )
    if unpaired := sources.keys() ^ summaries.keys():
        parser.error(f"{len(unpaired)} files have no counterpart, such as {min(unpaired)}")
    write_pairs(
        [{"id": name, "source": sources[name], "summary": summaries[name]} for name in sorted(sources)], options.out
    )


if __name__ == "__main__":
    main()
