"""The ASGI application: the API routes, health check, metrics and web page."""

import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import jinja2
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Histogram, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from vocab_ray.serving.access import AccessPolicy
from vocab_ray.serving.completions import ChatHandler, CompletionsHandler
from vocab_ray.serving.http import ApiError
from vocab_ray.serving.judge import JudgeHandler
from vocab_ray.serving.model import ServedModel, select_model
from vocab_ray.serving.summarizer import SummarizeHandler

Handler = Callable[[Request], Awaitable[Response]]

_LATENCY_BUCKET_SECONDS = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'"
)


def _build_page_routes(
    models: Sequence[ServedModel], summarizer: SummarizeHandler, access_policy: AccessPolicy
) -> list[Route]:
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(
        models=models,
        task_name=summarizer.task_name,
        needs_query=summarizer.needs_query,
        needs_key=bool(access_policy.key_digest),
    )
    script = Path(__file__).with_name("page.js").read_bytes()
    return [
        Route("/", HTMLResponse(page, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY}), methods=["GET"]),
        Route("/page.js", Response(script, media_type="text/javascript"), methods=["GET"]),
    ]


def build_app(
    models: Sequence[ServedModel], role_handler: SummarizeHandler | JudgeHandler, access_policy: AccessPolicy
) -> Starlette:
    """The first of `models` is the default; a second is its base."""
    registry, start_timestamp = models[0].counters.registry, int(time.time())
    request_counter = Counter("vocab_ray_requests", "Requests answered", ["route", "status"], registry=registry)
    latency_histogram = Histogram(
        "vocab_ray_answer_seconds",
        "Time until an answer starts",
        ["route"],
        buckets=_LATENCY_BUCKET_SECONDS,
        registry=registry,
    )

    def create_protected_route(path: str, handler: Handler, method: str) -> Route:
        async def handle_request(request: Request) -> Response:
            start_time = time.perf_counter()
            try:
                access_policy.authorize_request(request)
                response = await handler(request)
            except ApiError as error:
                response = error.to_response()
            request_counter.labels(path, response.status_code).inc()
            latency_histogram.labels(path).observe(time.perf_counter() - start_time)
            return response

        return Route(path, handle_request, methods=[method])

    async def get_health(_: Request) -> Response:
        replica_count = min([await model.replicas.count_running() for model in models])
        return JSONResponse(
            {"status": "ok" if replica_count else "starting", "replicas": replica_count}, 200 if replica_count else 503
        )

    async def get_metrics(_: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def handle_http_exception(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return ApiError(error.status_code, f"{error.detail}.").to_response()

    def describe_model(model: ServedModel) -> dict[str, object]:
        entry = {"id": model.name, "object": "model", "created": start_timestamp, "owned_by": "vocab-ray"}
        return entry | {"max_model_len": model.prompt_encoder.context_length}

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(describe_model, models))})

    async def get_model(request: Request) -> Response:
        return JSONResponse(describe_model(select_model(models, request.path_params["name"])))

    routes = [
        create_protected_route(
            "/summarize" if isinstance(role_handler, SummarizeHandler) else "/judge", role_handler, "POST"
        ),
        create_protected_route("/v1/completions", CompletionsHandler(models), "POST"),
        create_protected_route("/v1/chat/completions", ChatHandler(models), "POST"),
        create_protected_route("/v1/models", list_models, "GET"),
        create_protected_route("/v1/models/{name:path}", get_model, "GET"),
        create_protected_route("/metrics", get_metrics, "GET"),
        Route("/health", get_health),
        *(
            _build_page_routes(models, role_handler, access_policy)
            if isinstance(role_handler, SummarizeHandler)
            else []
        ),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: handle_http_exception})
