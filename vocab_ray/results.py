"""The schemas of what the public functions return and of the metrics files. At run time they are plain dictionaries.

A `...Metrics` class is stored content; the matching `...Result` adds what only the caller gets, such as `out`.
Members of a union are `@final`, so that type checkers narrow it by a test such as `"dry_run" in result`.
"""

from typing import Any, Literal, NotRequired, TypedDict, final

# The `format_version` of each public results file. Raise it when a key is removed or changes its meaning.
ADAPT_METRICS_VERSION = 1
FINETUNE_METRICS_VERSION = 2
DEFINITIONS_METRICS_VERSION = 1
EXPERIMENT_METRICS_VERSION = 1
SWEEP_METRICS_VERSION = 1
SPLITS_VERSION = 1
RATING_KEY_VERSION = 1


class Versioned(TypedDict):
    format_version: int


class OutputLocation(TypedDict):
    out: str


class CheckResult(TypedDict):
    promise: int  # the number of the invariant
    claim: str
    exceptions: int
    out_of: int
    is_claimed: bool
    passed: bool


class VerifyResult(TypedDict):
    passed: bool
    checks: list[CheckResult]


class FragmentationMetrics(TypedDict):
    tokens_per_word: float
    oov_words_percent: float


class SplitWordMetrics(TypedDict):
    word: str
    count: int
    pieces: list[str]


class SavingsPoint(TypedDict):
    budget: int
    rows: int
    tokens_saved_percent: float


class SpeedForecast(TypedDict):
    """Means per document. The seconds are its share of the engine's time, not its latency."""

    prompt_tokens: float
    prefill_seconds: float
    decode_seconds: float
    documents_per_second: float


RecommendationVerdict = Literal["worthwhile", "small_corpus", "small_saving", "small_speedup", "late_payback"]


class Recommendation(TypedDict):
    verdict: RecommendationVerdict
    method: str
    budget: int
    tokens_saved_percent: float
    context_gain_percent: float
    in_context_percent: dict[str, float]  # of the documents, for `base` and `adapted`
    device: str
    batch_size: int
    output_tokens: int
    speed: dict[str, SpeedForecast]  # `base` and `adapted`
    speedup: float
    train_tokens: int
    training_seconds: int
    payback_documents: int | None  # None if the adapted model is not faster
    command: str | None  # None if there is no token to add


@final
class AuditResult(FragmentationMetrics):
    documents: int
    bytes: int
    tokens: int
    words: int
    duplicate_percent: float | None
    worst_words: list[SplitWordMetrics]
    savings: dict[str, list[SavingsPoint]]  # by method
    notes: list[str]
    recommendation: Recommendation | None  # if None, a note gives the reason
    pieces: NotRequired[dict[str, int]]  # unigram tokenizers only


@final
class TokenizerComparisonResult(TypedDict):
    models: dict[str, dict[str, FragmentationMetrics]]  # by model, then by corpus
    mean: dict[str, FragmentationMetrics]  # by corpus
    pieces: dict[str, dict[str, list[str]]]  # by model, then by word


class VocabularyMetrics(TypedDict):
    documents: int
    tokens_before: int
    tokens_after: int
    tokens_saved_percent: float
    rows: int
    rows_added: int
    rows_by_source: dict[str, int]
    retired_by_script: dict[str, int]
    parameters_added: int | None


class VocabResult(OutputLocation, VocabularyMetrics):
    method: str
    used_weights: bool
    duplicate_percent: float | None
    checks: list[CheckResult]


class CorpusMetrics(TypedDict):
    documents: int
    bytes: int
    kept_out: int
    duplicate_percent: float | None  # None for a corpus of format version 1


class BitsPerByteMetrics(TypedDict):
    base: float
    adapted: float
    ratio: float
    interval: list[float]
    bytes: int
    is_sampled: NotRequired[bool]  # general text only


class ChatMetrics(TypedDict):
    prompts: int
    base: dict[str, int]  # `followed` and `ended`
    adapted: dict[str, int]


Verdict = Literal["passed", "failed", "inconclusive", "not_checked"]
LOWER_IS_BETTER_MEASURES = ("copying", "repetition")


class AcceptanceMeasure(TypedDict):
    base: float
    adapted: float
    ratio: NotRequired[float]  # copying only
    difference: NotRequired[float]  # all other measures, in points
    interval: list[float] | None  # of the ratio or the difference; None for a single document
    tolerance: float  # the largest ratio, or the largest loss in points
    cases: int
    failed: bool


