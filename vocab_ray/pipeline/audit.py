"""The measurements of `audit`: projected token savings, and tokenizer comparisons (Lanz and Pecina, Tables 2 to 7)."""

import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from statistics import fmean

from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus, read_shard
from vocab_ray.data.settings import CorpusSettings, TermSettings
from vocab_ray.data.sources import find_sources, get_source_labels
from vocab_ray.data.terms import read_terms
from vocab_ray.errors import VocabRayError
from vocab_ray.metrics.fragmentation import measure_fragmentation, measure_text_fragmentation
from vocab_ray.metrics.savings import compute_cumulative_savings
from vocab_ray.pipeline.settings import AuditSettings
from vocab_ray.pipeline.stages.corpus import count_corpus, read_corpus
from vocab_ray.results import FragmentationMetrics, SavingsPoint, TokenizerComparisonResult
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.vocabulary.choosing import VocabularyBuilder
from vocab_ray.vocabulary.edit import VocabularyEdit, escape_token
from vocab_ray.vocabulary.identifiers import select_printable_words
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.selectors import SELECTORS
from vocab_ray.vocabulary.settings import RuleSettings, VocabularySettings
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import ModelTokenizer, encode_texts
from vocab_ray.vocabulary.writer import build_edited_backend

BUDGETS = (250, 500, 1000, 2500, 5000, 10_000)
_TEXTS_PER_CALL = 256
_EXAMPLE_WORD_COUNT = 5


def count_tokens(base: ModelTokenizer, corpus: Corpus) -> int:
    shards = (read_shard(shard)["text"] for shard in corpus.shard_paths)
    batches = (texts[i : i + _TEXTS_PER_CALL] for texts in shards for i in range(0, len(texts), _TEXTS_PER_CALL))
    return sum(len(ids) for batch in batches for ids in base.encode(batch.to_pylist()))


@dataclass(frozen=True)
class Projection:
    points: list[SavingsPoint]
    edit: VocabularyEdit | None = None  # of the largest budget

    def build_edit(self, budget: int) -> VocabularyEdit | None:
        """Return the edit of the point with `budget`, if there is one."""
        row_count = next((point["rows"] for point in self.points if point["budget"] == budget), 0)
        if not (self.edit and row_count):
            return None
        # Pruning may have rebuilt a token from a later one. Such a token is omitted, and so are those built on it.
        omitted = {row.token for row in self.edit.rows[row_count:]}
        for left, right in sorted(self.edit.merges[:row_count], key=lambda merge: len("".join(merge))):
            if left in omitted or right in omitted:
                omitted.add(left + right)
        rows = [row for row in self.edit.rows if row.token not in omitted]
        return replace(
            self.edit,
            rows=tuple(replace(row, id=self.edit.base_rows + index) for index, row in enumerate(rows)),
            merges=tuple(merge for merge in self.edit.merges if "".join(merge) not in omitted),
        )


def project_savings(
    builder: VocabularyBuilder, method_rules: list[TokenRules], held_out: list[str], budgets: Collection[int]
) -> dict[str, Projection]:
    """Return each method's savings on `held_out` at each of `budgets`, derived from the largest budget's tokens."""
    base = builder.spans.base
    base_count = sum(map(len, base.encode(held_out)))
    project = _project_unigram_savings if base.is_unigram else _project_bpe_savings
    with ThreadPoolExecutor(1) as python_pool, ThreadPoolExecutor(1) as native_pool:
        futures = {}
        for rules in method_rules:
            pool = native_pool if SELECTORS[rules.method].releases_gil else python_pool
            futures[rules.method] = pool.submit(project, builder, rules, held_out, base_count, budgets)
        return {method: future.result() for method, future in futures.items()}


