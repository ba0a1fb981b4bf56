"""The metrics of `score`. To add one, write its function and add an entry to `METRICS`.

`--help` imports this module, so each implementation is imported only when its metric is loaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from vocab_ray.storage.model_files import ModelFiles

# From predictions and their references to one value per prediction.
type MetricFunction = Callable[[Sequence[str], Sequence[str]], list[float]]


@dataclass(frozen=True)
class MetricModels:
    tokenizer: "ModelFiles | None"
    encoder: "ModelFiles | None" = None
    layer: int = 0


@dataclass(frozen=True)
class MetricSpec:
    load: Callable[[MetricModels], MetricFunction]  # called once per worker
    reference_column: Literal["summary", "source", "prediction"] = "summary"
    is_default: bool = False
    needs_tokenizer: bool = False
    is_corpus_level: bool = False  # computed over all of a system's rows, not in batches


def _load_pair_function(name: str, _: MetricModels) -> MetricFunction:
    """Load `module:function` of this package, which takes one prediction and one reference."""
    function = resolve_name(f"vocab_ray.metrics.{name}")
    return lambda predictions, references: [function(*pair) for pair in zip(predictions, references, strict=True)]


def _load_rouge(_: MetricModels) -> MetricFunction:
    from vocab_ray.metrics.rouge import RougeScorer

    return RougeScorer()


def _load_bertscore(models: MetricModels) -> MetricFunction:
    from vocab_ray.metrics.bertscore import BertScorer

    assert models.encoder
    return BertScorer(models.encoder, models.layer)


def _load_concentration(name: str, models: MetricModels) -> MetricFunction:
    from vocab_ray.metrics.concentration import compute_oov_concentration
    from vocab_ray.vocabulary.tokenizer import ModelTokenizer

    assert models.tokenizer
    tokenizer = ModelTokenizer.from_file(models.tokenizer.download())
    return lambda predictions, _: compute_oov_concentration(tokenizer, predictions)[name]


def _load_correlation(_: MetricModels, *, use_ranks: bool) -> MetricFunction:
    from vocab_ray.metrics.answers import compute_correlation_terms

    return partial(compute_correlation_terms, use_ranks=use_ranks)


METRICS = {
    "rouge_l": MetricSpec(_load_rouge, is_default=True),
    "bertscore": MetricSpec(_load_bertscore, is_default=True),
    "novel_words": MetricSpec(
        partial(_load_pair_function, "novelty:compute_novel_word_percent"), "source", is_default=True
    ),
    "unsupported_numbers": MetricSpec(
        partial(_load_pair_function, "novelty:compute_unsupported_number_percent"), "source", is_default=True
    ),
    "oov": MetricSpec(partial(_load_concentration, "oov"), "prediction", is_default=True, needs_tokenizer=True),
    "fragment_score": MetricSpec(
        partial(_load_concentration, "fragment_score"), "prediction", is_default=True, needs_tokenizer=True
    ),
    "exact_match": MetricSpec(partial(_load_pair_function, "answers:compute_exact_match")),
    "bleu": MetricSpec(partial(_load_pair_function, "answers:compute_bleu")),
    "character_f1": MetricSpec(partial(_load_pair_function, "answers:compute_character_f1")),
    "pearson": MetricSpec(partial(_load_correlation, use_ranks=False), is_corpus_level=True),
    "spearman": MetricSpec(partial(_load_correlation, use_ranks=True), is_corpus_level=True),
}