class AcceptanceMetrics(TypedDict):
    verdict: Verdict
    failed: list[str]  # keys of `measures`
    documents: int
    min_documents: int  # for a pass
    measures: dict[str, AcceptanceMeasure]


class CurvePoint(TypedDict):
    step: int
    tokens: int
    bytes: int
    seconds: float
    loss: float | None
    bits_per_byte: float


class TrainingMetrics(TypedDict):
    tokens: int
    seconds: float
    calibration_tokens: int
    best_tokens: int
    stopped_early: bool
    base_bits_per_byte: float
    curve: list[CurvePoint]


class GenerationQualityMetrics(TypedDict):
    acceptance: AcceptanceMetrics
    chat: NotRequired[ChatMetrics]


class AdaptMetrics(Versioned, GenerationQualityMetrics):
    model: str
    is_encoder_decoder: bool
    is_read_only: bool  # whether the model reads the new tokens but never generates them
    bits_per_byte: dict[str, BitsPerByteMetrics]  # `domain` and `general`
    corpus: CorpusMetrics
    vocabulary: VocabularyMetrics
    checks: list[CheckResult]
    training: TrainingMetrics
    settings: dict[str, Any]  # resolved options, by name


@final
class AdaptResult(OutputLocation, AdaptMetrics): ...


class ResourceEstimate(TypedDict):
    seconds: int
    memory_bytes: int
    disk_bytes: int
    free_disk_bytes: int


@final
class AdaptEstimate(ResourceEstimate):
    dry_run: Literal[True]
    documents: int
    budget: int
    train_tokens: int
    train_more: list[int]
    acceptance_documents: int
    workers: int
    device: str
    precision: str


class FineTuneMetrics(Versioned):
    model: str
    task: str
    chat: bool
    context: int
    pairs: dict[str, int]  # `trained`, `held_out` and `too_long`
    training: TrainingMetrics


class FineTuneResult(OutputLocation, FineTuneMetrics): ...


class PairedDifference(TypedDict):
    difference: float
    interval: list[float]
    is_clear: bool
    wilcoxon_p: float


ScoreDifferences = dict[str, PairedDifference | None]  # by metric


class RetrievalMetrics(TypedDict):
    success: dict[str, float]  # by rank cutoff
    mrr: dict[str, float]


class DefinitionModelMetrics(RetrievalMetrics):
    kind: Literal["encoder", "decoder"]
    curves: RetrievalMetrics
    terms: FragmentationMetrics
    definitions: FragmentationMetrics
    mrr_versus_first: NotRequired[PairedDifference | None]


class CorrelationMatrix(TypedDict):
    names: list[str]
    matrix: list[list[float | None]]


class DefinitionsMetrics(Versioned):
    pairs: int
    models: dict[str, DefinitionModelMetrics]
    correlations: dict[str, CorrelationMatrix]


@final
class DefinitionsResult(DefinitionsMetrics):
    out: NotRequired[str]


class SplitsMetrics(Versioned):
    pairs: int
    splits: dict[str, dict[str, float]]  # by split: `train` and `test` counts, and the test set's means


class SplitResult(OutputLocation, SplitsMetrics): ...


class GenerationMetrics(TypedDict):
    summaries: int
    finish: dict[str, int]
    chunked: int
    shortened: dict[str, int]
    characters_per_summary: float
    prompt_tokens_per_summary: float | None
    tokens_per_summary: float | None
    seconds_per_summary: float | None


class SummarizeResult(OutputLocation, GenerationMetrics):
    in_training_data: int


class SystemScores(TypedDict, total=False):
    """One system's row counts, and the mean of each requested metric."""

    summaries: int
    empty: int
    excluded: int
    unanswered: int
    in_training_data: int
    chunked: int
    truncated: int
    different_input: int
    rouge_l: float
    bertscore: float
    novel_words: float
    unsupported_numbers: float
    oov: float
    fragment_score: float
    exact_match: float
    bleu: float
    character_f1: float
    pearson: float
    spearman: float
    versus_first: ScoreDifferences


class ScoreResult(SystemScores, total=False):
    systems: dict[str, SystemScores]  # with several systems, the only key


