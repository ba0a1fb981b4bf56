"""Uploading a release to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi, ModelCard

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.progress import log_progress
from vocab_ray.publishing.release import EXPORT_FILES, Release, stage_files
from vocab_ray.publishing.settings import HubSettings
from vocab_ray.storage.base_files import TEMPLATE_FILES, select_license_files
from vocab_ray.storage.model_files import LABELS_DIRECTORY, TOKENIZER_FILES

_LICENSE_KEYS = ("license", "license_name", "license_link")
# An earlier model's files that would be loaded with the new one, or would describe it wrongly.
_REPLACED_FILES = [
    *EXPORT_FILES, *TOKENIZER_FILES, *TEMPLATE_FILES, "model*.safetensors", f"{LABELS_DIRECTORY}/*", "merges.txt",
    "added_tokens.json", "special_tokens_map.json", "generation_config.json", "vocabulary_edit.*",
]  # fmt: skip


def upload_to_hub(release: Release, repository: str, settings: HubSettings) -> tuple[str, list[str]]:
    """Return the repository's URL and the names of the uploaded files."""
    api, card, files = HfApi(), release.load_card(), release.list_files()
    if settings.license:
        card.data["license"] = settings.license
    if not card.data.get("license") and isinstance(base_name := card.data.get("base_model"), str):
        files = _inherit_license(api, base_name, card) | files
    if not (card.data.get("license") or select_license_files(files, is_from_hub=True)):
        raise VocabRayError("The base model's licence is unknown; give its id with --license, such as apache-2.0.")
    with translate_errors(f"Cannot upload to {repository}", advice="the token of `hf auth login` must allow writing"):
        url = api.create_repo(repository, private=not settings.public, exist_ok=True)
        # An existing repository keeps its visibility, and making it public would also expose its history.
        if bool(api.model_info(repository).private) == settings.public:
            visibility, advice = ("private", "omit") if settings.public else ("public", "add")
            raise VocabRayError(f"The repository {repository} is {visibility}; {advice} --public, or name another.")
        log_progress(f"Uploading {len(files)} files to {repository}")
        with stage_files(files, card) as directory:
            api.upload_folder(
                repo_id=repository,
                folder_path=directory,
                commit_message="Upload with vocab-ray",
                delete_patterns=_REPLACED_FILES,
            )
    return str(url), sorted(files)


def _inherit_license(api: HfApi, base_name: str, card: ModelCard) -> dict[str, Path]:
    """Copy the licence metadata of the base model to `card`, and download its licence files."""
    with translate_errors(f"Cannot read the licence of {base_name}", advice="give its id with --license"):
        base = api.model_info(base_name)
        for key in _LICENSE_KEYS:
            if base.card_data and (value := base.card_data.get(key)):
                card.data[key] = value
        root_names = (file.rfilename for file in base.siblings or () if "/" not in file.rfilename)
        names = select_license_files(root_names, is_from_hub=True)
        return {name: Path(api.hf_hub_download(base_name, name)) for name in names}
