from pydantic import Field

from vocab_ray.settings import PathOrName, PathsOrNames, Settings


class PublishSettings(Settings):
    """Destination"""

    hub: str | None = Field(None, pattern=r"^[\w.-]+/[\w.-]+$", description="upload to this Hub repository, owner/name")
    mlflow: str | None = Field(None, min_length=1, description="register a version of this model in MLflow")
    gguf: PathOrName | None = Field(
        None, min_length=1, description="write a GGUF file and an Ollama Modelfile to this new directory"
    )
    allow_failed: bool = Field(False, description="publish a model that failed its acceptance check")


class HubSettings(Settings):
    """With --hub"""

    public: bool = Field(False, description="let anyone download the model (default: private)")
    license: str | None = Field(
        None, pattern=r"^[\w.-]+$", description="the base model's licence id on the Hub (default: from its card)"
    )


class GgufSettings(Settings):
    """With --gguf"""

    corpus: PathsOrNames = Field(
        (), description="text on which llama.cpp's token ids are checked (default: the run's held-out documents)"
    )
    max_mismatch_percent: float = Field(
        1, ge=0, le=100, description="refuse the model if more than this percentage of those ids differ"
    )
