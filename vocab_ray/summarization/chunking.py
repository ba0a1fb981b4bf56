"""Summarizing a document that exceeds the context: summarize its chunks, then summarize their joined summaries."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from vocab_ray.data.pairs import Pair
from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest
from vocab_ray.storage.records import (
    map_records,
    spool_records,
)
from vocab_ray.summarization.prompts import PromptBuilder, PromptContent, PromptTooLongError

# In order of preference: paragraph, line, sentence, word.
_BOUNDARIES = [re.compile(pattern) for pattern in (r"\n\s*\n", r"\n", r"[.!?]\s|[。！？]", r"\s")]
_BOUNDARY_SEARCH_FRACTION = 0.1
_MIN_CHUNK_CHARACTERS = 16


def split_evenly(text: str, chunk_count: int) -> list[str]:
    """Split `text` into `chunk_count` consecutive chunks of similar length, at the best boundary near each offset."""
    search_length = int(_BOUNDARY_SEARCH_FRACTION * len(text) / chunk_count)
    offsets = [0]
    for index in range(1, chunk_count):
        target = len(text) * index // chunk_count
        matches = (list(boundary.finditer(text, target - search_length, target)) for boundary in _BOUNDARIES)
        offsets.append(next((candidates[-1].end() for candidates in matches if candidates), target))
    return [text[start:end] for start, end in pairwise([*offsets, len(text)])]


def split_source(prompt_builder: PromptBuilder, pair: Pair) -> list[str]:
    """Split the source into chunks that concatenate to it and that each fit every model of `prompt_builder`."""
    if prompt_builder.fits_context(pair):
        return [pair["source"]]
    # A chunk can be longer than the mean by the boundary search length.
    chunk_count = max(prompt_builder.estimate_chunk_count(pair, 1 - _BOUNDARY_SEARCH_FRACTION), 2)
    if len(pair["source"]) < chunk_count * _MIN_CHUNK_CHARACTERS:
        raise prompt_builder.make_no_capacity_error()
    chunks = split_evenly(pair["source"], chunk_count)
    return [part for chunk in chunks for part in split_source(prompt_builder, pair | {"source": chunk})]


class SummaryJob:
    """The generation rounds for one document. Complete `requests` and call `advance` until `output` is set.

    Attributes:
        chunk_count: Number of chunks in the first round; 1 if the document fits the context.
        final_prompt: The prompt whose output is the summary, or None until the last round.
        output: The summary, with the tokens and seconds of all rounds.
    """

    def __init__(self, prompt_builder: PromptBuilder, pair: Pair, demonstration: Pair | None, is_chat: bool) -> None:
        self._prompt_builder, self._is_chat = prompt_builder, is_chat
        self._pair, self._demonstration = pair, demonstration
        self._outputs: list[GenerationOutput] = []
        self.final_prompt: PromptContent | None = None
        self.output: GenerationOutput | None = None
        self.requests = self._build_requests(pair)
        self.chunk_count = len(self.requests)

    def get_state(self) -> dict[str, Any]:
        """Return what `from_state` needs besides the prompt builder, which all jobs share."""
        return {name: value for name, value in vars(self).items() if value is not self._prompt_builder}

    @classmethod
    def from_state(cls, prompt_builder: PromptBuilder, state: dict[str, Any]) -> "SummaryJob":
        job = cls.__new__(cls)
        vars(job).update(state, _prompt_builder=prompt_builder)
        return job

    def _build_requests(self, pair: Pair) -> list[GenerationRequest]:
        prompt_builder = self._prompt_builder
        if prompt_builder.fits_context(pair):
            self.final_prompt = prompt_builder.fit_demonstration(pair, self._demonstration)
            return [prompt_builder.build_request(self.final_prompt, self._is_chat)]
        if not prompt_builder.task.is_summarization:
            raise PromptTooLongError(
                f"The document and its answer must fit in the context of {prompt_builder.context_length:,} tokens, "
                "because this task's answers cannot be combined from chunks."
            )
        requests = []
        for chunk in filter(str.strip, split_source(prompt_builder, pair)):
            request = prompt_builder.build_request(PromptContent(pair | {"source": chunk.strip()}), self._is_chat)
            # Each round at least halves the text, so the rounds terminate.
            max_characters = min(prompt_builder.max_characters, max(len(chunk) // 2 - 1, 1))
            requests.append(replace(request, max_characters=max_characters))
        return requests

    def advance(self, outputs: Sequence[GenerationOutput]) -> None:
        """Take the outputs of `requests`, and set either the next round's `requests` or `output`."""
        self._outputs += outputs
        # A transient failure comes first, since it makes the command ask for a retry.
        missing = [output for output in outputs if not output.is_result]
        missing.sort(key=lambda output: output.finish != "failed")
        combined = "\n".join(filter(None, (output.text.strip() for output in outputs)))
        if not (missing or self.final_prompt) and combined:
            self.requests = self._build_requests(self._pair | {"source": combined})
            return
        self.requests = []
        self.output = replace(
            (missing or outputs)[0],
            tokens=_sum_counts([output.tokens for output in self._outputs]),
            prompt_tokens=_sum_counts([output.prompt_tokens for output in self._outputs]),
            seconds=sum(output.seconds for output in self._outputs),
        )


def _sum_counts(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def spool_jobs(prompt_builder: PromptBuilder, jobs: Iterable[SummaryJob]) -> Sequence[SummaryJob]:
    return map_records(partial(SummaryJob.from_state, prompt_builder), spool_records(map(SummaryJob.get_state, jobs)))


def complete_jobs(
    prompt_builder: PromptBuilder,
    jobs: Sequence[SummaryJob],
    generate: Callable[[Iterable[GenerationRequest]], Iterable[GenerationOutput]],
) -> Sequence[SummaryJob]:
    """Return the completed `jobs`, with one call of `generate` for each round of all documents."""
    while any(job.output is None for job in jobs):
        outputs = iter(generate(request for job in jobs for request in job.requests))
        jobs = spool_jobs(prompt_builder, _advance_jobs(jobs, outputs))
    return jobs


def _advance_jobs(jobs: Iterable[SummaryJob], outputs: Iterator[GenerationOutput]) -> Iterator[SummaryJob]:
    for job in jobs:
        if job.output is None:
            job.advance([next(outputs) for _ in job.requests])
        yield job
