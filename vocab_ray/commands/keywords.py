"""The keyword arguments of the public functions, for editors and type checkers.

Generated from the settings classes by `python -m scripts.generate_options`; do not edit.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from vocab_ray.settings import StrPath
from vocab_ray.summarization.settings import Metric


class _AuditSettings(TypedDict, total=False):
    plot: StrPath | None
    compare: bool
    terms: StrPath | Sequence[StrPath]
    words: StrPath | Sequence[StrPath]


class _ForecastSettings(TypedDict, total=False):
    output_tokens: int
    batch_size: int | None
    device: Literal["cpu", "cuda"] | None
    expected_documents: int | None
    report: StrPath | None
    quote_examples: bool


class _RuleSettings(TypedDict, total=False):
    min_documents: int
    join_capitalised: bool
    exclude: StrPath | None
    script: str | None


class _CorpusSettings(TypedDict, total=False):
    text_column: str
    group_column: str | None
    text_unit: Literal["file", "passage", "line"] | None
    encoding: str | None
    dataset_config: str | None
    dataset_split: str


class _ClusterSettings(TypedDict, total=False):
    address: str | None


class _VocabularySettings(TypedDict, total=False):
    method: Literal["words", "phrases", "paper", "paper-unfiltered"]
    budget: int | None
    slots: str
    max_growth: int | None
    include: StrPath | None
    word_list: StrPath | None
    scores: Literal["fitted", "inherit"]


class _WeightSettings(TypedDict, total=False):
    weights: bool | None


class _TrainerSettings(TypedDict, total=False):
    lora_rank: int
    lora_alpha: float | None
    optimizer: Literal["muon", "adamw"] | None
    learning_rate: float | None
    row_learning_rate: float | None
    patience: int | None
    seed: int
    device: Literal["cpu", "cuda"] | None
    precision: Literal["bfloat16", "float32"] | None
    float8: bool
    workers: int | None
    zero_stage: int | None
    gradient_checkpointing: bool | None
    four_bit: bool | None


class _TrainSettings(_TrainerSettings, total=False):
    train_tokens: int | None
    train_more: Sequence[int]
    training: Literal["default", "distill", "next-token", "paper"]
    new_tokens: Literal["read", "write"] | None
    batch_tokens: int | None
    context: int | None
    rehearsal: float | None
    eval_tokens: int | None


class _TrackingSettings(TypedDict, total=False):
    tracking_uri: str | None


class _ReportSettings(_TrackingSettings, total=False):
    quote_examples: bool


class _RunSettings(_ReportSettings, total=False):
    general_corpus: StrPath | None
    keep_out: StrPath | Sequence[StrPath]
    acceptance_documents: int | None
    acceptance_pairs: StrPath | Sequence[StrPath]


class _TaskSettings(TypedDict, total=False):
    task: StrPath | None


class _FineTuneSettings(_TrainerSettings, total=False):
    epochs: int
    batch_pairs: int
    chat: bool | None
    context: int | None


class _ExampleSettings(TypedDict, total=False):
    allow_unknown_characters: bool


class _EncodingSettings(TypedDict, total=False):
    encoding: str | None


class _PairSettings(_EncodingSettings, total=False):
    source_column: str
    summary_column: str
    prediction_column: str
    query_column: str
    id_column: str
    group_column: str | None


class _SplitSettings(TypedDict, total=False):
    test_share: float
    seed: int


class _SummarizeSettings(TypedDict, total=False):
    demonstrations: StrPath | Sequence[StrPath]
    fit_also: StrPath | Sequence[StrPath]


class _PromptSettings(TypedDict, total=False):
    retriever: StrPath | None
    max_characters: int | None


class _LocalEngineSettings(TypedDict, total=False):
    engine: Literal["vllm", "transformers"] | None
    chat: bool | None
    context: int | None
    batch_size: int | None
    precision: Literal["bfloat16", "float32"] | None
    replicas: int | None
    gpus_per_replica: int | None
    gpu_memory_fraction: float | None


class _EngineSettings(_LocalEngineSettings, total=False):
    endpoint: str | None
    api_key_variable: str
    endpoint_options: dict[str, Any] | str | None


class _ScoreSettings(TypedDict, total=False):
    metrics: Sequence[Metric] | str
    encoder: StrPath | None
    encoder_layer: int | None
    include_training_data: bool


class _TokenizerSettings(TypedDict, total=False):
    model: StrPath | None


class _ScoreOutputSettings(TypedDict, total=False):
    out: StrPath | None


class _SampleSettings(TypedDict, total=False):
    documents: int | None
    seed: int


class _DefinitionSettings(TypedDict, total=False):
    out: StrPath | None


class _TermSettings(_EncodingSettings, total=False):
    term_column: str
    definition_column: str
    id_column: str


class _OverrideSettings(TypedDict, total=False):
    model: StrPath | None
    data: StrPath | None
    corpus: StrPath | Sequence[StrPath]
    pairs: StrPath | Sequence[StrPath]
    terms: StrPath | Sequence[StrPath]
    out: StrPath | None


class _ServeSettings(TypedDict, total=False):
    role: Literal["summarizer", "judge"]
    base: StrPath | None
    demonstrations: StrPath | Sequence[StrPath]
    host: str
    port: int
    max_replicas: int | None
    max_waiting: int
    api_key_variable: str


class _CompareSettings(TypedDict, total=False):
    documents: int
    seed: int
    max_characters: int | None
    hourly_price: float | None


class _PublishSettings(TypedDict, total=False):
    hub: str | None
    mlflow: str | None
    gguf: StrPath | None
    allow_failed: bool


class _HubSettings(TypedDict, total=False):
    public: bool
    license: str | None


class _GgufSettings(TypedDict, total=False):
    corpus: StrPath | Sequence[StrPath]
    max_mismatch_percent: float


class AuditKeywords(_AuditSettings, _ForecastSettings, _RuleSettings, _CorpusSettings, _ClusterSettings): ...


class VocabKeywords(_VocabularySettings, _RuleSettings, _WeightSettings, _CorpusSettings, _ClusterSettings): ...


class AdaptKeywords(
    _VocabularySettings, _RuleSettings, _TrainSettings, _RunSettings, _CorpusSettings, _ClusterSettings
): ...


class FinetuneKeywords(
    _TaskSettings, _FineTuneSettings, _ExampleSettings, _TrackingSettings, _PairSettings, _ClusterSettings
): ...


class VerifyKeywords(_CorpusSettings): ...


class SplitKeywords(_SplitSettings, _PairSettings, _ClusterSettings): ...


class SummarizeKeywords(
    _TaskSettings, _SummarizeSettings, _PromptSettings, _EngineSettings, _PairSettings, _ClusterSettings
): ...


class ScoreKeywords(
    _TaskSettings, _ScoreSettings, _TokenizerSettings, _ScoreOutputSettings, _PairSettings, _ClusterSettings
): ...


class JudgeKeywords(_SampleSettings, _ScoreOutputSettings, _EngineSettings, _PairSettings, _ClusterSettings): ...


class SheetKeywords(_SampleSettings, _PairSettings): ...


class RatingsKeywords(_EncodingSettings): ...


class DefinitionsKeywords(_DefinitionSettings, _TermSettings, _ClusterSettings): ...


class RunKeywords(_OverrideSettings, _ReportSettings, _ClusterSettings, total=False):
    dry_run: bool


class SweepKeywords(_OverrideSettings, _ReportSettings, _ClusterSettings, total=False):
    dry_run: bool


class ServeKeywords(
    _TaskSettings, _ServeSettings, _PromptSettings, _LocalEngineSettings, _PairSettings, _ClusterSettings
): ...


class CompareKeywords(
    _TaskSettings, _CompareSettings, _ScoreSettings, _LocalEngineSettings, _PairSettings, _ClusterSettings
): ...


class PublishKeywords(_PublishSettings, _HubSettings, _GgufSettings, _TrackingSettings, _CorpusSettings): ...
