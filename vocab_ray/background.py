"""One helper process, so that MLflow and matplotlib load on another core while this process imports torch.

A thread would hold the GIL while it imports, and `multiprocessing` would import the user's script again.
"""

import _thread
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from vocab_ray.errors import VocabRayError, get_first_line
from vocab_ray.gc_tuning import raise_gc_threshold

_dispatcher = ThreadPoolExecutor(1)
_process: subprocess.Popen[bytes] | None = None


def _reset_after_fork() -> None:
    """Give a forked child its own helper: it inherits neither the dispatcher's thread nor the right to the pipes."""
    global _dispatcher, _process
    _dispatcher, _process = ThreadPoolExecutor(1), None


os.register_at_fork(after_in_child=_reset_after_fork)


def submit_background_call[Result](function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Call a module-level `function` in the helper process, after all earlier calls. Failures become VocabRayError."""
    return _dispatcher.submit(_call_helper, pickle.dumps((dict(os.environ), function, arguments)))


def _call_helper(request: bytes) -> Any:
    global _process
    if _process is None or _process.poll() is not None:
        _process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            cwd="/",  # the caller's working directory may be deleted while the helper lives
            start_new_session=True,  # after Ctrl-C it must still record the run's status
        )
    assert _process.stdin
    assert _process.stdout
    try:
        pickle.dump(request, _process.stdin)
        _process.stdin.flush()
        result, error_message = pickle.load(_process.stdout)
    except (OSError, EOFError):
        raise VocabRayError(f"The helper process exited with status {_process.wait()}.") from None
    if error_message:
        raise VocabRayError(error_message)
    return result


def _serve_requests() -> None:
    responses, requests = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[bytes]()
    os.dup2(2, 1)  # what a library prints must not corrupt the responses

    def read_requests() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        _thread.interrupt_main()  # the parent has exited
        requests.put(b"")

    threading.Thread(target=read_requests, daemon=True).start()
    while request := requests.get():
        try:
            environment, function, arguments = pickle.loads(request)
            os.environ.clear()
            os.environ.update(environment)
            response = pickle.dumps((function(*arguments), None))
        except Exception as error:
            response = pickle.dumps((None, get_first_line(error)))
        responses.write(response)
        responses.flush()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt), raise_gc_threshold():
        _serve_requests()
    os._exit(0)
