"""What a stage is, how its cache key follows from its fields, and how it is run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import orjson

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus
from vocab_ray.data.sources import SourceFile
from vocab_ray.progress import log_progress
from vocab_ray.settings import Settings
from vocab_ray.storage.files import read_lines
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.stage_cache import StageCache, StageOutput
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# Where a stage runs on a cluster: in the driver, in a task that reserves no CPU, or in a task on that device.
type Placement = Literal["driver", "coordinator", "cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    """A step that turns its fields into files. Every field is in the cache key unless `unkeyed_fields` lists it."""

    name: str  # of its directory, and of its entry in CACHE_VERSIONS
    unkeyed_fields: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def run(self, output_directory: Path) -> None: ...

    def get_placement(self) -> Placement:
        return "coordinator"

    def get_gpu_count(self) -> int:
        return 0

    def format_progress(self) -> str | None:
        """Return the line to log before the stage runs."""
        return None

    def get_key_fields(self) -> dict[str, Any]:
        return {name: value for name, value in _get_fields(self).items() if name not in self.unkeyed_fields}

    def serialize_inputs(self) -> str:
        options = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_SORT_KEYS
        return orjson.dumps(self.get_key_fields(), _identify_input, options).decode()


def _get_fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _identify_input(value: Any) -> Any:
    """Return what identifies a value that is not JSON: its content or version, and never its location."""
    match value:
        case StageOutput():
            return value.key
        case Corpus():
            return value.digest
        case ModelFiles() | SourceFile():
            return value.get_version()
        case Settings():
            values = value.model_dump() | {"slots_file": getattr(value, "slots_file", None)}
            if values["slots_file"]:
                del values["slots"]
            return {name: read_lines(item) if isinstance(item, Path) else item for name, item in values.items()}
        case bytes():
            return value.hex()
        case np.generic():
            return value.item()
        case _ if is_dataclass(value):
            return _get_fields(value)
    raise TypeError(f"A {type(value).__name__} has no cache key; list the field in unkeyed_fields.")


@dataclass(frozen=True)
class StageRunner:
    cache: StageCache
    executor: Executor

    def run(self, stage: Stage, output_directory: Path | None = None) -> StageOutput:
        """Return the cached output of `stage`, or else run it. `output_directory` is for an output that users keep."""

        def dispatch(build: Any) -> None:
            if message := stage.format_progress():
                log_progress(message)
            if (placement := stage.get_placement()) == "driver":
                build()
            else:
                self.executor.run(build, gpu=stage.get_gpu_count(), is_coordinator=placement == "coordinator")

        inputs = stage.serialize_inputs()
        return self.cache.run_stage(stage.name, inputs, stage.run, output_directory=output_directory, runner=dispatch)

    def resume(self, stage: Stage) -> StageOutput:
        """Run `stage` in the driver, keeping the files of an interrupted attempt."""
        return self.cache.resume_stage(stage.name, stage.serialize_inputs(), stage.run)


def load_tokenizer(files: ModelFiles) -> ModelTokenizer:
    """Load through AutoTokenizer, reusing a recent load of the same files: most stages need the same two tokenizers."""
    files = files.download()
    return _load_tokenizer_version(files, files.get_version())


@lru_cache(maxsize=2)
def _load_tokenizer_version(files: ModelFiles, _version: str) -> ModelTokenizer:
    return ModelTokenizer.from_pretrained(files)
