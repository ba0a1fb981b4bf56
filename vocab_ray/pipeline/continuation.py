"""`--train-more` on an output directory whose cache keys this release cannot recompute."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vocab_ray.data.corpus import Corpus
from vocab_ray.errors import VocabRayError
from vocab_ray.pipeline.config import LISTED_SLOTS, AdaptInputs
from vocab_ray.pipeline.stages.corpus import read_corpus
from vocab_ray.progress import log_progress
from vocab_ray.settings import Settings, format_flag
from vocab_ray.storage import remote
from vocab_ray.storage.files import read_json, read_versioned_json, write_json
from vocab_ray.storage.output_directory import METRICS_FILE
from vocab_ray.storage.stage_cache import StageCache, StageOutput
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.train.checkpoint import TrainingState, concatenate_curves
from vocab_ray.vocabulary.edit import VocabularyEdit

FORMAT_VERSION = 1
_FILE = "continuation.json"
_PINNED_STAGES = ("corpus", "counts", "vocabulary", "rows")
_IGNORED_SETTINGS = {"train_more", "workers", "device"}
# Releases may split and normalize the same files slightly differently.
_CORPUS_SIZE_TOLERANCE = 0.01
_ADVICE = "Repeat the original command with --train-more appended, or choose another --out."


@dataclass(frozen=True)
class Continuation:
    """A finished run of another release: its settings, and the stage name of each of its training rounds."""

    model: str
    settings: dict[str, Any]
    rounds: list[str]

    def apply_settings(self, inputs: AdaptInputs) -> AdaptInputs:
        """Return `inputs` with the stored run's settings in place of this release's defaults."""
        return replace(
            inputs,
            vocabulary_settings=self._apply_to(inputs.vocabulary_settings),
            rule_settings=self._apply_to(inputs.rule_settings),
            train_settings=self._apply_to(inputs.train_settings),
        )

    def _apply_to[T: Settings](self, settings: T) -> T:
        names = (self.settings.keys() & type(settings).model_fields.keys()) - _IGNORED_SETTINGS
        return settings.model_copy(update={n: self.settings[n] for n in names if self.settings[n] != LISTED_SLOTS})

    def list_rounds(self, cache: StageCache) -> list[StageOutput]:
        return [StageOutput(cache.root / name, name) for name in self.rounds]


def find_continuation(inputs: AdaptInputs, cache: StageCache) -> Continuation | None:
    """Return the run of another release that `inputs` extends, if there is one. Writes nothing."""
    if not inputs.train_settings.train_more:
        return None
    if remote.exists(path := cache.root / _FILE):
        stored = read_versioned_json(remote.download_files(path), FORMAT_VERSION)
        continuation = Continuation(stored["model"], stored["settings"], stored["rounds"])
    elif all(cache.is_outdated(name) for name in (*_PINNED_STAGES, "model")):
        metrics = read_json(remote.download_files(inputs.output_directory / "model" / METRICS_FILE))
        settings = metrics["settings"]
        if settings["training"] == "default":  # format 1's name for it
            settings |= {"training": "next-token", "new_tokens": "write"}
        continuation = Continuation(metrics["model"], settings, _find_rounds(cache.root, metrics))
    else:
        return None
    _validate_settings(inputs, continuation)
    return continuation


def resolve_continuation(inputs: AdaptInputs, cache: StageCache) -> Continuation | None:
    """If `inputs` extends a run of another release, pin that run's stages in `cache` and return it."""
    path = cache.root / _FILE
    if not (continuation := find_continuation(inputs, cache)):
        remote.remove_path(path)  # the stages that it refers to are about to be rebuilt
        return None
    _validate_inputs(inputs, continuation, cache.root)
    write_json(path, {"format_version": FORMAT_VERSION, **vars(continuation)})
    remote.upload_files(path)
    cache.pin([*_PINNED_STAGES, *(f"text-{index}" for index in range(len(continuation.rounds)))])
    log_progress("Continuing a run of another release, with its stored corpus, hold-out, vocabulary and checkpoint")
    return continuation


def _find_rounds(root: Path, metrics: dict[str, Any]) -> list[str]:
    """Return the training stages whose curves concatenate to the exported model's."""
    names = {name.split("/")[0] for name in remote.list_file_sizes(root) if Path(name).match("training-*/state.json")}
    states = {name: TrainingState.load(root / name) for name in sorted(names)}
    states = {name: state for name, state in states.items() if state.outcome}
    expected, rounds = metrics["training"]["curve"], list[str]()
    for _ in range(1 + len(metrics["settings"]["train_more"])):
        previous = [states[name] for name in rounds]
        curves = {name: concatenate_curves([*previous, state]) for name, state in states.items() if name not in rounds}
        matches = [name for name, curve in curves.items() if curve == expected[: len(curve)]]
        if not matches:
            raise VocabRayError(f"--train-more needs the model's checkpoint, and {remote.format_path(root)} lacks it.")
        rounds.append(max(matches, key=lambda name: len(curves[name])))
    return rounds


def _validate_settings(inputs: AdaptInputs, continuation: Continuation) -> None:
    stored = continuation.settings
    for settings in (inputs.vocabulary_settings, inputs.rule_settings, inputs.train_settings):
        for name, value in settings.model_dump(mode="json", exclude=_IGNORED_SETTINGS).items():
            value = LISTED_SLOTS if name == "slots" and inputs.vocabulary_settings.slots_file else value
            is_compared = name in settings.model_fields_set and value not in (None, "default")
            if is_compared and stored.get(name, value) != value:
                raise VocabRayError(f"The stored run has {format_flag(name)} {stored[name]}, not {value}. {_ADVICE}")
    if list(inputs.train_settings.train_more[: len(stored["train_more"])]) != stored["train_more"]:
        raise VocabRayError(f"--train-more must start with the stored run's rounds, {stored['train_more']}. {_ADVICE}")


def _validate_inputs(inputs: AdaptInputs, continuation: Continuation, root: Path) -> None:
    edit = VocabularyEdit.load(remote.download_files(root / "vocabulary" / "0"))
    if inputs.tokenizer.files.public_name != continuation.model or not edit.matches_base(inputs.tokenizer):
        raise VocabRayError(f"--model is not the stored run's base model, {continuation.model}. {_ADVICE}")
    if edit != VocabularyEdit.load(
        remote.download_files(inputs.output_directory / "model", exclude_suffix=".safetensors")
    ):
        raise VocabRayError("An interrupted run replaced the stored model's vocabulary, so it cannot be continued.")
    with create_temporary_directory() as directory:
        size = read_corpus(inputs.sources, inputs.corpus_settings, directory, inputs.decontamination_texts).size
    if abs(size - (stored_size := Corpus.open(root / "corpus").size)) > _CORPUS_SIZE_TOLERANCE * stored_size:
        raise VocabRayError(f"--corpus has {size:,} bytes, and the stored run's has {stored_size:,}. {_ADVICE}")
