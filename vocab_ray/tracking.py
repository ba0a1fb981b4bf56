"""Recording a run's settings, curves and report in MLflow, and registering models. No document is sent.

Without a tracking URI, the functions that call MLflow run in the helper process, and this one never imports it.
"""

import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from vocab_ray.background import submit_background_call
from vocab_ray.errors import VocabRayError, get_first_line
from vocab_ray.progress import log_progress
from vocab_ray.storage import remote
from vocab_ray.storage.files import compute_fingerprint, write_file_atomically
from vocab_ray.storage.temporary import create_temporary_directory

_EXPERIMENT, _EXPERIMENT_VARIABLE = "vocab-ray", "MLFLOW_EXPERIMENT_NAME"
_KEY_TAG, _PARENT_TAG = "vocab_ray.inputs", "mlflow.parentRunId"


def resolve_tracking_uri(uri: str | None) -> str | None:
    """Return the store that `uri` or the environment names, or None for the embedded database."""
    return uri or os.environ.get("MLFLOW_TRACKING_URI")


def preload_tracking(uri: str | None) -> None:
    """Start preparing the embedded database, unless `uri` or the environment names another store."""
    if not resolve_tracking_uri(uri):
        submit_background_call(_build_empty_database)


class Tracker:
    """Keeps one MLflow run for each key, so that a resumed run continues its curves."""

    def __init__(self, uri: str | None, output_directory: Path) -> None:
        """Raise if an existing store is unusable. A new embedded database is created by the first `start_run`."""
        uri = resolve_tracking_uri(uri)
        self._database = None if uri else output_directory / "mlflow.db"
        self._uri = uri or _format_sqlite_uri(output_directory / "mlflow.db")
        self._output_directory, self._run_name = output_directory, output_directory.name
        self._run_id: str | None = None
        self._tags: dict[str, str] = {}
        self._logged_tokens = -1
        self._experiment_id = self._open_experiment() if not self._database or remote.exists(self._database) else None

    def create_child(self, name: str) -> "Tracker":
        """Return a tracker for a variant or trial of the current run."""
        child = copy(self)
        child._run_name, child._run_id, child._tags = name, None, {_PARENT_TAG: self._run_id} if self._run_id else {}
        return child

    @contextmanager
    def start_run(self, key: str, settings: Mapping[str, Any]) -> Iterator[None]:
        self._experiment_id = self._experiment_id or self._open_experiment()
        tags = {_KEY_TAG: compute_fingerprint(key, self._run_name, self._tags), **self._tags}
        with _tolerate_outage():
            self._run_id, self._logged_tokens = self._call(_open_run, self._experiment_id, self._run_name, tags)
            self._call(_log_settings, self._run_id, {name: str(value) for name, value in settings.items()})
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            with _tolerate_outage():
                self._call(_close_run, self._run_id, status)
                if self._database:
                    remote.upload_files(self._database)

    def log_curve(self, curve: Sequence[Mapping[str, Any]]) -> None:
        with _tolerate_outage():
            for point in curve:
                if point["tokens"] > self._logged_tokens:
                    self._call(_log_metrics, self._run_id, dict(_flatten_numbers(point, "curve/")), point["tokens"])
                    self._logged_tokens = point["tokens"]

    def log_result(self, metrics: Mapping[str, Any], paths: Sequence[Path]) -> None:
        with _tolerate_outage():
            self._call(_log_metrics, self._run_id, dict(_flatten_numbers(metrics)), 0, paths)

    def create_registered_model(self, name: str) -> None:
        """Create `name` in the model registry, unless it exists."""
        self._experiment_id = self._experiment_id or self._open_experiment()
        with _translate_errors(f"MLflow cannot register a model named {name!r}"):
            self._call(_create_registered_model, name)

    def create_model_version(self, name: str, directory: Path, tags: dict[str, str]) -> str:
        """Log `directory` in a new run, and return its version number in the registered model `name`."""
        with _translate_errors(f"MLflow cannot store a version of {name!r}"):
            version = self._call(_create_model_version, self._experiment_id, name, directory, tags)
        if self._database:
            remote.upload_files(self._database)
        return version

    def _call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._database:
            return submit_background_call(function, self._uri, *arguments).result()
        return function(self._uri, *arguments)

    def _open_experiment(self) -> str:
        name, artifact_uri, directory = _EXPERIMENT, None, self._output_directory
        if self._uri.startswith(("http", "databricks")):
            name = os.environ.get(_EXPERIMENT_VARIABLE) or name
            if self._uri.startswith("databricks") and not name.startswith("/"):
                raise VocabRayError(
                    f"Databricks needs {_EXPERIMENT_VARIABLE} set to a workspace path, such as /Users/NAME/vocab-ray."
                )
        else:
            # Without a server, an experiment has one artifact directory, so each output needs its own experiment.
            name = f"{_EXPERIMENT} {directory.name} {compute_fingerprint(remote.format_path(directory))[:6]}"
            artifact_uri = remote.get_uri(path := directory / "mlflow-artifacts") or path.as_uri()
        with _translate_errors("MLflow tracking cannot be used"):
            if self._database and remote.download_files(self._database).exists():
                self._call(_upgrade_database, self._database)
            elif self._database:
                with write_file_atomically(self._database) as path:
                    path.write_bytes(submit_background_call(_build_empty_database).result())
            return self._call(_get_experiment_id, name, artifact_uri)


@contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise VocabRayError(f"{message}: {_format_cause(error)}.") from None


@contextmanager
def _tolerate_outage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_progress(f"MLflow did not take an update ({_format_cause(error)}); the run continues")


def _format_cause(error: Exception) -> str:
    return re.sub(r"://[^/\s]*@", "://", get_first_line(error))  # a tracking URI may contain a password


def _flatten_numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, float(value)


def _format_sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def _create_client(uri: str) -> Any:
    # With MLflow's default retries and timeout, each request to an unreachable server blocks for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    if uri.startswith("sqlite"):  # a pooled connection would outlive a deleted output directory
        os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return MlflowClient(uri)


@cache
def _build_empty_database() -> bytes:
    """Migrate a new database outside the output, because MLflow cannot open one whose migration was interrupted."""
    with create_temporary_directory() as directory:
        _create_client(_format_sqlite_uri(directory / "new.db")).search_experiments()
        return (directory / "new.db").read_bytes()


def _upgrade_database(uri: str, path: Path) -> None:
    """Migrate a database of an earlier MLflow. Migrations are not transactional, so they run on a copy."""
    from mlflow.store.db import utils
    from sqlalchemy import NullPool, create_engine

    if utils._get_schema_version(create_engine(uri, poolclass=NullPool)) != utils._get_latest_schema_revision():
        with write_file_atomically(path) as copy_path:
            shutil.copy(path, copy_path)
            utils._upgrade_db(create_engine(_format_sqlite_uri(copy_path), poolclass=NullPool))


def _get_experiment_id(uri: str, name: str, artifact_uri: str | None) -> str:
    experiment = (client := _create_client(uri)).get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage != "active":
        raise VocabRayError(
            f"the experiment {name!r} is deleted; restore it with `mlflow experiments restore --experiment-id "
            f"{experiment.experiment_id}`, or on a server name another in {_EXPERIMENT_VARIABLE}"
        )
    return experiment.experiment_id if experiment else client.create_experiment(name, artifact_uri)


def _open_run(uri: str, experiment_id: str, name: str, tags: dict[str, str]) -> tuple[str, int]:
    """Return the id of the new or resumed run, and the token count of its last curve point."""
    runs = (client := _create_client(uri)).search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{tags[_KEY_TAG]}'")
    run = runs[0] if runs else client.create_run(experiment_id, tags=tags, run_name=name)
    client.update_run(run.info.run_id, "RUNNING")
    return run.info.run_id, int(run.data.metrics.get("curve/tokens", -1))


def _close_run(uri: str, run_id: str, status: str) -> None:
    _create_client(uri).set_terminated(run_id, status)


def _log_settings(uri: str, run_id: str, settings: dict[str, str]) -> None:
    from mlflow.entities import Param

    _create_client(uri).log_batch(run_id, params=[Param(name, value) for name, value in settings.items()])


def _log_metrics(uri: str, run_id: str, values: dict[str, float], step: int, paths: Sequence[Path] = ()) -> None:
    from mlflow.entities import Metric

    client, timestamp = _create_client(uri), int(time.time() * 1000)
    client.log_batch(run_id, [Metric(name, value, timestamp, step) for name, value in values.items()])
    for path in paths:
        client.log_artifact(run_id, str(path))


def _create_registered_model(uri: str, name: str) -> None:
    from mlflow import MlflowException

    try:
        _create_client(uri).create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise


def _create_model_version(uri: str, experiment_id: str, name: str, directory: Path, tags: dict[str, str]) -> str:
    client, status = _create_client(uri), "FAILED"
    run = client.create_run(experiment_id, tags=tags, run_name=f"publish {name}").info
    try:
        client.log_artifacts(run.run_id, str(directory), "model")
        version = client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, tags).version
        status = "FINISHED"
        return str(version)
    finally:
        client.set_terminated(run.run_id, status)
