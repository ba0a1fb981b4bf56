"""API errors, request parsing and server-sent events. No error message quotes the request."""

from collections.abc import AsyncIterator
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from vocab_ray.settings import format_suggestion

MAX_BODY_BYTES = 8 * 2**20


class ApiError(Exception):
    def __init__(self, status_code: int, message: str, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(status_code, message, parameter, code)
        self.status_code, self.message, self.parameter, self.code = status_code, message, parameter, code

    def to_dict(self) -> dict[str, Any]:
        """Return the error in the format of the OpenAI API."""
        error_type = "server_error" if self.status_code >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": error_type, "param": self.parameter, "code": self.code}}

    def to_response(self) -> Response:
        headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status_code)
        return JSONResponse(self.to_dict(), self.status_code, headers)


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


async def read_body[Body: RequestBody](request: Request, body_class: type[Body]) -> Body:
    # Starlette's max_body_size is not used: it replaces the JSON error, which clients parse, with plain text.
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request is larger than the limit of {MAX_BODY_BYTES // 2**20} MB.")
    try:
        return body_class.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # A misspelled field is also reported as missing; prefer the error that has a suggestion.
        detail = min(error.errors(), key=lambda detail: detail["type"] == "missing")
        if not detail["loc"]:
            raise ApiError(400, "The body must be one JSON object, in UTF-8.") from None
        if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1:
            field_names = list(body_class.model_fields)
            raise ApiError(
                400, f"The only fields are {', '.join(field_names)}{format_suggestion(detail['loc'][0], field_names)}"
            ) from None
        parameter = str(detail["loc"][0])
        raise ApiError(400, f"{parameter}: {detail['msg'].removeprefix('Value error, ')}.", parameter) from None


async def send_events(events: AsyncIterator[dict[str, Any]]) -> Response:
    """Stream server-sent events. The first is awaited here, so that an early ApiError sets the HTTP status."""
    first_event = await anext(events)

    async def encode_events() -> AsyncIterator[bytes]:
        yield b"data: %b\n\n" % orjson.dumps(first_event)
        try:
            async for event in events:
                yield b"data: %b\n\n" % orjson.dumps(event)
        except ApiError as error:
            yield b"data: %b\n\n" % orjson.dumps(error.to_dict())
        yield b"data: [DONE]\n\n"

    return StreamingResponse(encode_events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})