class RatingCounts(TypedDict, total=False):
    rated: int
    failed: int
    counts: dict[str, list[int]]  # by criterion, for the ratings 1 to 5


class SystemRatings(RatingCounts, total=False):
    """One system's rating counts, and the mean of each rated criterion."""

    excluded: int
    unanswered: int
    fluency: float | None
    coherence: float | None
    relevance: float | None
    faithfulness: float | None
    versus_first: ScoreDifferences


class RatingsResult(SystemRatings, total=False):
    systems: dict[str, SystemRatings]  # with several systems, the only key


class SheetResult(OutputLocation):
    key: str
    items: int


class AdaptationSummary(TypedDict):
    method: str
    slots: str
    training: str
    rows: int
    rows_added: int
    parameters_added: int | None
    tokens_saved_percent: float
    tokens: int
    best_tokens: int
    seconds: float
    bits_per_byte_ratio: float
    acceptance: AcceptanceMetrics
    kept_out: int


class SystemSplitMetrics(TypedDict):
    scores: dict[str, float]
    medians: dict[str, float]
    versus: dict[str, ScoreDifferences]  # by baseline
    fragment_score: dict[str, float]
    generation: GenerationMetrics


class JudgeMetrics(RatingCounts):
    means: dict[str, float | None]
    versus: dict[str, ScoreDifferences]


class SystemMetrics(TypedDict):
    model: str | None
    unanswered: int
    splits: dict[str, SystemSplitMetrics]
    vocabulary_size: NotRequired[int]
    adaptation: NotRequired[AdaptationSummary]
    judge: NotRequired[JudgeMetrics]


class ExperimentMetrics(Versioned):
    model: str
    task: str
    pairs: int
    splits: dict[str, dict[str, float]]
    baselines: list[str]
    retriever: str | None
    encoder: dict[str, str | int] | None  # BERTScore's `model` and `layer`
    is_fine_tuned: bool
    definitions: DefinitionsMetrics | None
    judge: str | None
    max_characters: int | None
    systems: dict[str, SystemMetrics]


@final
class ExperimentResult(OutputLocation, ExperimentMetrics): ...


@final
class ExperimentEstimate(TypedDict):
    dry_run: Literal[True]
    variants: dict[str, AdaptEstimate]


RunResult = ExperimentResult | DefinitionsResult | ExperimentEstimate


@final
class DemoResult(OutputLocation, AdaptMetrics):
    summarization: ExperimentResult


class TrialMetrics(TypedDict):
    number: int
    choice: dict[str, Any]  # the sampled options, by name
    outcome: str
    rows: int
    parameters_added: int | None
    tokens_saved_percent: float
    ratio: float | None
    acceptance: AcceptanceMetrics | None  # None for a trial that did not finish
    tokens: int
    seconds: float


class SweepMetrics(Versioned):
    model: str
    max_ratio: float | None
    recommended: int
    trials: list[TrialMetrics]


@final
class SweepResult(OutputLocation, SweepMetrics):
    seconds: float


@final
class SweepEstimate(TypedDict):
    dry_run: Literal[True]
    trials: int
    each: AdaptEstimate


class Percentiles(TypedDict):
    p50: float
    p90: float
    p99: float


class SpeedMetrics(TypedDict):
    documents_per_second: float
    first_token_seconds: Percentiles
    latency_seconds: Percentiles
    # Means per document.
    prompt_tokens: float
    output_tokens: float
    cache_bytes: float | None  # None for an encoder-decoder
    cost_per_1000_documents: float | None


class CompareResult(TypedDict):
    task: str
    engine: str
    precision: str
    concurrency: int
    documents: int
    skipped: dict[str, int]  # in_training_data, too_long_for_base, too_long
    speedup: float
    speed: dict[str, SpeedMetrics]  # base, adapted
    agreement: float  # ROUGE-L of the adapted model's summaries against the base's
    quality: dict[str, SystemScores]  # base, adapted


class ServeResult(TypedDict):
    url: str


class TokenizerAgreement(TypedDict):
    pre_tokenizer: str  # llama.cpp's name
    tokens: int
    mismatch_percent: float  # edit distance between the two id sequences, relative to `tokens`


class PublishResult(TypedDict):
    location: str  # a URL, an MLflow model URI or a directory
    files: list[str]
    verdict: Verdict
    tokenizer: NotRequired[TokenizerAgreement]  # GGUF only
