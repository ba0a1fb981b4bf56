"""HTTP transport to an OpenAI-compatible endpoint: credentials, redirects and retries.

The `openai` client is not used, because it sends headers from `OPENAI_*` variables to any `base_url`. A response body
can quote the prompt, so errors report only the status code.
"""

import os
import threading
from contextlib import suppress
from typing import Any

import httpx2

from vocab_ray.errors import VocabRayError
from vocab_ray.generation.settings import EngineSettings

# Statuses that apply to every request, so that sending more is pointless.
_FATAL_STATUS_ADVICE = {
    401: "set {variable} to its API key",
    402: "add credit to the account, and run again",
    404: "check the address and --model",
    429: "its rate limit outlasted every retry; lower --batch-size or check the quota, and run again",
}
_RETRY_DELAYS_SECONDS = (0.5, 1, 2)
_RATE_LIMIT_DELAYS_SECONDS = (1, 2, 4, 8, 16, 32, 60)  # in total, two per-minute quota windows
_MAX_RETRY_AFTER_SECONDS = 120
_TIMEOUT = httpx2.Timeout(600, connect=10)


def is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _read_api_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise VocabRayError(f"The API key in {variable} has a control or non-ASCII character; set it to the key alone.")
    return key


def _parse_retry_after(response: httpx2.Response) -> float | None:
    for header, unit_seconds in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if (seconds := float(response.headers[header]) * unit_seconds) >= 0:
                return min(seconds, _MAX_RETRY_AFTER_SECONDS)
    return None


class EndpointClient:
    def __init__(self, settings: EngineSettings) -> None:
        self._key_variable = settings.api_key_variable
        key = _read_api_key(self._key_variable)
        try:
            self._http = httpx2.Client(
                base_url=str(settings.endpoint),
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=_TIMEOUT,
                follow_redirects=False,
            )
        except httpx2.InvalidURL:
            raise VocabRayError("--endpoint is not a valid URL.") from None
        self._name = f"The endpoint at {self._http.base_url.host}"
        self._closed = threading.Event()

    def post(self, path: str, body: dict[str, Any]) -> httpx2.Response:
        """Return the last response after retries. Raise VocabRayError for a failure that affects every request."""
        response = self._post_with_retries(path, body)
        if response is None:
            raise VocabRayError(f"{self._name} does not answer.")
        status = response.status_code
        if 300 <= status < 400:
            raise VocabRayError(
                f"{self._name} answered {status}, a redirect. Documents go only to --endpoint; give the final URL."
            )
        if advice := _FATAL_STATUS_ADVICE.get(status):
            raise VocabRayError(f"{self._name} answered {status}; {advice.format(variable=self._key_variable)}.")
        return response

    def _post_with_retries(self, path: str, body: dict[str, Any]) -> httpx2.Response | None:
        error_delays, rate_limit_delays = iter(_RETRY_DELAYS_SECONDS), iter(_RATE_LIMIT_DELAYS_SECONDS)
        while True:
            try:
                response = self._http.post(path, json=body)
            except httpx2.RequestError:
                response = None
            if response is not None and not is_transient(response.status_code):
                return response
            is_rate_limited = response is not None and response.status_code == 429
            if (delay := next(rate_limit_delays if is_rate_limited else error_delays, None)) is None:
                return response
            retry_after = None if response is None else _parse_retry_after(response)
            if self._closed.wait(delay if retry_after is None else retry_after):
                return response

    def close(self) -> None:
        self._closed.set()
        self._http.close()
