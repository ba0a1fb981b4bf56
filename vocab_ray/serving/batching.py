"""Continuous batching: one engine, stepped on a dedicated thread, serves all concurrent requests."""

import asyncio
import queue
import threading
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from vocab_ray.generation.engines.interface import GenerationOutput, GenerationRequest
from vocab_ray.generation.engines.local import LocalEngine

# Each update crosses several processes, which costs more than a small model's token.
_UPDATE_INTERVAL_SECONDS = 0.1


@dataclass
class _Subscriber:
    loop: asyncio.AbstractEventLoop
    is_streamed: bool
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    latest_output: GenerationOutput = field(default_factory=lambda: GenerationOutput("", None))

    def publish_output(self, output: GenerationOutput) -> None:
        self.latest_output = output
        if output.finish or self.is_streamed:
            self.loop.call_soon_threadsafe(self.changed.set)


class Batcher:
    def __init__(self, load_engine: Callable[[], LocalEngine]) -> None:
        self._engine = load_engine()
        # A request id with a submission adds the request; with None, it aborts the request.
        self._command_queue: queue.SimpleQueue[tuple[str, tuple[GenerationRequest, _Subscriber] | None]] = (
            queue.SimpleQueue()
        )
        self._subscribers: dict[str, _Subscriber] = {}
        self._thread = threading.Thread(target=self._run_engine_loop, daemon=True)
        self._thread.start()

    def check_health(self) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("The engine has stopped.")

    async def stream_outputs(self, request: GenerationRequest, is_streamed: bool) -> AsyncIterator[GenerationOutput]:
        """Yield outputs up to the finished one. Closing the iterator aborts the request."""
        request_id, subscriber = uuid.uuid4().hex, _Subscriber(asyncio.get_running_loop(), is_streamed)
        self._command_queue.put((request_id, (request, subscriber)))
        try:
            while True:
                await subscriber.changed.wait()
                subscriber.changed.clear()
                yield (output := subscriber.latest_output)
                if output.finish:
                    return
                await asyncio.sleep(_UPDATE_INTERVAL_SECONDS)
        finally:
            self._command_queue.put((request_id, None))

    def _run_engine_loop(self) -> None:
        try:
            while True:
                while not self._subscribers or not self._command_queue.empty():
                    self._apply_command(*self._command_queue.get())
                for request_id, output in self._engine.step().items():
                    (self._subscribers.pop if output.finish else self._subscribers.__getitem__)(
                        request_id
                    ).publish_output(output)
        finally:
            for subscriber in self._subscribers.values():
                subscriber.publish_output(GenerationOutput("", "failed"))

    def _apply_command(self, request_id: str, submission: tuple[GenerationRequest, _Subscriber] | None) -> None:
        if submission:
            self._subscribers[request_id] = submission[1]
            self._engine.add(request_id, submission[0])
        elif self._subscribers.pop(request_id, None):
            self._engine.abort(request_id)
