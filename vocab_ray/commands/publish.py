"""`publish`: an export in, a Hub repository, an MLflow model version or a GGUF file out."""

from typing import Unpack

from vocab_ray.commands.keywords import PublishKeywords
from vocab_ray.commands.options import PublishOptions
from vocab_ray.errors import VocabRayError
from vocab_ray.publishing.hub import upload_to_hub
from vocab_ray.publishing.registry import register_in_mlflow
from vocab_ray.publishing.release import Release
from vocab_ray.results import PublishResult
from vocab_ray.settings import Settings, StrPath, format_flag, parse_options
from vocab_ray.storage import remote
from vocab_ray.storage.temporary import create_temporary_directory

_SAMPLE_BYTES = 2 * 2**20


def publish(model: StrPath, **options: Unpack[PublishKeywords]) -> PublishResult:
    """Publish an export to the one destination that `hub`, `mlflow` or `gguf` names.

    Args:
        model: The output directory of `adapt` or `finetune`, or its `model/`.
        **options: See `vocab-ray publish --help`, or docs/options.md.

    Returns:
        The model's new `location`, the published `files` and its acceptance `verdict`.

    Raises:
        VocabRayError: An option is invalid, the model failed its acceptance check, llama.cpp's token ids differ too
            often, or the destination rejects the model.
    """
    settings = parse_options(PublishOptions, options)
    _validate_destination(settings)
    release, destination = Release.open(model), settings.destination
    if not destination.allow_failed:
        release.validate_verdict()
    if destination.gguf:
        return _publish_gguf(release, destination.gguf, settings)
    if destination.hub:
        location, files = upload_to_hub(release, destination.hub, settings.hub)
    else:
        location, files = register_in_mlflow(release, str(destination.mlflow), settings.tracking.tracking_uri)
    return {"location": location, "files": files, "verdict": release.verdict}


def _validate_destination(settings: PublishOptions) -> None:
    groups: dict[str, list[Settings]] = {
        "hub": [settings.hub],
        "mlflow": [settings.tracking],
        "gguf": [settings.gguf, settings.corpus],
    }
    if sum(getattr(settings.destination, name) is not None for name in groups) != 1:
        raise VocabRayError("Give exactly one of --hub, --mlflow and --gguf.")
    for name in (name for name in groups if getattr(settings.destination, name) is None):
        for option in (option for group in groups[name] for option in group.model_dump(exclude_defaults=True)):
            raise VocabRayError(f"{format_flag(option)} applies only to --{name}.")


def _publish_gguf(release: Release, output_name: str, settings: PublishOptions) -> PublishResult:
    from vocab_ray.publishing.llama_cpp import export_gguf, validate_gguf_export  # imports torch

    if "://" in output_name:
        raise VocabRayError("--gguf must be a path and not a URI.")
    validate_gguf_export(release, directory := remote.resolve_path(output_name))
    documents = _read_documents(release, settings)
    agreement, files = export_gguf(release, directory, documents, settings.gguf.max_mismatch_percent)
    return {"location": str(directory), "files": files, "verdict": release.verdict, "tokenizer": agreement}


def _read_documents(release: Release, settings: PublishOptions) -> list[str]:
    from vocab_ray.data.corpus import Corpus
    from vocab_ray.data.sources import find_sources
    from vocab_ray.pipeline.stages.corpus import read_corpus

    if settings.gguf.corpus:
        with create_temporary_directory() as directory:
            corpus = read_corpus(find_sources(settings.gguf.corpus, settings.corpus), settings.corpus, directory)
            sample = corpus.sample_training_documents(_SAMPLE_BYTES)
            return [text for batch in sample for text in batch["text"].to_pylist()]
    if not (release.run_directory and remote.exists(directory := release.run_directory / "stages" / "corpus")):
        raise VocabRayError("The model has no stages/corpus beside it; give --corpus, to check llama.cpp's token ids.")
    return Corpus.open(directory).read_held_out()
