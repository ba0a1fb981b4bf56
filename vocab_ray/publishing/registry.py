"""Registering a release in MLflow's model registry."""

import shutil
from pathlib import Path

from vocab_ray.errors import VocabRayError
from vocab_ray.progress import log_progress
from vocab_ray.publishing.release import Release, stage_files
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.tracking import Tracker, resolve_tracking_uri


def register_in_mlflow(release: Release, name: str, tracking_uri: str | None) -> tuple[str, list[str]]:
    """Return the URI of the new model version, and the names of the files in its `model/`."""
    if not (resolve_tracking_uri(tracking_uri) or release.run_directory):
        raise VocabRayError("The model is outside its run's directory, which has the database; give --tracking-uri.")
    tracker = Tracker(tracking_uri, release.run_directory or Path.cwd())
    tracker.create_registered_model(name)
    card, files = release.load_card(), release.list_files()
    log_progress(f"Registering {len(files)} files as {name}")
    with stage_files(files, card) as source, create_temporary_directory() as directory:
        if release.files.is_encoder_decoder:  # transformers has no pipeline for it, which MLflow's flavor requires
            shutil.copytree(source, directory / "model")
        else:
            _save_transformers_flavor(source, directory)
        version = tracker.create_model_version(name, directory, {"acceptance": release.verdict})
    return f"models:/{name}/{version}", sorted(files)


def _save_transformers_flavor(source: Path, directory: Path) -> None:
    from importlib.metadata import version

    import mlflow.transformers
    from huggingface_hub import ModelCard

    mlflow.transformers.save_model(
        str(source),
        str(directory),
        task="text-generation",
        model_card=ModelCard.load(source / "README.md"),
        # MLflow's default list also requires torchvision.
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")],
    )