def _project_bpe_savings(
    builder: VocabularyBuilder, rules: TokenRules, held_out: list[str], base_count: int, budgets: Collection[int]
) -> Projection:
    selector = builder.create_selector(rules)
    tokens, _ = selector.select_tokens(selector.learn_tokens(()), max(budgets), sys.maxsize)
    if not tokens:
        return Projection([])
    edit = builder.build_edit_from_merges(list(chain.from_iterable(tokens)), [], rules, is_strict=False)
    saved = compute_cumulative_savings(edit, encode_texts(build_edited_backend(rules.base, edit), held_out))
    rows = list(accumulate(map(len, tokens)))
    points: list[SavingsPoint] = [
        {"budget": n, "rows": rows[n - 1], "tokens_saved_percent": float(100 * saved[rows[n - 1] - 1] / base_count)}
        for n in sorted({min(budget, len(tokens)) for budget in budgets})
    ]
    return Projection(points, edit)


def _project_unigram_savings(
    builder: VocabularyBuilder, rules: TokenRules, held_out: list[str], base_count: int, budgets: Collection[int]
) -> Projection:
    try:
        edit = builder.build_edit(VocabularySettings(slots="none"), rules, None)
    except VocabRayError:  # no piece occurs in enough documents
        return Projection([])
    points: list[SavingsPoint] = []
    for budget in sorted({min(budget, len(edit.rows)) for budget in budgets}):
        backend = build_edited_backend(rules.base, replace(edit, rows=edit.rows[:budget]))
        token_count = sum(map(len, encode_texts(backend, held_out)))
        points.append({"budget": budget, "rows": budget, "tokens_saved_percent": 100 - 100 * token_count / base_count})
    return Projection(points, edit)


def _label_sources(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(get_source_labels(names), names, strict=True))


def compare_tokenizers(
    models: Mapping[str, ModelFiles], corpora: Sequence[str], settings: AuditSettings, rule_settings: RuleSettings,
    corpus_settings: CorpusSettings,
) -> TokenizerComparisonResult:  # fmt: skip
    sources = {label: find_sources(name, corpus_settings) for label, name in _label_sources(corpora).items()}
    tokenizers = {model: ModelTokenizer.from_file(files) for model, files in models.items()}
    columns: dict[str, dict[str, FragmentationMetrics]] = {}
    for label, name in _label_sources(settings.terms).items():
        terms = read_terms(name, TermSettings(encoding=corpus_settings.encoding))
        for field, texts in zip(("terms", "definitions"), zip(*terms, strict=True), strict=True):
            columns[f"{label}: {field}"] = {m: measure_text_fragmentation(tokenizers[m], texts) for m in models}
    words = list(settings.words)
    for label, files in sources.items():
        with create_temporary_directory() as scratch_directory:
            corpus, columns[label] = read_corpus(files, corpus_settings, scratch_directory), {}
            counts = count_corpus(corpus, SpanSplitter.create_generic(), rule_settings.min_documents, Executor())
            printable_words = select_printable_words(counts, rule_settings)
            for model, tokenizer in tokenizers.items():
                fragmentation = measure_fragmentation(tokenizer, map(read_shard, corpus.shard_paths), printable_words)
                columns[label][model] = fragmentation.to_metrics()
                words = words or [split.word for split in fragmentation.worst_words[:_EXAMPLE_WORD_COUNT]]
    return {
        "models": {model: {label: column[model] for label, column in columns.items()} for model in models},
        "mean": {label: _average_metrics(column.values()) for label, column in columns.items()},
        "pieces": {model: _split_words(tokenizer, words) for model, tokenizer in tokenizers.items()},
    }


def _average_metrics(rows: Collection[FragmentationMetrics]) -> FragmentationMetrics:
    return {
        "tokens_per_word": fmean(row["tokens_per_word"] for row in rows),
        "oov_words_percent": fmean(row["oov_words_percent"] for row in rows),
    }


def _split_words(tokenizer: ModelTokenizer, words: Sequence[str]) -> dict[str, list[str]]:
    encodings = zip(words, tokenizer.encode(words), strict=True)
    return {word: [escape_token(tokenizer.token_bytes[index]) for index in ids] for word, ids in encodings}
