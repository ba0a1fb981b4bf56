"""The stage in which the base model answers prompts about the corpus, for distillation to train on."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vocab_ray.data.corpus import Corpus
from vocab_ray.errors import VocabRayError
from vocab_ray.generation.decoding import DecodingRequest, Reply, decode_requests, decode_with_backend
from vocab_ray.generation.engines.vllm_backend import VllmBackend, get_vllm_device
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.model.sampling import encode_prompts
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.progress import log_progress
from vocab_ray.storage.files import write_json
from vocab_ray.storage.stage_cache import RESULT_FILE
from vocab_ray.train.sampling import compute_pool_tokens
from vocab_ray.train.tasks import TaskExample, build_task_prompt, get_available_length, sample_passages
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_PASSAGE_FRACTIONS = (0.15, 0.7)  # the range of a passage's length, as a fraction of the available length
_ANSWER_LENGTH_FRACTION, _MAX_ANSWER_TOKENS = 3 / 16, 192
_TEMPERATURE = 0.7
_MIN_VLLM_TOKENS = 100_000  # fewer take less time than vLLM's start
_VLLM_CAPACITY = 256


@dataclass(frozen=True, kw_only=True)
class AnswerStage(ModelStage):
    """Its result is a list of `TaskExample`. No vocabulary enters, so all trials of a sweep share it."""

    corpus: Corpus
    token_count: int  # of the prompts and answers together
    sequence_length: int
    bytes_per_token: float
    seed: int

    def format_progress(self) -> str:
        return "Generating the base model's answers to train on"

    def run(self, output_directory: Path) -> None:
        tokenizer = load_tokenizer(self.base.files)
        answer_length = min(int(_ANSWER_LENGTH_FRACTION * self.sequence_length), _MAX_ANSWER_TOKENS)
        prompts, examples = self._build_prompts(tokenizer, answer_length), []
        with self._open_decoder(PromptEncoder(tokenizer.files, chat=tokenizer.is_chat)) as decode:
            for part, temperature in ((prompts[::2], 0.0), (prompts[1::2], _TEMPERATURE)):
                requests = [DecodingRequest(ids, max_tokens=answer_length) for _, ids in part]
                replies = zip(part, decode(requests, temperature=temperature, seed=self.seed), strict=True)
                examples += [TaskExample(text, reply.text, reply.has_ended) for (text, _), reply in replies]
        write_json(output_directory / RESULT_FILE, examples)

    @contextmanager
    def _open_decoder(self, encoder: PromptEncoder) -> Iterator[Callable[..., list[Reply]]]:
        base, backend = self.base, None
        if self.token_count >= _MIN_VLLM_TOKENS and get_vllm_device() == base.device:
            directory = base.files.download(weights="safetensors").directory
            try:
                backend = VllmBackend(
                    directory, self.sequence_length, base.precision, _VLLM_CAPACITY, base.gpu_count, None
                )
            except VocabRayError as error:  # such as an architecture that vLLM lacks
                log_progress(f"Generating with transformers. {error}")
        if backend:
            with closing(backend):
                yield partial(decode_with_backend, backend, encoder, capacity=_VLLM_CAPACITY)
        else:
            yield partial(decode_requests, base.load_model(), encoder)

    def _build_prompts(self, tokenizer: ModelTokenizer, answer_length: int) -> list[tuple[str, list[int]]]:
        """Return the text and ids of prompts that leave room for an answer, shortest first to minimize padding."""
        rng, prompts, remaining = np.random.default_rng(self.seed), [], self.token_count
        pool_bytes = int(compute_pool_tokens(max(self.token_count, self.sequence_length)) * self.bytes_per_token)
        available_bytes = get_available_length(tokenizer, self.sequence_length) * self.bytes_per_token
        for passage in sample_passages(self.corpus, pool_bytes, available_bytes * np.array(_PASSAGE_FRACTIONS), rng):
            if remaining <= 0:
                break
            (ids,) = encode_prompts(tokenizer, [text := build_task_prompt(passage, rng, is_chat=tokenizer.is_chat)])
            remaining -= len(ids) + answer_length
            if len(ids) + answer_length <= self.sequence_length:
                prompts.append((text, ids))
        return sorted(prompts, key=lambda prompt: len(prompt[1]))
