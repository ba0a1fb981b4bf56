"""`serve`: a model behind HTTP."""

import os
import socket
import threading
from contextlib import suppress
from typing import Unpack
from unittest import mock

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import ServeKeywords
from vocab_ray.errors import VocabRayError
from vocab_ray.pipeline.serve import Service
from vocab_ray.pipeline.settings import ServeOptions
from vocab_ray.progress import log_progress
from vocab_ray.results import ServeResult
from vocab_ray.settings import StrPath, parse_options

# Nothing reads a local Ray's metrics and events, and collecting them takes CPU time from the model.
_LOCAL_RAY_ENVIRONMENT = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}


def serve(model: StrPath, **options: Unpack[ServeKeywords]) -> ServeResult:
    """Serve OpenAI's API and a summarizer or a judge over HTTP, and block until interrupted.

    Args:
        model: A hub name or a directory.
        **options: See `vocab-ray serve --help`, or docs/options.md.

    Returns:
        The URL that was served.

    Raises:
        VocabRayError: An option or input is invalid, the port is in use, or the server does not start.
    """
    settings = parse_options(ServeOptions, options)
    service = Service.from_options(model, settings)
    host, port = settings.server.host, settings.server.port
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    with open_executor(settings.cluster) as executor:
        if not executor.cluster.is_external:
            _validate_port_available(host, port)
        with mock.patch.dict(os.environ, _LOCAL_RAY_ENVIRONMENT):
            executor.cluster.connect()
        from vocab_ray.cluster.serve import deploy_application

        log_progress("Loading the model")
        with deploy_application(service.build_application(executor), settings.server.role, host, port):
            names = " and ".join(generator.name for generator in service.generators.values())
            log_progress(f"Serving {names} at {url}; Ctrl-C stops it")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()
    return {"url": url}


def _validate_port_available(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise VocabRayError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from None
