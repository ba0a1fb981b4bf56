"""POST /judge."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from vocab_ray.data.pairs import normalize_text
from vocab_ray.serving.http import ApiError, RequestBody, read_body
from vocab_ray.serving.model import ServedModel
from vocab_ray.serving.summarizer import NonEmptyText
from vocab_ray.summarization.judging import JUDGED_CRITERIA, build_judge_request, parse_rating


class JudgeRequest(RequestBody):
    text: NonEmptyText
    summary: str
    query: NonEmptyText | None = None


class JudgeHandler:
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    async def __call__(self, http_request: HttpRequest) -> Response:
        body, prompt_encoder = await read_body(http_request, JudgeRequest), self._model.prompt_encoder
        pair = {"source": body.text, "prediction": normalize_text(body.summary), "query": body.query}
        requests = [
            build_judge_request(pair, criterion, self._model.escape_text, prompt_encoder.is_chat)
            for criterion in JUDGED_CRITERIA
        ]
        if not await run_in_threadpool(
            lambda: all(prompt_encoder.fits_context(request.prompt, 1) for request in requests)
        ):
            raise ApiError(
                413,
                f"The document and summary are too long for the context of {prompt_encoder.context_length:,} tokens.",
            )
        outputs = await self._model.generate_outputs(requests)
        return JSONResponse(dict(zip(JUDGED_CRITERIA, map(parse_rating, outputs), strict=True)))
