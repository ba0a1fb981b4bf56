"""An append-only cache of finished outputs, from which an interrupted run resumes."""

import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import orjson

from vocab_ray.generation.engines.interface import GenerationOutput
from vocab_ray.storage import remote

_UPLOAD_INTERVAL_SECONDS = 10


@dataclass(frozen=True)
class OutputCache:
    directory: Path

    def read_outputs(self) -> Iterator[tuple[str, GenerationOutput]]:
        for path in sorted(remote.download_files(self.directory).glob("outputs-v1-*.jsonl")):
            with path.open("rb") as file:
                for line in file:
                    with suppress(orjson.JSONDecodeError):  # a killed process can leave a partial last line
                        key, fields = orjson.loads(line)
                        yield key, GenerationOutput(**fields)

    def append_outputs(self, outputs: Iterable[tuple[str, GenerationOutput]]) -> Iterator[tuple[str, GenerationOutput]]:
        """Store and yield each output. Each call has a separate file. Failures are not stored, so they are retried."""
        path = self.directory / f"outputs-v1-{uuid.uuid4().hex}.jsonl"
        remote.make_directory(self.directory)
        self.directory.chmod(0o700)  # summaries quote their documents
        last_upload_time = time.monotonic()
        for key, output in outputs:
            if output.is_result:
                with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
                    file.write(orjson.dumps([key, asdict(output)]) + b"\n")
            if time.monotonic() - last_upload_time > _UPLOAD_INTERVAL_SECONDS:
                remote.upload_files(path)
                last_upload_time = time.monotonic()
            yield key, output
        remote.upload_files(path)

    def delete(self) -> None:
        shutil.rmtree(self.directory)
