"""Compare the CPU time of `TransformersBackend` and of transformers' continuous batching on the same prompts."""

import argparse
import time
from collections import defaultdict
from random import Random
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.transformers_backend import TransformersBackend
from vocab_ray.model.loading import load_model
from vocab_ray.storage.model_files import find_model

TokenIds = dict[str, list[int]]
_PAGE_SIZE = 32


def generate_with_backend(model: Any, prompts: TokenIds, new_tokens: int) -> TokenIds:
    backend, outputs = TransformersBackend(model, model.config.vocab_size), defaultdict(list)
    for key, ids in prompts.items():
        backend.add(key, ids, [], SamplingOptions())
    while sum(map(len, outputs.values())) < new_tokens * len(prompts):
        for key, ids in backend.step().items():
            outputs[key] += ids
            if len(outputs[key]) == new_tokens:
                backend.remove(key)
    return outputs


def generate_with_transformers(model: Any, prompts: TokenIds, new_tokens: int) -> TokenIds:
    block_count = 2 * sum((len(ids) + new_tokens) // _PAGE_SIZE + 1 for ids in prompts.values())
    manager = model.init_continuous_batching(
        GenerationConfig(do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=_PAGE_SIZE, num_blocks=block_count, max_batch_tokens=1024),
    )
    for key, ids in prompts.items():
        manager.add_request(ids, key, new_tokens)
    manager.start()
    results = [manager.get_result() for _ in prompts]
    manager.stop()
    return {result.request_id: result.generated_tokens for result in results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=128, help="mean length of a prompt")
    parser.add_argument("--new-tokens", type=int, default=32)
    options = parser.parse_args()
    directory, rng = find_model(options.model, with_weights=True).directory, Random(0)
    lengths = [round(options.prompt_tokens * rng.uniform(0.5, 1.5)) for _ in range(options.prompts)]
    prompts = {str(index): rng.choices(range(300, 10_000), k=length) for index, length in enumerate(lengths)}
    outputs = []
    for generate in generate_with_backend, generate_with_transformers:
        model = load_model(directory).float()
        start = time.process_time()
        outputs.append(generate(model, prompts, options.new_tokens))
        print(f"{generate.__name__}: {time.process_time() - start:.1f} CPU seconds", flush=True)
    print(f"Identical outputs: {sum(outputs[0][key] == outputs[1][key] for key in prompts)} of {len(prompts)}")


if __name__ == "__main__":
    main()
