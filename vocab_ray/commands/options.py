"""The options model of each command. `--help` imports this module, so it must have no heavy imports."""

from typing import NamedTuple

from pydantic import Field

from vocab_ray.cluster.settings import ClusterSettings
from vocab_ray.data.settings import CorpusSettings, PairSettings, TermSettings
from vocab_ray.evaluation.settings import ScoreOutputSettings, ScoreSettings, TokenizerSettings
from vocab_ray.generation.settings import CompareSettings, EngineSettings, LocalEngineSettings
from vocab_ray.pipeline.forecast_settings import ForecastSettings
from vocab_ray.pipeline.settings import (
    AuditSettings,
    OverrideSettings,
    ReportSettings,
    TrackingSettings,
)
from vocab_ray.publishing.settings import GgufSettings, HubSettings, PublishSettings
from vocab_ray.settings import PathOrName, Settings
from vocab_ray.summarization.settings import (
    ExampleSettings,
    PromptSettings,
    SampleSettings,
    SplitSettings,
    SummarizeSettings,
    TaskSettings,
)
from vocab_ray.train.settings import FineTuneSettings, TrainSettings
from vocab_ray.vocabulary.settings import RuleSettings, VocabularySettings


class WeightSettings(Settings):
    """Using the model's weights"""

    weights: bool | None = Field(
        None, description="detect under-trained tokens from the weights (default: if --model is a directory with them)"
    )


class DefinitionSettings(Settings):
    """Output"""

    out: PathOrName | None = Field(None, description="directory for report.html and metrics.json")


class DemoOptions(NamedTuple):
    vocabulary: VocabularySettings
    training: TrainSettings


class AuditOptions(NamedTuple):
    audit: AuditSettings
    forecast: ForecastSettings
    rules: RuleSettings
    corpus: CorpusSettings
    cluster: ClusterSettings


class VocabOptions(NamedTuple):
    vocabulary: VocabularySettings
    rules: RuleSettings
    weights: WeightSettings
    corpus: CorpusSettings
    cluster: ClusterSettings


class FineTuneOptions(NamedTuple):
    task: TaskSettings
    training: FineTuneSettings
    examples: ExampleSettings
    tracking: TrackingSettings
    pairs: PairSettings
    cluster: ClusterSettings


class DefinitionsOptions(NamedTuple):
    output: DefinitionSettings
    terms: TermSettings
    cluster: ClusterSettings


class SplitOptions(NamedTuple):
    split: SplitSettings
    pairs: PairSettings
    cluster: ClusterSettings


class SummarizeOptions(NamedTuple):
    task: TaskSettings
    summarize: SummarizeSettings
    prompt: PromptSettings
    engine: EngineSettings
    pairs: PairSettings
    cluster: ClusterSettings


class CompareOptions(NamedTuple):
    task: TaskSettings
    comparison: CompareSettings
    scoring: ScoreSettings
    engine: LocalEngineSettings
    pairs: PairSettings
    cluster: ClusterSettings


class ScoreOptions(NamedTuple):
    task: TaskSettings
    scoring: ScoreSettings
    tokenizer: TokenizerSettings
    output: ScoreOutputSettings
    pairs: PairSettings
    cluster: ClusterSettings


class JudgeOptions(NamedTuple):
    sample: SampleSettings
    output: ScoreOutputSettings
    engine: EngineSettings
    pairs: PairSettings
    cluster: ClusterSettings


class SheetOptions(NamedTuple):
    sample: SampleSettings
    pairs: PairSettings


class PublishOptions(NamedTuple):
    destination: PublishSettings
    hub: HubSettings
    gguf: GgufSettings
    tracking: TrackingSettings
    corpus: CorpusSettings


class RecipeOptions(NamedTuple):
    overrides: OverrideSettings
    report: ReportSettings
    cluster: ClusterSettings
