"""The entry point: run one command, print its result or error, and set the exit status."""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

import orjson
from tqdm import tqdm

import vocab_ray
from vocab_ray.cli import formatting
from vocab_ray.cli.parser import build_parser
from vocab_ray.errors import VocabRayError, find_memory_error, get_first_line, is_debug_enabled


def _format_error(error: Exception) -> str | None:
    """Return the one-line message of an expected failure, or None if `error` is a bug."""
    if not isinstance(error, VocabRayError) and (memory_error := find_memory_error(error)):
        return f"Out of memory: {get_first_line(memory_error)}."
    return str(error) if isinstance(error, VocabRayError | OSError) else None


def run_cli(arguments: Sequence[str] | None = None) -> int:
    options = vars(build_parser().parse_args(arguments))
    command, as_json = options.pop("command"), options.pop("json")
    try:
        with redirect_stdout(sys.stderr):
            result = getattr(vocab_ray, command)(**options)
    except Exception as error:
        if (message := _format_error(error)) is None:
            raise
        if is_debug_enabled():
            traceback.print_exception(error)
        print(f"vocab-ray: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("vocab-ray: interrupted; run the same command again to continue.", file=sys.stderr)
        return 130
    print(orjson.dumps(result).decode() if as_json else getattr(formatting, f"format_{command}_result")(result))
    if result.get("acceptance", {}).get("verdict") == "failed":
        return 3
    return 0 if result.get("passed", True) else 1


def main() -> NoReturn:
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # clean up as for Ctrl-C, unless under nohup
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    logging.getLogger("DeepSpeed").disabled = True  # it logs on import
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # tokens come in any script
    tqdm.set_lock(threading.RLock())  # its default lock is a semaphore, which os._exit would leak
    exit_status = run_cli()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status)  # everything is closed; freeing large vocabularies one object at a time takes a second
