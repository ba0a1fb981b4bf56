"""POST /summarize."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from vocab_ray.data.pairs import Pair, normalize_text
from vocab_ray.serving.http import ApiError, RequestBody, read_body, send_events
from vocab_ray.serving.model import ServedModel, select_model
from vocab_ray.summarization.chunking import SummaryJob
from vocab_ray.summarization.demonstrations import DemonstrationIndex
from vocab_ray.summarization.prompts import PromptBuilder, PromptTooLongError
from vocab_ray.summarization.task import Task
from vocab_ray.vocabulary.edit import VocabularyEdit


def _validate_not_empty(text: str) -> str:
    if not (text := normalize_text(text)):
        raise ValueError("it is empty")
    return text


NonEmptyText = Annotated[str, AfterValidator(_validate_not_empty)]


class SummarizeRequest(RequestBody):
    text: NonEmptyText
    query: NonEmptyText | None = None
    stream: bool = False
    model: str | None = None


class SummarizeHandler:
    def __init__(
        self,
        models: Sequence[ServedModel],
        task_name: str,
        task: Task,
        max_characters: int | None,
        demonstrations: DemonstrationIndex | None,
    ) -> None:
        self._models, self.task_name = models, task_name
        self._summarizers = {
            model.name: _Summarizer(model, PromptBuilder(task, [model.prompt_encoder], max_characters), demonstrations)
            for model in models
        }
        self.needs_query = "query" in task.columns

    async def __call__(self, http_request: HttpRequest) -> Response:
        body = await read_body(http_request, SummarizeRequest)
        if self.needs_query != bool(body.query):
            raise ApiError(400, f"query: this task {'needs one' if self.needs_query else 'takes none'}.", "query")
        return await self._summarizers[select_model(self._models, body.model).name].summarize_document(body)


class _Summarizer:
    def __init__(
        self, model: ServedModel, prompt_builder: PromptBuilder, demonstrations: DemonstrationIndex | None
    ) -> None:
        self._model, self._prompt_builder, self._demonstrations = model, prompt_builder, demonstrations
        edit = VocabularyEdit.load_or_empty(model.prompt_encoder.tokenizer)
        self._tokens_saved_by_id = {row.id: len(row.pieces) - 1 for row in edit.rows}

    async def summarize_document(self, body: SummarizeRequest) -> Response:
        pair = {"source": body.text} | ({"query": body.query} if body.query else {})
        try:
            job, counts = await run_in_threadpool(self._create_job, pair)
            while not (job.final_prompt or job.output):
                await self._complete_round(job)
        except PromptTooLongError as error:
            raise ApiError(413, str(error)) from None
        if body.stream:
            return await send_events(self._stream_events(job, counts))
        if not job.output:
            await self._complete_round(job)
        return JSONResponse(_build_response(job, counts))

    def _create_job(self, pair: Pair) -> tuple[SummaryJob, dict[str, int]]:
        prompt_encoder = self._model.prompt_encoder
        demonstration = self._demonstrations.find_nearest([pair])[0] if self._demonstrations else None
        job = SummaryJob(self._prompt_builder, pair, demonstration, prompt_encoder.is_chat)
        ids = prompt_encoder.tokenizer.encode([pair["source"]])[0]
        saved_count = sum(self._tokens_saved_by_id.get(token_id, 0) for token_id in ids)
        return job, {"document_tokens": len(ids), "tokens_saved": saved_count, "chunks": job.chunk_count}

    async def _complete_round(self, job: SummaryJob) -> None:
        await run_in_threadpool(job.advance, await self._model.generate_outputs(job.requests))

    async def _stream_events(self, job: SummaryJob, counts: dict[str, int]) -> AsyncIterator[dict[str, Any]]:
        """Stream the last round. The `delta`s concatenate to the summary, without leading or trailing whitespace."""
        if not job.output:
            text, sent_length = "", 0
            async for update in self._model.stream_updates(job.requests[0]):
                text += update.new_text
                yield {"delta": text.strip()[sent_length:]}
                sent_length = len(text.strip())
            job.advance([update.output])
        yield _build_response(job, counts)


def _build_response(job: SummaryJob, counts: dict[str, int]) -> dict[str, Any]:
    assert job.output
    return {
        "summary": job.output.text.strip(),
        "finish": job.output.finish,
        "summary_tokens": job.output.tokens,
        "prompt_tokens": job.output.prompt_tokens,
    } | counts
