"""The documents per second that `audit` forecasts, beside those measured in the transformers engine on a CPU.

The base and its export read the same held-out documents and generate the same number of tokens, in alternation.
"""

import argparse
import time
from pathlib import Path

import torch

from vocab_ray.data.corpus import Corpus
from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.transformers_backend import TransformersBackend
from vocab_ray.model.loading import load_config, load_hf_tokenizer, load_model_on_device, select_default_precision
from vocab_ray.pipeline.serving_cost import ServingCostModel
from vocab_ray.storage.model_files import find_model


def time_batch(backend: TransformersBackend, prompts: list[list[int]], output_tokens: int) -> float:
    start, counts = time.perf_counter(), dict.fromkeys(map(str, range(len(prompts))), 0)
    for key, prompt in zip(counts, prompts, strict=True):
        backend.add(key, prompt, [], SamplingOptions())
    while min(counts.values()) < output_tokens:
        for key in backend.step():
            counts[key] += 1
            if counts[key] == output_tokens:
                backend.remove(key)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", required=True)
    parser.add_argument("--run", type=Path, required=True, help="an output directory of `adapt`")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--batches", type=int, default=1)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--join", type=int, default=1, help="documents to concatenate into each prompt")
    parser.add_argument("--cpu-time", action="store_true", help="use one thread's CPU time, on a loaded machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
        time.perf_counter = time.process_time
    held_out, count = (
        Corpus.open(options.run / "stages" / "corpus").read_held_out(),
        options.batch_size * options.batches,
    )
    texts = ["\n\n".join(held_out[index * options.join :][: options.join]) for index in range(count)]
    directories = [find_model(options.base, with_weights=True).directory, options.run / "model"]
    prompts = [load_hf_tokenizer(directory).encode(texts) for directory in directories]
    lengths = [list(map(len, model_prompts)) for model_prompts in prompts]
    config = load_config(directories[0], options.base)
    precision = select_default_precision(config, "cpu")
    costs = ServingCostModel(config, "cpu", precision, options.batch_size, sum(lengths[0]) / count)

    models = [load_model_on_device(directory, "cpu", precision) for directory in directories]
    backends, seconds = [TransformersBackend(model, model.config.vocab_size) for model in models], [0.0, 0.0]
    for start in range(0, count, options.batch_size):
        for index, backend in enumerate(backends):
            seconds[index] += time_batch(
                backend, prompts[index][start : start + options.batch_size], options.output_tokens
            )
    print("| Model | Prompt tokens | Forecast | Measured | Error |\n|---|---|---|---|---|")
    for name, model, model_lengths, duration in zip(("base", "adapted"), models, lengths, seconds, strict=True):
        speed = costs.forecast_speed(model_lengths, options.output_tokens, model.config.vocab_size - config.vocab_size)
        forecast, measured = speed["documents_per_second"], count / duration
        error = forecast / measured - 1
        print(f"| {name} | {speed['prompt_tokens']:,.0f} | {forecast:.3f} | {measured:.3f} | {error:+.1%} |")


if __name__ == "__main__":
    main()
