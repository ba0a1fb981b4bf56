"""How many token ids of held-out documents differ in llama.cpp, as `publish --gguf` measures it. Needs no weights."""

import argparse
from itertools import product
from pathlib import Path

import vocab_ray
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.data.sources import find_sources
from vocab_ray.model.loading import load_config, load_hf_tokenizer
from vocab_ray.pipeline.stages.corpus import read_corpus
from vocab_ray.publishing.llama_cpp import measure_agreement, select_pre_tokenizer
from vocab_ray.storage.model_files import find_model
from vocab_ray.storage.temporary import create_temporary_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--corpora", nargs="+", required=True)
    parser.add_argument("--methods", nargs="+", default=["words", "phrases"])
    parser.add_argument("--min-documents", type=int, default=5)
    arguments = parser.parse_args()

    for model, corpus, method in product(arguments.models, arguments.corpora, arguments.methods):
        with create_temporary_directory() as directory, create_temporary_directory() as corpus_directory:
            options = {"method": method, "weights": False, "min_documents": arguments.min_documents}
            result = vocab_ray.vocab(model, corpus, directory, **options)
            documents = read_corpus(
                find_sources(corpus, CorpusSettings()), CorpusSettings(), corpus_directory
            ).read_held_out()
            config, tokenizer = (
                load_config(find_model(model, with_weights=False).directory, model),
                load_hf_tokenizer(directory),
            )
            agreement = measure_agreement(config, tokenizer, select_pre_tokenizer(config, tokenizer), documents)
        print(Path(model).name, Path(corpus).stem, method, f"{result['rows']:,} rows", agreement, flush=True)


if __name__ == "__main__":
    main()
