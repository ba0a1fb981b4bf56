"""The options of `adapt`, and those that other commands share with it."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from vocab_ray.cluster.settings import ClusterSettings
from vocab_ray.data.settings import CorpusSettings, PairSettings
from vocab_ray.generation.settings import LocalEngineSettings
from vocab_ray.serving.settings import ServeSettings
from vocab_ray.settings import PathOrName, PathsOrNames, Settings
from vocab_ray.summarization.settings import PromptSettings, TaskSettings
from vocab_ray.train.settings import TrainSettings
from vocab_ray.vocabulary.settings import RuleSettings, VocabularySettings


class AuditSettings(Settings):
    """Audit"""

    plot: Path | None = Field(None, description="also plot savings against budget, to a new .png, .svg or .pdf file")
    compare: bool = Field(False, description="report each model and corpus separately, as with several models")
    terms: PathsOrNames = Field(
        (), description="also compare on these terms and definitions: tables, WordNet, OBO or UMLS"
    )
    words: PathsOrNames = Field((), description="words whose pieces a comparison shows (default: the most costly ones)")


class TrackingSettings(Settings):
    """Tracking and reporting"""

    tracking_uri: str | None = Field(
        None, description="MLflow server (default: MLFLOW_TRACKING_URI, else SQLite in the output directory)"
    )


class ReportSettings(TrackingSettings):
    """Tracking and reporting"""

    quote_examples: bool = Field(False, description="show held-out text in the report")
    dry_run: bool = Field(False, description="estimate time, memory and disk, and write nothing")


class RunSettings(ReportSettings):
    """Run"""

    general_corpus: PathOrName | None = Field(
        None, description="general text for rehearsal and for scoring (default: sampled from the base model)"
    )
    keep_out: PathsOrNames = Field(
        (), description="tables of test pairs; corpus documents that overlap them are excluded"
    )
    acceptance_documents: int | None = Field(
        None, ge=1, description="held-out passages for the acceptance check; a pass needs 16 (default: by length)"
    )
    acceptance_pairs: PathsOrNames = Field(
        (), description="tables of source and summary for the acceptance check; excluded as for --keep-out"
    )


class OverrideSettings(Settings):
    """Recipe overrides"""

    model: PathOrName | None = Field(None, description="the base model")
    data: PathOrName | None = Field(None, description="directory or URI that replaces data/ in its paths")
    corpus: PathsOrNames = Field((), description="the text to train on")
    pairs: PathsOrNames = Field((), description="documents with their summaries")
    terms: PathsOrNames = Field((), description="terms with their definitions")
    out: PathOrName | None = Field(None, description="output directory (default: the recipe's, or runs/ and its name)")


@dataclass(frozen=True)
class AdaptOptions:
    vocabulary_settings: VocabularySettings
    rule_settings: RuleSettings
    train_settings: TrainSettings
    run_settings: RunSettings
    corpus_settings: CorpusSettings
    cluster_settings: ClusterSettings


@dataclass(frozen=True)
class ServeOptions:
    task: TaskSettings
    server: ServeSettings
    prompt: PromptSettings
    engine: LocalEngineSettings
    pairs: PairSettings
    cluster: ClusterSettings
