"""Count the new tokens that a read-only export generates in a running `llama-server`, after prompts that use them."""

import argparse
from pathlib import Path

import httpx2 as httpx

from vocab_ray.data.corpus import Corpus
from vocab_ray.vocabulary.edit import VocabularyEdit

SAMPLERS = {
    "greedy": {"temperature": 0},
    "default": {},
    "untruncated": {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True, help="the output directory of `adapt`")
    parser.add_argument("--url", required=True, help="a llama-server that has loaded its GGUF file")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    options = parser.parse_args()
    new_ids = set(VocabularyEdit.load(options.run / "model").ids)
    prompts = [text[:400] for text in Corpus.open(options.run / "stages" / "corpus").read_held_out()[:8]]
    with httpx.Client(base_url=options.url, timeout=600) as client:
        ids = client.post("/tokenize", json={"content": "\n".join(prompts)}).json()["tokens"]
        print(f"prompts: {sum(token_id in new_ids for token_id in ids):,} new tokens in {len(ids):,}")
        for name in options.samplers:
            request = {"prompt": prompts, "n_predict": 48, "ignore_eos": True, "return_tokens": True, "seed": 0}
            replies = client.post("/completion", json=request | SAMPLERS[name]).json()
            ids = [i for reply in replies for i in reply["tokens"]]
            print(f"{name}: {sum(token_id in new_ids for token_id in ids):,} new tokens in {len(ids):,}", flush=True)


if __name__ == "__main__":
    main()
