"""Recording which stages of an output directory are finished, and building the others atomically."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress
from vocab_ray.storage import remote
from vocab_ray.storage.backups import compute_digests, find_backup_path
from vocab_ray.storage.cache_versions import CACHE_VERSIONS, compute_cache_key
from vocab_ray.storage.files import compute_fingerprint, read_json, write_directory_atomically, write_json
from vocab_ray.storage.output_directory import OS_METADATA_FILES, RUN_MARKER_FILE

RESULT_FILE = "result.json"
# Users edit these in an export, which does not invalidate it.
_EDITABLE_FILES = {"README.md", "config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"}

type StageBuilder = Callable[[Path], object]


@dataclass(frozen=True)
class StageOutput:
    directory: Path
    key: str  # a hash of the stage's name, version and inputs

    def read_result(self, name: str = RESULT_FILE) -> Any:
        return read_json(remote.download_files(self.directory / name))


def make_json_stage(compute: Callable[[], Any]) -> StageBuilder:
    """Return a builder whose only output is the JSON value that `compute` returns."""
    return lambda directory: write_json(directory / RESULT_FILE, compute())


class StageCache:
    """A stage is finished when its record has the same key and its files have the recorded sizes."""

    def __init__(self, output_directory: Path, *, is_shared: bool = False) -> None:
        """With `is_shared`, several runs use the cache, so each key has a directory of its own."""
        self.root, self.is_shared = output_directory / "stages", is_shared
        self.hits: list[str] = []  # the names of the stages that did not have to run
        self._pinned: dict[str, StageOutput] = {}

    def pin(self, names: Iterable[str]) -> None:
        """Make `run_stage` return these stages as they are stored, whatever their inputs and version."""
        for name in names:
            output = StageOutput(self.root / name, self._read_record(name).get("key", ""))
            if not self._check_hit(name, output):
                path = remote.format_path(output.directory)
                raise VocabRayError(f"{path} is incomplete, so the run cannot be continued.")
            self._pinned[name] = output

    def run_stage(
        self,
        name: str,
        inputs: Any,
        build: StageBuilder,
        *,
        output_directory: Path | None = None,
        runner: Callable[[Callable[[], None]], None] = lambda function: function(),
    ) -> StageOutput:
        """Return the finished output, calling `build` through `runner` if there is none.

        An explicit `output_directory` is the user's: it is backed up, not replaced, if it was modified.
        """
        if name in self._pinned:
            return self._pinned[name]
        key, is_public = compute_cache_key(name, inputs), output_directory is not None
        name = f"{name}-{key}" if self.is_shared and not is_public else name
        output = StageOutput(output_directory or self.root / name, key)
        if not self._check_hit(name, output):
            self.create_root()
            runner(partial(self._build_atomically, name, output.directory, build, is_public=is_public))
            self._write_record(name, output, is_public=is_public)
        return output

    def resume_stage(self, name: str, inputs: Any, build: StageBuilder) -> StageOutput:
        """Build in place, for long work. Each key has its own directory, so a mistyped option discards nothing."""
        output = self.get_keyed_output(name, inputs)
        if not self._check_hit(name := output.directory.name, output):
            if self._read_record(name):  # finished earlier, and damaged since
                remote.remove_path(output.directory)
                remote.remove_path(self._get_record_path(name))
            self.create_root()
            output.directory.mkdir(exist_ok=True)
            build(output.directory)
            self._write_record(name, output)
        return output

    def get_keyed_output(self, name: str, inputs: Any) -> StageOutput:
        key = compute_cache_key(name, inputs)
        return StageOutput(self.root / f"{name}-{key}", key)

    def create_root(self) -> None:
        self.root.mkdir(mode=0o700, exist_ok=True)  # owner-only, because it holds a copy of the corpus

    def is_outdated(self, name: str) -> bool:
        """Return whether stage `name` was finished by a release with other cache versions."""
        record = self._read_record(name)
        return bool(record) and record.get("cache_versions") != compute_fingerprint(CACHE_VERSIONS)

    def _build_atomically(self, name: str, directory: Path, build: StageBuilder, *, is_public: bool) -> None:
        if not remote.exists(self.root.parent / RUN_MARKER_FILE):  # a node that joined after the start
            raise VocabRayError(f"A node cannot see {self.root.parent}; put it on storage that every node mounts.")
        with write_directory_atomically(directory) as temporary_directory:
            build(temporary_directory)
            if is_public:
                self._back_up_if_modified(name, directory)
            remote.remove_path(self._get_record_path(name))
        remote.delete_remote_files(directory)
        remote.upload_files(directory)

    def _back_up_if_modified(self, name: str, directory: Path) -> None:
        """Move `directory` aside if the user changed it, or if this release cannot rebuild it."""
        digests, is_outdated = compute_digests(directory), self.is_outdated(name)
        if digests and (is_outdated or not digests.items() <= self._read_record(name).get("digests", {}).items()):
            remote.move_directory(directory, backup := find_backup_path(directory.parent, f"{directory.name}-kept"))
            reason = "was written by another release" if is_outdated else "was changed after it was written"
            log_progress(f"{remote.format_path(directory)} {reason}, so it is kept as {backup.name}")

    def _get_record_path(self, name: str) -> Path:
        return self.root / f"{name}.json"

    def _read_record(self, name: str) -> dict[str, Any]:
        path = self._get_record_path(name)
        return read_json(remote.download_files(path)) if remote.exists(path) else {}

    def _write_record(self, name: str, output: StageOutput, *, is_public: bool = False) -> None:
        record = {
            "key": output.key,
            "cache_versions": compute_fingerprint(CACHE_VERSIONS),
            "files": _list_stage_files(output.directory),
            "digests": compute_digests(output.directory) if is_public else {},
        }
        write_json(self._get_record_path(name), record)
        remote.upload_files(self._get_record_path(name))

    def _check_hit(self, name: str, output: StageOutput) -> bool:
        record, sizes = self._read_record(name), _list_stage_files(output.directory)
        if record.get("key") != output.key or not all(
            file in sizes and (file in _EDITABLE_FILES or sizes[file] == size) for file, size in record["files"].items()
        ):
            return False
        self.hits.append(name.split("-")[0])
        log_progress(f"Already done: {self.hits[-1]}")
        return True


def _list_stage_files(directory: Path) -> dict[str, int]:
    sizes = remote.list_file_sizes(directory)
    return {name: size for name, size in sizes.items() if Path(name).name not in OS_METADATA_FILES}
